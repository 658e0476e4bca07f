"""No file that is made to be shared says where anything lay on its maker's disk."""

import json
import shutil
import sys

import pytest
import timm
from safetensors import safe_open

from lisa_models.models.folder import save_model_folder
from tests.analysis.onnx_files import metadata
from tests.convert.teachers import edit_config, save_transformers
from tests.models.small import create
from tests.training.commands import lisa

TEACHER = "/home/alice/secret/dino"


@pytest.fixture
def stored(tmp_path):
    """A student whose config names its teacher by a path, as those of version 0.1.0 do."""
    save_model_folder(create("deit", depth=1), folder := tmp_path / "secret/student")
    settings = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    teacher = {"name": TEACHER, "license": None}
    edit_config(
        folder, pretrained_cfg=settings | {"license": f"that of {TEACHER}"}, extra={"teacher": teacher}
    )
    return folder


def assert_no_path(tmp_path, *files):
    for file in files:
        for private in ("alice", "secret", str(tmp_path), sys.prefix):
            assert private.encode() not in file.read_bytes(), (file, private)


def test_an_export_keeps_the_teachers_last_name(stored, client, tmp_path):
    client(lisa, "export", stored, "--fixed-size", "--output", tmp_path / "model.onnx")
    assert metadata(tmp_path / "model.onnx")["license"] == "that of dino"
    assert_no_path(tmp_path, tmp_path / "model.onnx")


def test_so_does_whatever_is_saved_from_that_model(stored, data, tmp_path):
    lisa("train", data, "--init", stored, "--epochs=1", "--device=cpu", "--output", tmp_path / "run")
    save_model_folder(timm.create_model(f"local-dir:{stored}", pretrained=True), tmp_path / "saved")
    for folder in (tmp_path / "run", tmp_path / "saved"):
        assert json.loads((folder / "config.json").read_text())["pretrained_cfg"]["license"] == "that of dino"
        assert_no_path(
            tmp_path, *(folder / name for name in ("config.json", "model.safetensors", "README.md"))
        )


def test_a_model_built_from_a_file_does_not_name_it(tmp_path):
    for name in ("test_vit", "lisa_deit_tiny"):
        save_model_folder(timm.create_model(name, depth=1), tmp_path / "secret")
        file = str(tmp_path / "secret/model.safetensors")
        for source in (
            {"checkpoint_path": file},
            {"pretrained": True, "pretrained_cfg_overlay": {"file": file}},
        ):
            save_model_folder(timm.create_model(name, depth=1, **source), tmp_path / "saved")
            assert_no_path(tmp_path, *(tmp_path / "saved").iterdir())


@pytest.mark.parametrize("spelling", ["{}", "local-dir:{}", "secret/student", "secret/dino"])
def test_features_name_a_models_folder_by_its_last_name(spelling, stored, picture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_transformers(tmp_path / "secret/dino")
    lisa("features", spelling.format(stored), shutil.copy(picture, tmp_path / "secret"), "--output", "out")
    with safe_open(tmp_path / "out/0.png.safetensors", "pt") as file:
        name = json.loads(file.metadata()["lisa_features"])["settings"]["model"]
    assert name == ("dino" if "dino" in spelling else "student")
    assert_no_path(tmp_path, tmp_path / "out/0.png.safetensors")

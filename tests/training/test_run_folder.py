import json
import shutil

import pytest
import torch

from lisa_models.errors import InputError
from lisa_models.files import atomic_write
from lisa_models.training import run_folder
from lisa_models.training.recipe import Recipe
from lisa_models.training.run_folder import RunFolder, RunSettings
from tests.training.commands import refusal


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError), atomic_write(tmp_path / "file") as file:
        file.write(b"half of the n")
        raise OSError("disk full")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_default_folders_are_numbered_and_the_latest_resumes(tmp_path):
    base = tmp_path / "demo"
    assert RunFolder.numbered(base, resume=True).path == base
    for name in ("demo", "demo-2", "demo-3"):
        run = RunFolder.numbered(base, resume=False)
        assert run.path.name == name
        with run.claim(resume=False):
            run.save_settings(RunSettings(Recipe("data"), {}, {}, {}))
        assert RunFolder.numbered(base, resume=True).path == run.path


def test_a_folder_has_one_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0)
    first, second = RunFolder(tmp_path).claim(resume=True), RunFolder(tmp_path).claim(resume=True)
    with first, pytest.raises(InputError, match="another process"), second:
        pass


@pytest.mark.parametrize(
    "names", [["model.safetensors"], ["run.json", "model.safetensors"], ["checkpoint.pt"]]
)
def test_resume_never_starts_afresh_over_a_model(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="Choose another --output"), RunFolder(tmp_path).claim(resume=True):
        pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"model": {}}, "not from lisa"),
        (
            {"format_version": 1, "model": RunFolder("an object that only open unpickling builds")},
            "not from lisa",
        ),
    ],
)
def test_foreign_checkpoints_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match=message):
        RunFolder(tmp_path).load_checkpoint()


@pytest.mark.parametrize("change", [{"recipe": {"data": "x", "epoch": 3}}, {"recipe": 3}, {"notes": "mine"}])
def test_edited_settings_get_a_message(trained, tmp_path, change):
    path = shutil.copytree(trained, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "run.json is damaged" in refusal("train", "--resume", "--output", path.parent)

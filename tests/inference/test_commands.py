"""The commands run optimized models, and say in which precision."""

import json

import pytest
import timm
import torch

from lisa_models.models.folder import save_model_folder
from tests.features.support import noise, pixels, read, write_noise
from tests.training.commands import lisa

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture
def saved(tmp_path):
    options = {"depth": 2, "embed_dim": 128, "num_heads": 2, "img_size": 32, "attention": "softmax"}
    model = timm.create_model("lisa_vit_tiny", num_classes=2, **options).eval()
    save_model_folder(model, tmp_path / "model", class_names=["a", "b"])
    return model, tmp_path / "model", write_noise(tmp_path / "photos", "a/1.png", "b/2.png", size=(32, 32))


def pretend(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})


@pytest.mark.parametrize(
    ("has_bf16", "asked", "used"), [(False, "auto", "fp32"), (True, "auto", "bf16"), (True, "fp32", "fp32")]
)
def test_features_record_their_precision(saved, tmp_path, monkeypatch, has_bf16, asked, used):
    pretend(monkeypatch, has_bf16)
    model, folder, photos = saved
    options = ["--output", tmp_path / "out", "--precision", asked, "--device", "cpu"]
    assert f", {used})." in lisa("features", folder, photos / "a", *options).err
    tensors, record = read(next((tmp_path / "out").glob("*.safetensors")))
    settings = model.pretrained_cfg
    wanted = model.forward_features(pixels(noise(32, 32), settings["mean"], settings["std"]))[0, 0]
    error = (tensors["pooled"] - wanted).norm() / wanted.norm()
    assert record["settings"]["precision"] == used
    assert 1e-5 < error < 0.02 if used == "bf16" else error < 1e-5


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_classifiers_run_on_packed_weights(saved, monkeypatch, command):
    pretend(monkeypatch, False)
    with torch.profiler.profile() as profile:
        lisa(command, *saved[1:], "--device", "cpu")
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


def test_a_regressor_keeps_every_digit(saved, monkeypatch):
    _, folder, photos = saved
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"]["regression"] = True
    (folder / "config.json").write_text(json.dumps(config))
    pretend(monkeypatch, True)
    default, exact = (
        lisa("predict", folder, photos, "--json", "--device", "cpu", *more).out
        for more in ([], ["--precision=fp32"])
    )
    assert "values" in default and default == exact


def test_compare_gives_both_sides_one_precision(saved, monkeypatch):
    pretend(monkeypatch, True)
    _, folder, photos = saved
    printed = lisa("compare", folder, "landmark", photos, "--img-size=32", "--json", "--device=cpu").out
    report = json.loads(printed)
    assert report["rows"][0]["likeness"]["exact"] and "bf16" in printed

"""`lisa train` on timm's own models, and on ours that have published weights."""

import json

import pytest
import timm
import torch

from lisa_models.loading.opening import create_model
from lisa_models.models.folder import read_model_config
from lisa_models.training.run_folder import TrainingFolder
from tests.training.commands import lisa, metrics, refusal, weights
from tests.training.folders import CLASSES, write_classes

QUICK = ["--epochs=1", "--batch-size=8", "--device=cpu"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), 5)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_baseline_trains_scores_and_fine_tunes_at_another_size(name, photos, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    options = ["--model", name, "--img-size=32", "--model-kwargs=drop_path_rate=0.25"]
    lisa("train", photos, *options, *QUICK, "--output", first)
    scores = json.loads(lisa("eval", first, photos, "--json", "--precision=fp32").out)
    assert scores["loss"] == pytest.approx(metrics(first)[-1]["val_loss"], rel=1e-4)
    assert timm.create_model(f"local-dir:{first}", pretrained=True).num_classes == len(CLASSES)
    assert f"{name} at 32x32" in lisa("info", first).out

    resumed = create_model(**TrainingFolder(first).load_settings().model)
    assert max(getattr(module, "drop_prob", 0) for module in resumed.modules()) == 0.25

    lisa("train", photos, "--init", first, "--img-size=48", "--lr=1e-9", *QUICK, "--output", second)
    assert read_model_config(second)["pretrained_cfg"]["input_size"] == [3, 48, 48]
    before, after = weights(first), weights(second)
    for key in (key for key in before if key.endswith(".weight")):
        torch.testing.assert_close(after[key], before[key])


def test_another_models_weights_are_refused(photos, tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    options = ["--model=test_resnet", "--init", tmp_path / "vit.pth", "--output", tmp_path / "run"]
    assert "into this ResNet" in refusal("train", photos, *options, *QUICK)


def test_a_baseline_never_passes_for_another_attention():
    assert "take no attention=" in refusal("info", "test_vit", "--model-kwargs=attention=lisa")


@pytest.mark.slow
def test_a_name_with_published_weights_starts_from_them(photos, tmp_path):
    name = "lisa_vit_small_patch14_dinov2"
    lisa("train", photos, "--model", name, "--img-size=28", *QUICK, "--output", tmp_path)
    published, key = timm.create_model(name, pretrained=True).state_dict(), "blocks.5.attn.qkv.weight"
    torch.testing.assert_close(weights(tmp_path)[key], published[key], rtol=0, atol=1e-4)

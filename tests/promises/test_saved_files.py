"""Files that earlier code wrote, and what it computed from them. A new format adds a folder."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

import lisa_models  # noqa: F401
from mhla import MHLA
from tests.training.commands import lisa, metrics, weights
from tests.training.folders import write_splits

SAVED = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("family", ["deit", "pvt", "swin", "biformer", "converted"])
def test_a_model_folder_opens_whole_and_computes_the_same(family):
    model = timm.create_model(f"local-dir:{SAVED / family}", pretrained=True).eval()
    torch.testing.assert_close(dict(model.state_dict()), weights(SAVED / family), rtol=0, atol=0)
    assert model.pretrained_cfg["label_names"] == ["cat", "dog", "yak"]
    expected = load_file(SAVED / family / "expected.safetensors")
    torch.testing.assert_close(model(expected["images"]), expected["logits"], rtol=1e-4, atol=1e-4)


def test_a_stopped_run_resumes_to_the_same_end(tmp_path):
    run = shutil.copytree(SAVED / "run", tmp_path / "run")
    options = ["--resume", "--output", run, "--device=cpu", "--precision=fp32"]
    assert "after step 6 of 12" in lisa("train", write_splits(tmp_path / "data"), *options).err
    for row, expected in zip(metrics(run), metrics(SAVED / "run-finished"), strict=True):
        assert row == pytest.approx(expected, rel=2e-3)


def test_an_mhla_model_computes_the_same():
    expected = np.load(SAVED / "mhla-expected.npz")
    np.testing.assert_allclose(MHLA.load(SAVED / "mhla.npz").predict(expected["X"]), expected["y"])

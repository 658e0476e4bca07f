"""Inputs that are not square, and batches that follow the pixels."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from lisa_models.models.folder import load_model_folder, save_model_folder
from lisa_models.pictures import reading, sizes
from lisa_models.pictures.class_folders import LabelledImages
from lisa_models.training import inference, loop
from lisa_models.training import train as training
from lisa_models.training.loading import evaluation_dataset
from lisa_models.training.loop import Trainer
from lisa_models.training.recipe import Recipe
from lisa_models.training.train import build_classifier
from tests.training.commands import (
    TINY,
    TINY_LAYOUT,
    assert_same_run,
    lisa,
    logits_by_timm,
    metrics,
    refusal,
    run_lisa,
    weights,
)
from tests.training.folders import CLASSES

DEFAULT_BATCH = [
    *("--model=lisa_pvt_tiny", "--img-size=16", "--epochs=3", "--device=cpu", "--precision=fp32"),
    *(f"--model-kwargs={key}={value}" for key, value in TINY_LAYOUT.items()),
]
VIT = {"embed_dim": 12, "depth": 1, "num_heads": 2, "patch_size": 4}


def stop_and_resume(monkeypatch, at_step, run, *arguments):
    step = Trainer._step

    def interrupted(self, *rest):
        if self.position.step == at_step:
            raise KeyboardInterrupt
        return step(self, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", interrupted)
        assert run_lisa("train", *arguments, "--output", run).status != 0
    lisa("train", *arguments, "--output", run, "--resume")


def test_a_wide_run_is_saved_resumed_and_read_by_timm(colours, tmp_path, monkeypatch):
    run, arguments = tmp_path / "run", [colours, *TINY, "--epochs=2", "--img-size=16x24"]
    assert "at 16x24" in lisa("train", *arguments, "--output", run).err
    assert weights(run)["stages.0.blocks.0.attn.key_pos"].shape[:2] == (4, 6)
    assert json.loads((run / "config.json").read_text())["pretrained_cfg"]["input_size"] == [3, 16, 24]
    stop_and_resume(monkeypatch, 4, tmp_path / "stopped", *arguments)
    assert_same_run(tmp_path / "stopped", run)
    assert "--img-size 16x24, not 24x16" in refusal("train", "--resume", "--output", run, "--img-size=24x16")

    paths = sorted(colours.glob("val/*/*.png"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    expected = F.cross_entropy(logits_by_timm(run, paths), labels).item()
    assert metrics(run)[-1]["val_loss"] == pytest.approx(expected, rel=1e-4)


def test_eval_at_a_tall_size_agrees_with_timm(trained, colours):
    model = timm.create_model(f"local-dir:{trained}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 16)}
    paths, transform = sorted(colours.glob("val/*/*.png")), timm.data.create_transform(**settings)
    logits = model(torch.stack([transform(Image.open(path)) for path in paths]))
    expected = F.cross_entropy(logits, torch.tensor([CLASSES.index(path.parent.name) for path in paths]))
    options = ["--img-size=32X16", "--json", "--device=cpu", "--precision=fp32"]
    scores = json.loads(lisa("eval", trained, colours, *options).out)
    assert scores["loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("size", ["0", "16x", "16x4097", "1x2x3"])
def test_a_bad_size_is_refused(trained, colours, size):
    assert "800x1344, with sides from 1 to 4096" in refusal("predict", trained, colours, "--img-size", size)


def test_random_crops_of_a_wide_input_keep_a_disc_round(colours, tmp_path, monkeypatch):
    made, make = [], training.training_dataset
    monkeypatch.setattr(training, "training_dataset", lambda *given: made.append(make(*given)) or made[0])
    lisa("train", colours, *TINY, "--epochs=1", "--img-size=32x96", "--output", tmp_path)
    rows, columns = np.ogrid[-48:48, -144:144]
    disc = Image.fromarray(np.uint8(255) * (rows**2 + columns**2 < 12**2)).convert("RGB")
    for _ in range(20):
        bright = made[0].finish(disc)[0] > 0
        assert 0.65 < bright.any(0).sum() / bright.any(1).sum() < 1.55


@pytest.mark.parametrize("size", [(16, 16), (8, 32), (32, 8), (12, 20)])
def test_a_baselines_position_table_follows_the_shape(tmp_path, size):
    saved = timm.create_model("vit_tiny_patch16_224", img_size=(8, 32), num_classes=3, **VIT)
    save_model_folder(saved, tmp_path)
    cells = saved.pos_embed[:, 1:].unflatten(1, (2, 8)).permute(0, 3, 1, 2)
    expected = F.interpolate(cells, (size[0] // 4, size[1] // 4), mode="bicubic", antialias=True)
    started = build_classifier(Recipe("", init=str(tmp_path), img_size=size), CLASSES, print)[0]
    for model in (started, load_model_folder(tmp_path, img_size=size)):
        torch.testing.assert_close(model.pos_embed[:, 1:], expected.flatten(2).mT)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(16, 16), (16, 28), (30, 12)])
def test_a_huge_picture_is_framed_as_timm_frames_it(tmp_path, monkeypatch, crop_mode, size):
    monkeypatch.setattr(reading, "HUGE_PIXELS", 0)
    settings = {
        "input_size": (3, *size),
        "mean": (0.5,) * 3,
        "std": (0.2,) * 3,
        "crop_pct": 0.9,
        "crop_mode": crop_mode,
        "interpolation": "bilinear",
    }
    random, path = np.random.default_rng(0), tmp_path / "a.png"
    for shape in random.integers(40, 200, size=(12, 2)):
        Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)).save(path)
        ours, _ = evaluation_dataset(LabelledImages.unlabelled([path]), settings)[0, None]
        expected = timm.data.create_transform(**settings)(Image.open(path))
        torch.testing.assert_close(ours, expected, rtol=0, atol=0.02)  # one level of 256


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_the_default_batch_follows_the_pixels(trained, colours, monkeypatch, command):
    seen, logits = [], inference._logits
    monkeypatch.setattr(
        inference, "_logits", lambda model, x, on: seen.append(len(x)) or logits(model, x, on)
    )
    monkeypatch.setitem(sizes.PIXELS_PER_BATCH, "cpu", 4 * 16 * 32)
    for options, expected in {
        "16": [8, 1],
        "16x32": [4, 4, 1],
        "64": [1] * 9,
        "64 --batch-size 7": [7, 2],
    }.items():
        seen.clear()
        lisa(command, trained, colours / "val", "--device=cpu", "--img-size", *options.split())
        assert seen == expected


def test_pieces_learn_what_the_whole_batch_does(colours, tmp_path, monkeypatch):
    """With stochastic depth, and pieces that do not divide the 24 images."""
    arguments = [colours, *DEFAULT_BATCH]
    monkeypatch.setattr(loop, "PIXELS_PER_PIECE", 5 * 16**2)
    assert "at a time" not in lisa("train", *arguments, "--batch-size=64", "--output", tmp_path / "whole").err
    assert (
        "24 images a step, taken 5 at a time" in lisa("train", *arguments, "--output", tmp_path / "cut").err
    )
    for cut, whole in zip(metrics(tmp_path / "cut"), metrics(tmp_path / "whole"), strict=True):
        assert cut == pytest.approx(whole, rel=1e-4)
    stop_and_resume(monkeypatch, 2, tmp_path / "stopped", *arguments)
    assert_same_run(tmp_path / "stopped", tmp_path / "cut")


@pytest.mark.parametrize(
    ("option", "reason"),
    [("--model=lisa_biformer_tiny", "batch norm"), ("--model-kwargs=drop_rate=0.1", "dropout")],
)
def test_a_batch_that_pieces_would_change_stays_whole(colours, tmp_path, monkeypatch, option, reason):
    monkeypatch.setattr(loop, "PIXELS_PER_PIECE", 5 * 16**2)
    log = lisa("train", colours, *DEFAULT_BATCH, "--epochs=1", option, "--output", tmp_path).err
    assert f"has {reason}, so each batch is taken whole" in log and "at a time" not in log

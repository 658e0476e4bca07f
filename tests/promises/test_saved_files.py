"""Files that earlier code wrote, and what it computed from them. A new format adds a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

from lisa_models.models.folder import save_model_folder
from mhla import MHLA
from tests.training.commands import TINY, lisa, metrics, refusal, train_until_rename, weights
from tests.training.folders import CLASSES, write_classes, write_noise, write_splits

SAVED = Path(__file__).with_name("format-1")
WITHOUT_VAL = SAVED.with_name("format-1-without-val")


@pytest.mark.parametrize("family", ["deit", "pvt", "swin", "biformer", "converted"])
def test_a_model_folder_opens_whole_and_computes_the_same(family):
    model = timm.create_model(f"local-dir:{SAVED / family}", pretrained=True).eval()
    torch.testing.assert_close(dict(model.state_dict()), weights(SAVED / family), rtol=0, atol=0)
    assert model.pretrained_cfg["label_names"] == ["cat", "dog", "yak"]
    expected = load_file(SAVED / family / "expected.safetensors")
    torch.testing.assert_close(model(expected["images"]), expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("attention", ["landmark", "lisa_landmark"])
def test_a_folder_with_a_window_and_landmarks_computes_the_same_and_saves_again(attention, tmp_path):
    folder = SAVED.with_name("format-1-landmarks") / attention
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    expected = load_file(folder / "expected.safetensors")
    torch.testing.assert_close(model(expected["images"]), expected["logits"], rtol=1e-4, atol=1e-4)
    save_model_folder(model, tmp_path)
    options = json.loads((tmp_path / "config.json").read_text())["model_args"]
    assert options["tolerance"] == 0.08 and "window" not in options
    assert options.get("landmarks") == (6 if attention == "lisa_landmark" else None)


def test_a_run_that_named_a_window_resumes(tmp_path, monkeypatch):
    data, run = write_classes(tmp_path / "data", 4), tmp_path / "run"
    train_until_rename(monkeypatch, 8, data, *TINY, "--model-kwargs=attention=landmark", "--output", run)
    settings = json.loads((run / "run.json").read_text())
    settings["recipe"]["model_kwargs"]["window"] = 24
    settings["model"]["options"] |= {"window": 24, "landmarks": 256}
    del settings["model"]["options"]["tolerance"]
    (run / "run.json").write_text(json.dumps(settings))
    lisa("train", "--resume", "--output", run)
    assert len(metrics(run)) == 4


def test_a_stopped_run_resumes_to_the_same_end(tmp_path):
    run = shutil.copytree(SAVED / "run", tmp_path / "run")
    options = ["--resume", "--output", run, "--device=cpu", "--precision=fp32"]
    assert "after step 6 of 12" in lisa("train", write_splits(tmp_path / "data"), *options).err
    for row, expected in zip(metrics(run), metrics(SAVED / "run-finished"), strict=True):
        assert row == pytest.approx(expected, rel=2e-3)


def test_an_mhla_model_computes_the_same():
    expected = np.load(SAVED / "mhla-expected.npz")
    np.testing.assert_allclose(MHLA.load(SAVED / "mhla.npz").predict(expected["X"]), expected["y"])


@pytest.fixture
def drawn(tmp_path):
    """A stopped run that drew its own split and kept no record of it, and its dataset."""
    run, data = shutil.copytree(WITHOUT_VAL / "run", tmp_path / "run"), write_classes(tmp_path / "data", 10)
    (run / "run.json").write_text((run / "run.json").read_text().replace('"/data"', json.dumps(str(data))))
    return run, data


def test_a_run_without_val_resumes_with_its_own_split(drawn, monkeypatch):
    run, _ = drawn
    options = ["--resume", "--output", run, "--device=cpu", "--precision=fp32"]
    train_until_rename(monkeypatch, 8, *options)  # and again, from a checkpoint of today's
    assert "after step 9 of 12" in lisa("train", *options).err
    for row, expected in zip(metrics(run), metrics(WITHOUT_VAL / "run-finished"), strict=True):
        assert row == pytest.approx(expected, rel=2e-3)


def test_such_a_run_keeps_its_edits(drawn):
    run, _ = drawn
    (run / "config.json").write_text(edited := (run / "config.json").read_text().replace('"red"', '"Red"'))
    assert "would replace config.json" in refusal("train", "--resume", "--output", run, "--device=cpu")
    assert (run / "config.json").read_text() == edited


def test_its_training_images_are_worked_out_again_or_there_is_no_score(drawn, tmp_path):
    run, data = drawn
    scores = json.loads(lisa("eval", run, data, "--json", "--device=cpu").out)
    assert (scores["images"], scores["loss"]) == (6, pytest.approx(metrics(run)[-1]["val_loss"], rel=1e-3))
    more = write_noise(shutil.copytree(data, tmp_path / "more"), 1, seed=0, classes=CLASSES)
    assert json.loads(lisa("eval", run, more, "--json").out)["images"] == 6 + 3

    write_noise(data, 1, seed=0, classes=CLASSES)
    assert "keeps no record" in refusal("eval", run, data)
    options = ["--init", run, "--epochs=1", "--output", tmp_path / "next"]
    assert "keeps no record" in refusal("train", data, *options)
    lisa("train", write_noise(tmp_path / "other-classes", 2, seed=1), *options)

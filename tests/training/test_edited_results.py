"""`--resume` replaces only what the run itself wrote."""

import json
import shutil

import pytest

from lisa_models.models.folder import load_model_folder, save_model_folder
from lisa_models.training import loop
from tests.training.commands import TINY, assert_same_run, files_of, lisa, refusal, train_until_rename


def rename_classes(run):
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"label_names": ["B", "G", "R"]}))


def tune_weights(run):
    """With the config as it was, so that only the weights can tell."""
    model, config = load_model_folder(run), (run / "config.json").read_bytes()
    model.head.bias.data += 1
    save_model_folder(model, run)
    (run / "config.json").write_bytes(config)


def annotate_metrics(run):
    with (run / "metrics.csv").open("a") as file:
        file.write("# the run for Figure 2\n")


EDITS = {"config.json": rename_classes, "model.safetensors": tune_weights, "metrics.csv": annotate_metrics}


@pytest.mark.parametrize("name", EDITS)
def test_a_finished_run_keeps_its_edits(name, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    EDITS[name](run)
    before = files_of(run)
    assert f"changes to {name} are kept" in lisa("train", "--resume", "--output", run, "--device=cpu").err
    assert files_of(run) == before


@pytest.mark.parametrize("within_an_epoch", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_a_stopped_run_goes_on_once_its_edits_are_safe(
    name, within_an_epoch, colours, trained, tmp_path, monkeypatch
):
    if within_an_epoch:
        monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    train_until_rename(monkeypatch, 11 if within_an_epoch else 8, colours, *TINY, "--output", tmp_path)
    EDITS[name](tmp_path)
    before, resume = files_of(tmp_path), ["train", "--resume", "--output", tmp_path, "--device=cpu"]
    assert f"would replace {name} in" in refusal(*resume)
    assert files_of(tmp_path) == before
    (tmp_path / name).unlink()
    lisa(*resume)
    assert_same_run(tmp_path, trained)


def test_a_finished_run_restores_a_model_that_was_deleted(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "model.safetensors").unlink()
    lisa("train", "--resume", "--output", run, "--device=cpu")
    assert_same_run(run, trained)

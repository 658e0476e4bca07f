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


@pytest.fixture(scope="module", params=["between epochs", "within an epoch"])
def stopped(request, colours, tmp_path_factory):
    run, is_within = tmp_path_factory.mktemp("stopped"), request.param == "within an epoch"
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_within:
            monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        train_until_rename(monkeypatch, 11 if is_within else 8, colours, *TINY, "--output", run)
    return run


@pytest.mark.parametrize("name", EDITS)
def test_a_stopped_run_goes_on_once_its_edits_are_safe(name, stopped, trained, tmp_path):
    run = shutil.copytree(stopped, tmp_path / "run")
    EDITS[name](run)
    before, resume = files_of(run), ["train", "--resume", "--output", run, "--device=cpu"]
    assert f"would replace {name} in" in refusal(*resume)
    assert files_of(run) == before
    (run / name).unlink()
    lisa(*resume)
    assert_same_run(run, trained)


def test_a_finished_run_restores_a_model_that_was_deleted(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "model.safetensors").unlink()
    lisa("train", "--resume", "--output", run, "--device=cpu")
    assert_same_run(run, trained)

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from lisa_models.training import loading, loop
from tests.training.commands import (
    TINY,
    assert_same_run,
    files_of,
    lisa,
    metrics,
    refusal,
    train_until_rename,
)


# The settings come first, then six files an epoch. These cover the first epoch's and the last's.
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 6, 7, 8, 20, 21, 25])
def test_a_stop_before_any_file_changes_nothing(colours, trained, tmp_path, monkeypatch, count):
    arguments = [colours, *TINY, "--output", tmp_path]
    train_until_rename(monkeypatch, count, *arguments)
    lisa("train", *arguments, "--resume")
    assert_same_run(tmp_path, trained)
    assert (tmp_path / "curves.png").read_bytes() == (trained / "curves.png").read_bytes()


def test_a_resume_within_an_epoch_loads_no_batch_twice(colours, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    train_until_rename(monkeypatch, 11, colours, *TINY, "--output", tmp_path)
    draws, get = [], loading.ImageDataset.__getitem__
    monkeypatch.setattr(
        loading.ImageDataset, "__getitem__", lambda self, draw: draws.append(draw) or get(self, draw)
    )
    assert "after step 4 of 12" in lisa("train", "--resume", "--output", tmp_path, "--device", "cpu").err
    assert sum(seed is not None for _, seed in draws) == 8 * 7
    assert_same_run(tmp_path, trained)


def test_a_killed_process_resumes_to_the_same_weights(colours, tmp_path):
    arguments = ["train", colours, *TINY, "--epochs", "10", "--output"]
    command = [sys.executable, "-m", "lisa_models", *arguments, tmp_path / "killed"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("epoch  3/"):
                process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 2 <= len(metrics(tmp_path / "killed")) < 10
    lisa(*arguments, tmp_path / "killed", "--resume")
    lisa(*arguments, tmp_path / "left-alone")
    assert_same_run(tmp_path / "killed", tmp_path / "left-alone")


def test_folders_may_move_but_settings_and_images_may_not_change(colours, trained, tmp_path, monkeypatch):
    train_until_rename(monkeypatch, 8, colours, *TINY, "--output", tmp_path / "old")
    run, data = (tmp_path / "old").rename(tmp_path / "new"), shutil.copytree(colours, tmp_path / "data")
    resume = ["train", data, "--resume", "--output", run, "--device", "cpu"]
    assert "--epochs 4, not 5" in refusal(*resume, "--epochs", 5)
    extra = shutil.copy(data / "train/red/0.png", data / "train/red/extra.png")
    assert "are not those that" in refusal(*resume)
    os.remove(extra)
    lisa(*resume)
    assert_same_run(run, trained)


def test_fine_tuning_resumes_without_its_starting_point(colours, trained, tmp_path, monkeypatch):
    start = shutil.copytree(trained, tmp_path / "start")
    arguments = [colours, "--init", start, "--epochs", 2, "--device", "cpu", "--output"]
    lisa("train", *arguments, tmp_path / "left-alone")
    train_until_rename(monkeypatch, 8, *arguments, tmp_path / "stopped")
    shutil.rmtree(start)
    lisa("train", *arguments, tmp_path / "stopped", "--resume")
    assert_same_run(tmp_path / "stopped", tmp_path / "left-alone")


@pytest.mark.parametrize("difference", ["--seed=1", "--model-kwargs=embed_dims=[8,32]"])
def test_another_runs_checkpoint_does_not_replace_the_model(trained, colours, tmp_path, difference):
    lisa("train", colours, *TINY, "--epochs=1", difference, "--output", tmp_path / "other")
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.copy(tmp_path / "other/checkpoint.pt", run)
    before = files_of(run)
    assert "is from another run" in refusal("train", "--resume", "--output", run, "--device=cpu")
    assert files_of(run) == before
    if "embed_dims" in difference:  # as the first release wrote it
        state = torch.load(run / "checkpoint.pt")
        del state["run_id"]
        torch.save(state, run / "checkpoint.pt")
        assert "is not from the run" in refusal("train", "--resume", "--output", run, "--device=cpu")
        assert_same_run(run, trained)

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from matplotlib.image import imread
from rich.progress import Progress

from mhla.experiments import excess_risk
from mhla.experiments._runner import Name, run_experiment

COMMAND = "experiment", "excess-risk", "--quick", "--out", "run"
RESULTS = Path("run/results.json")


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


class StopsAfterTwoTrials(Progress):
    trials = 0

    def advance(self, task):
        self.trials += 1
        if self.trials == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("name", Name)
def test_a_run_in_pieces_gives_the_same_rows_and_a_figure(tmp_path, quick_rows, name):
    experiment = importlib.import_module(f"mhla.experiments.{name.name}")
    whole = [{"seed": 3, **row} for row in quick_rows(experiment, 3)]
    for done in (2, 4):
        with pytest.raises(KeyboardInterrupt):
            run_experiment(name, "quick", tmp_path, 3, None, StopsAfterTwoTrials(disable=True), resume=True)
        assert (results(tmp_path)["complete"], results(tmp_path)["rows"]) == (False, whole[:done])
    progress = Progress(disable=True)
    summary = run_experiment(name, "quick", tmp_path, 3, None, progress, resume=True)
    assert (results(tmp_path)["complete"], results(tmp_path)["rows"]) == (True, whole)
    assert progress.tasks[0].completed == progress.tasks[0].total == len(whole)
    assert results(tmp_path)["summary"] == summary and imread(tmp_path / "figure.png").std() > 0.02


def test_a_killed_run_keeps_its_trials_and_frees_its_folder(mhla):
    script = "import os, rich.progress, mhla.cli; rich.progress.Progress.advance = lambda *_: os._exit(9)"
    assert subprocess.run([sys.executable, "-c", f"{script}; mhla.cli.main()", *COMMAND]).returncode == 9
    saved = results("run")
    assert len(saved["rows"]) == 1
    saved["rows"][0]["excess_risk"], saved["cpu_seconds"] = 123.0, 1000.0  # marks that a rerun would erase
    RESULTS.write_text(json.dumps(saved))
    assert "--resume" in mhla(*COMMAND)
    mhla(*COMMAND, "--resume")
    saved = results("run")
    assert saved["complete"] and saved["rows"][0]["excess_risk"] == 123 and saved["cpu_seconds"] >= 1000


def test_seeds_can_be_added(mhla, monkeypatch):
    monkeypatch.setattr(excess_risk, "draw", lambda figure, rows: None)
    mhla(*COMMAND, "--seed", "1")
    mhla(*COMMAND, "--seeds", "2", "--resume")
    added = results("run")["rows"]
    mhla(*COMMAND, "--seeds", "2", "--overwrite")
    assert added == results("run")["rows"]


def test_other_settings_never_mix_in(mhla, monkeypatch):
    mhla(*COMMAND, "--seed", "4", "--seeds", "2")
    before, resume = RESULTS.read_text(), (*COMMAND, "--resume")
    assert "with --seed 4 --seeds 2" in mhla(*resume)
    assert "size quick, but this run has default" in mhla(*(word for word in resume if word != "--quick"))
    assert "experiment excess-risk, but" in mhla("experiment", "learn-machine", *resume[2:])
    assert "choose one" in mhla(*resume, "--overwrite")
    with FileLock("run/.lock"):
        assert "is running" in mhla(*COMMAND, "--overwrite")
    monkeypatch.setitem(excess_risk.SIZES, "quick", replace(excess_risk.SIZES["quick"], noise=2.0))
    assert "noise 1.0, but this run has 2.0" in mhla(*resume)
    assert RESULTS.read_text() == before and Path("run/figure.png").exists()

    RESULTS.write_text(json.dumps(json.loads(before) | {"format_version": 1}))
    assert "format_version 1" in mhla(*resume)
    for text in (before[:100], "[]", "{}"):
        RESULTS.write_text(text)
        assert "damaged" in mhla(*resume) and RESULTS.read_text() == text
    RESULTS.unlink()
    assert "no results.json" in mhla(*resume) and Path("run/figure.png").exists()

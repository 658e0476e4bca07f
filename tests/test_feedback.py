"""Commands start at once, show progress and share the cores. No test here depends on the machine's speed."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lisa_models.runtime import progress
from tests.training.commands import refusal

CHECKOUT = Path(__file__).parents[1]
OPENMP = ["GOMP_SPINCOUNT", "KMP_BLOCKTIME"]
OPENBLAS = ["OPENBLAS_NUM_THREADS", "OPENBLAS_THREAD_TIMEOUT"]
SETTINGS = [*OPENMP, *OPENBLAS, "KMP_LIBRARY", "OMP_WAIT_POLICY", "OMP_NUM_THREADS", "GOTO_NUM_THREADS"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in (*SETTINGS, "RANK")}
# Ends the process at its first heavy import, and prints what the libraries would have found then.
PROBE = f"""
import os, sys

def report(event, arguments):
    if event == "import" and arguments[0] in ("torch", "numpy"):
        print("loads", *(name for name in {SETTINGS} if name in os.environ), flush=True)
        os._exit(0)

sys.addaudithook(report)
"""


def console_script(name):
    module, function = re.search(rf" {name} = (.+):(.+)", (CHECKOUT / "setup.cfg").read_text()).groups()
    return ["-c", f"from {module} import {function}; {function}()"]


def at_first_import(arguments, folder, **variables):
    (folder / "sitecustomize.py").write_text(PROBE)
    environment = ENVIRONMENT | variables | {"PYTHONPATH": os.pathsep.join(map(str, (folder, CHECKOUT)))}
    return subprocess.check_output(
        [sys.executable, *arguments], env=environment, cwd=folder, text=True
    ).split()


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ([*console_script("lisa"), "list"], OPENMP),
        ([*console_script("mhla"), "benchmark"], OPENMP + OPENBLAS),
        (["-u", "-mlisa_models", "train", "--demo"], OPENMP),
        (["-m", "lisa_models", "train", "bench"], OPENMP),
        (["-m", "lisa_models", "--import", "mine", "bench"], []),
        ([*console_script("lisa"), "doctor"], []),
        (["-m", "mhla", "benchmark"], OPENMP + OPENBLAS),
    ],
)
def test_a_command_is_prepared_before_its_libraries_load(arguments, settings, tmp_path):
    assert at_first_import(arguments, tmp_path) == ["loads", *settings]


@pytest.mark.parametrize(("name", "value"), [("OMP_WAIT_POLICY", "ACTIVE"), ("GOMP_SPINCOUNT", "7")])
def test_a_users_own_setting_wins(name, value, tmp_path):
    assert at_first_import(["-m", "lisa_models", "list"], tmp_path, **{name: value}) == ["loads", name]


def test_a_users_number_of_threads_wins(tmp_path):
    found = at_first_import(["-m", "mhla", "benchmark"], tmp_path, OMP_NUM_THREADS="2")
    assert found == ["loads", *OPENMP, "OMP_NUM_THREADS"]


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import lisa_models"], ["-c", "import mhla.model"], ["-m", "theirs", "-m", "lisa_models"]],
)
def test_importing_the_library_sets_nothing(arguments, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/__init__.py").write_text("import lisa_models")
    assert at_first_import(arguments, tmp_path) == ["loads"]


def test_help_loads_neither_torch_nor_numpy(tmp_path):
    printed = at_first_import(["-m", "lisa_models", "train", "--help"], tmp_path)
    assert "Usage:" in printed and "loads" not in printed[:1]


def wait_for(text, capsys):
    written, deadline = "", time.monotonic() + 60
    while text not in written and time.monotonic() < deadline:
        time.sleep(0.01)
        written += capsys.readouterr().err
    assert text in written
    return written


def test_a_log_hears_of_silent_work(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.02)
    with progress.Reporter(activity="Exporting") as reporter:
        assert re.match(r"Exporting, 0:\d\d:\d\d so far\n", wait_for("so far\n", capsys))
        with reporter.bar("Fitting", 7):
            wait_for("Fitting: 0/7\n", capsys)


def test_a_terminal_sees_the_activity_or_the_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.Reporter(activity="[b]Exporting") as reporter:
        wait_for("[b]Exporting, 0:", capsys)
        with reporter.bar("Fitting", 7, done=3):
            wait_for("3/7", capsys)
    assert capsys.readouterr().err.endswith("\x1b[2K")  # the line is erased


def test_a_log_hears_how_far_a_long_task_has_come(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    for _ in progress.Reporter().track(range(9), "Scoring", 9):
        now += 10
    assert capsys.readouterr().err == "Scoring: 3/9, 0:01:00 left\nScoring: 6/9, 0:00:30 left\n"


def test_an_absurd_export_size_is_refused_before_the_model_is_opened(tmp_path):
    message = refusal("export", tmp_path / "unopened", "--output", tmp_path / "a.onnx", "--img-size=65536")
    assert "past the limit of 4096x4096" in message

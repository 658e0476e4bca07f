"""Commands show signs of life, and share the cores. No test here depends on the machine's speed."""

import os
import re
import subprocess
import sys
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
    if event == "subprocess.Popen":
        print("heartbeat", flush=True)
    if event == "import" and arguments[0] in ("torch", "numpy"):
        print(*(name for name in {SETTINGS} if name in os.environ), flush=True)
        os._exit(0)

sys.addaudithook(report)
"""
# Silent until its standard input closes, in a C call that stops every Python thread, as SciPy's do.
SILENT_COMMAND = """
import ctypes
from lisa_launcher import heartbeat

heartbeat.LOG_SECONDS = 0.05
heartbeat.start_heartbeat()
print("begun", end="", flush=True)
ctypes.PyDLL(None).getchar()
print("result")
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
        (console_script("lisa"), OPENMP),
        (console_script("mhla"), OPENMP + OPENBLAS),
        (["-m", "lisa_models"], OPENMP),
        (["-u", "-mlisa_models", "train", "--demo"], OPENMP),
        (["-m", "lisa_models", "train", "bench"], OPENMP),
        (["-m", "lisa_models", "--import", "mine", "bench"], []),
        ([*console_script("lisa"), "doctor"], []),
        (["-m", "mhla", "--help"], OPENMP + OPENBLAS),
    ],
)
def test_a_command_is_prepared_before_its_libraries_load(arguments, settings, tmp_path):
    assert at_first_import(arguments, tmp_path) == ["heartbeat", *settings]


@pytest.mark.parametrize(("name", "value"), [("OMP_WAIT_POLICY", "ACTIVE"), ("GOMP_SPINCOUNT", "7")])
def test_a_users_own_setting_wins(name, value, tmp_path):
    assert at_first_import(["-m", "lisa_models"], tmp_path, **{name: value}) == ["heartbeat", name]


def test_a_users_number_of_threads_wins(tmp_path):
    found = at_first_import(["-m", "mhla"], tmp_path, OMP_NUM_THREADS="2")
    assert found == ["heartbeat", *OPENMP, "OMP_NUM_THREADS"]


@pytest.mark.parametrize(
    "arguments", [["-c", "import lisa_models"], ["-c", "import mhla"], ["-m", "theirs", "-m", "lisa_models"]]
)
def test_importing_the_library_sets_nothing(arguments, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/__init__.py").write_text("import lisa_models")
    assert at_first_import(arguments, tmp_path) == []


def run_silently(reader, writer, stdout):
    """What the command writes to `writer`, if it stays silent until its second sign of life."""
    command, written = [sys.executable, "-c", SILENT_COMMAND], b""
    streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": writer}
    with subprocess.Popen(command, cwd=CHECKOUT, env=ENVIRONMENT, **streams) as process:
        while written.partition(b"begun")[2 if stdout == writer else 0].count(b"Still working") < 2:
            written += os.read(reader, 1000)
        printed, _ = process.communicate()
    os.write(writer, b"$")
    while not written.endswith(b"$"):
        written += os.read(reader, 1000)
    os.close(reader)
    os.close(writer)
    return written.decode(), printed


def test_a_log_gets_whole_lines_and_the_result_stays_apart():
    written, printed = run_silently(*os.pipe(), subprocess.PIPE)
    assert re.fullmatch(r"(Still working, after 0:\d\d:\d\d\n){2,}\$", written)
    assert printed == b"begunresult\n"


def test_a_terminal_is_left_with_the_output_alone():
    reader, writer = os.openpty()
    screen = []
    for line in run_silently(reader, writer, writer)[0].split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        screen.append(shown.rstrip())
    assert screen == ["begun", "result", "$"]


def test_a_killed_command_takes_its_heartbeat_along():
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SILENT_COMMAND]
    with subprocess.Popen(command, cwd=CHECKOUT, env=ENVIRONMENT, **streams) as process:
        assert process.stderr.readline().startswith(b"Still working")
        process.kill()
        assert b"result" not in process.communicate(timeout=60)[0]  # once no process holds the log open


def test_a_log_hears_how_far_a_long_task_has_come(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with progress.Reporter() as reporter:
        for _ in reporter.track(range(9), "Scoring", 9):
            now += 10
    assert capsys.readouterr().err == "Scoring: 3/9, 0:01:00 left\nScoring: 6/9, 0:00:30 left\n"


def test_an_absurd_export_size_is_refused_before_the_model_is_opened(tmp_path):
    message = refusal("export", tmp_path / "unopened", "--output", tmp_path / "a.onnx", "--img-size=65536")
    assert "past the limit of 4096x4096" in message

"""Time, steps and processes."""

import itertools
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lisa_models.convert import blockwise, fitting
from lisa_models.convert.fitting import Fitter
from lisa_models.models.blocks import Block
from lisa_models.runtime import hardware
from lisa_models.runtime.progress import Reporter
from tests.convert.outputs import BRIEF, cosines, recorded
from tests.convert.teachers import write_pictures
from tests.training.commands import TORCHRUN, lisa, refusal, run_lisa, weights


def last_student(run):
    return torch.load(run / "checkpoint.pt")["model"]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_run_in_steps_repeats_exactly_wherever_it_is_stopped(
    precision, teacher, photos, tmp_path, monkeypatch
):
    arguments = ["linearize", teacher, photos, *BRIEF, "--steps=7", "--precision", precision, "--output"]
    log = lisa(*arguments, tmp_path / "whole").err
    assert re.findall(r"(\d+) steps", log) == ["7", "7", "2", "4", "6", "7"]
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    save, saves = Fitter.state_dict, []

    def stop_at_every_third(fitter):
        saves.append(None)
        if len(saves) % 3 == 0:
            raise KeyboardInterrupt
        return save(fitter)

    monkeypatch.setattr(Fitter, "state_dict", stop_at_every_third)
    stops = next(n for n in range(20) if not run_lisa(*arguments, tmp_path / "stopped", "--resume").status)
    assert stops == 8
    for read in (weights, last_student):
        torch.testing.assert_close(read(tmp_path / "stopped"), read(tmp_path / "whole"), rtol=0, atol=0)
    arguments.remove("--steps=7"), arguments.remove("--steps=1")
    assert "Give --steps, not --minutes" in refusal(*arguments, tmp_path / "whole", "--resume", "--minutes=1")


def test_two_processes_fit_one_student(teacher, tmp_path):
    photos = write_pictures(tmp_path / "photos", 16)
    script = Path(__file__).with_name("two_ranks.py")
    result = subprocess.run([*TORCHRUN, script, teacher, photos, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("in each of 2 processes") == result.stdout.count("The model") == 3
    for name in ("steps", "minutes"):
        first, second = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first["student"], second["student"], rtol=0, atol=0)
        assert not torch.equal(first["images"], second["images"])
    torch.testing.assert_close(
        last_student(tmp_path / "again"), last_student(tmp_path / "steps"), rtol=0, atol=0
    )
    assert sum(cosines(result.stderr)[1]) > sum(cosines(result.stderr)[0])
    assert "processes" not in (tmp_path / "minutes/report.txt").read_text()


def test_a_budget_that_cannot_be_kept_is_announced_with_one_that_can(teacher, photos, tmp_path, monkeypatch):
    """At 10 s for each block's pass: 12 to fill the pool, 72 to fit, 8 to tune, and 16 to check."""
    monkeypatch.setattr("lisa_models.convert.fitting._seconds", lambda block, inputs: 10.0)
    monkeypatch.setattr(Fitter, "fit", lambda *_: None)
    arguments = [
        "linearize",
        teacher,
        photos,
        "--img-size=16,20",
        "--batch-size=8",
        "--no-report",
        "--output",
    ]
    log = lisa(*arguments, tmp_path / "short", "--minutes=2").err
    assert "--minutes 2 cannot be kept" in log and "about 0:18:00" in log and "at least 18." in log
    assert log.index("cannot be kept") < log.index("At the start")
    assert "cannot be kept" not in lisa(*arguments, tmp_path / "long", "--minutes=18").err


@pytest.fixture
def steps_at(teacher, photos, tmp_path_factory, monkeypatch):
    """Each block's steps, on a clock that counts only the blocks' calls, at `seconds_of(call)` each."""

    def steps(seconds_of):
        now, calls, forward = [0.0], itertools.count(), Block.forward

        def timed(block, *inputs):
            now[0] += seconds_of(next(calls))
            return forward(block, *inputs)

        clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0])
        with monkeypatch.context() as patch:
            patch.setattr(Block, "forward", timed)
            patch.setattr(Fitter, "_tune", lambda *_: None)
            for module in (fitting, hardware):
                patch.setattr(module, "time", clock)
            options = [
                *BRIEF[1:],
                "--batch-size=1",
                "--minutes=0.1",
                "--output",
                tmp_path_factory.mktemp("run"),
            ]
            log = lisa("linearize", teacher, photos, *options).err
        return list(map(int, re.findall(r"in (\d+) steps", log)))

    return steps


def test_a_slow_first_call_costs_no_steps(steps_at):
    steady = steps_at(lambda call: 0.02)
    assert steps_at(lambda call: 0.02 if call else 3.0) == pytest.approx(steady, abs=2) and min(steady) > 30


def test_a_machine_that_slows_after_it_was_timed_still_fits_every_block(steps_at):
    """The pool is then five times too large, and carrying it would leave only the least steps."""
    timing_calls = 2 * 2 * (1 + fitting.MAX_TIMED_CALLS)
    assert min(steps_at(lambda call: 0.002 if call < timing_calls else 0.01)) > 2 * blockwise.MIN_STEPS


@pytest.mark.usefixtures("blank_drawing")
def test_no_model_runs_without_a_progress_bar(teacher, photos, tmp_path, monkeypatch):
    """At 1,400 pixels one pass takes half a minute."""
    bar, open_bars, shown = Reporter.bar, [], set()

    @contextmanager
    def recording(reporter, description, *extent):
        open_bars.append(description.split()[0])
        with bar(reporter, description, *extent) as show:
            try:
                yield show
            finally:
                open_bars.remove(description.split()[0])

    def note(module, inputs):
        if isinstance(module, torch.nn.LayerNorm):
            shown.add(open_bars[-1] if open_bars else None)

    monkeypatch.setattr(Reporter, "bar", recording)
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        lisa("linearize", teacher, photos, *BRIEF, "--report", "--output", tmp_path)
    assert shown == {"Timing", "Asking", "Checking", "Fitting", "Comparing"}


def test_key_tables_that_swell_the_model_are_announced_with_remedies(teacher, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("lisa_models.convert.conversion.Conversion.convert", lambda *_: None)

    def log(*options):
        return lisa("linearize", teacher, photos, "--no-report", *options, "--output", tmp_path / "run").err

    warning = log("--img-size=96")
    assert (
        "3.0 times its teacher's parameters" in warning and f"{2 * 24 * 24 * 32:,} of them are key" in warning
    )
    assert "--img-size 16,96, or add --model-kwargs use_key_pos=False" in warning
    assert "Warning" not in log("--img-size=16,96") + log("--img-size=96", "--model-kwargs=use_key_pos=False")


@pytest.mark.usefixtures("blank_drawing")
def test_the_report_can_be_skipped_and_made_later(teacher, photos, tmp_path, monkeypatch):
    arguments = ["linearize", teacher, photos, *BRIEF, "--output", tmp_path]
    assert (
        "The model is in" in lisa(*arguments).out and recorded(tmp_path)["conversion"]["blocks_fitted"] == 2
    )
    assert not (tmp_path / "report.txt").exists() and not (tmp_path / "features.png").exists()
    monkeypatch.delattr(Fitter, "tuning_step")
    assert "class token" in lisa(*arguments, "--resume", "--report").out
    assert (tmp_path / "report.txt").exists()

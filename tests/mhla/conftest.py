import sys
from functools import cache

import numpy as np
import pytest

from mhla.cli import main


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def quick_rows():
    """An experiment's rows at the quick size, from one unbroken run with this seed."""
    return cache(lambda experiment, seed: list(experiment.run(experiment.SIZES["quick"], seed)))


@pytest.fixture
def mhla(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder, and returns its output or its error message. See `.stderr`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mhla", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        printed, run.stderr = capsys.readouterr()
        return stop.value.code or printed

    return run

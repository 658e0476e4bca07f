import sys

import numpy as np
import pytest

from mhla.cli import main


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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

"""Running `lisa` as a user would, on a model small enough to train in a second."""

import contextlib
import csv
import io
import os
import subprocess
import sys
from typing import NamedTuple
from unittest.mock import patch

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from lisa_models.cli.app import main
from lisa_models.training import run_folder

TINY_LAYOUT = {"depths": [1, 1], "embed_dims": [16, 32], "drop_path_rate": 0.2}
TINY = [
    *("--model", "lisa_pvt_tiny", "--img-size", "16", "--epochs", "4", "--batch-size", "7", "--lr", "0.003"),
    *(f"--model-kwargs={key}={value}" for key, value in TINY_LAYOUT.items()),
    *("--device", "cpu"),
]
QUICK_DEMO = ["--epochs=1", "--model-kwargs=depth=1", "--model-kwargs=patch_size=14", "--device=cpu"]


TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run"),
    *("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"),
]


def torchrun(*arguments):
    return subprocess.run([*TORCHRUN, *arguments], capture_output=True, text=True)


class Outcome(NamedTuple):
    status: int | str  # a refusal's status is its message
    out: str
    err: str


def plain_curves(history, title):
    """A PNG that follows the losses too. Matplotlib would take most of a tiny run's time."""
    losses = repr([title, *(row["val_loss"] for row in history)]).encode()
    Image.frombytes("L", (len(losses), 1), losses).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def run_lisa(*arguments, curves=plain_curves):
    """In this process, which saves importing torch. An exception here is a traceback for a user."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = patch.object(sys, "argv", ["lisa", *map(str, arguments)])
    drawing = patch.object(run_folder, "plot_curves", curves)
    with argv, drawing, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, out.getvalue(), err.getvalue())


def lisa(*arguments, **options):
    outcome = run_lisa(*arguments, **options)
    assert outcome.status == 0, outcome
    return outcome


def refusal(*arguments):
    message = run_lisa(*arguments).status
    assert isinstance(message, str) and message.startswith("error: "), message
    return message


class Killed(BaseException):
    pass


def train_until_rename(monkeypatch, count, *arguments):
    """Stop a run just before its `count`th file appears. The folder changes at no other moments."""
    replace, seen = os.replace, []

    def fatal_replace(source, target):
        seen.append(target)
        if len(seen) == count:
            raise Killed
        replace(source, target)

    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(os, "replace", fatal_replace)
        lisa("train", *arguments)


def files_of(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.name != ".lock"}


def weights(run):
    return load_file(run / "model.safetensors")


def metrics(run):
    """Without the times, which differ between equal runs."""
    with (run / "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert metrics(first) == metrics(second)


def logits_by_timm(folder, paths):
    """As someone would compute them who has only the folder and timm's manual."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(Image.open(path)) for path in paths]))

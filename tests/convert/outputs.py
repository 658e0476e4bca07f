"""Reading what `lisa linearize` and `lisa compare` print and save."""

import json
import re

from tests.training.commands import lisa

BRIEF = ["--steps=1", "--batch-size=4", "--img-size=16,20", "--device=cpu", "--no-report"]
# Landmark attention that approximates even on the tiny teachers' grids.
COARSE = {"landmarks": 4, "window": 8, "exact_below": 0}
COARSE_FLAGS = [f"--model-kwargs={name}={value}" for name, value in COARSE.items()]


def cosines(log):
    """Each check's class-token and patch cosines at the smallest size."""
    return [tuple(map(float, pair)) for pair in re.findall(r"cosines are (\S+), (\S+) at", log)]


def recorded(folder):
    return json.loads((folder / "config.json").read_text())["extra"]


def compared(*arguments):
    return json.loads(lisa("compare", *arguments, "--device=cpu", "--json").out)

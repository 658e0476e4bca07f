"""Reading what `lisa linearize` and `lisa compare` print and save."""

import json
import re

from tests.training.commands import lisa

BRIEF = ["--steps=1", "--batch-size=4", "--img-size=16,20", "--device=cpu", "--no-report"]
# Landmark attention that approximates even in a random teacher, from 100 pixels up.
COARSE = {"tolerance": 10.0, "exact_below": 0}
COARSE_FLAGS = ["--tolerance=10", "--model-kwargs=exact_below=0"]


def cosines(log):
    """Each check's class-token and patch cosines at the smallest size."""
    return [tuple(map(float, pair)) for pair in re.findall(r"cosines are (\S+), (\S+) at", log)]


def recorded(folder):
    return json.loads((folder / "config.json").read_text())["extra"]


def compared(*arguments):
    return json.loads(lisa("compare", *arguments, "--device=cpu", "--json").out)


def reported_sizes(report):
    return re.findall(r"^ *([\dx]+|own) +\d+ +-?\d\.\d{3}", report, re.M)

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

WORKFLOWS = sorted((Path(__file__).parents[1] / ".github/workflows").glob("*.yml"))


@pytest.mark.parametrize(
    "path", [path for path in WORKFLOWS if "self-hosted" not in path.read_text()], ids=lambda path: path.stem
)
def test_pip_keeps_no_cache_on_a_hosted_runner(path):
    """The environment and its wheels would not both fit on the disk."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env |= {"PIP_CONFIG_FILE": os.devnull, **yaml.safe_load(path.read_text()).get("env", {})}
    result = subprocess.run(
        [sys.executable, "-m", "pip", "cache", "dir"], env=env, capture_output=True, text=True
    )
    assert "cache is disabled" in result.stderr

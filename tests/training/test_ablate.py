import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm

from lisa_models.cli.options import parse_model_kwargs
from tests.training.commands import TINY, metrics

SCRIPT = Path(__file__).parents[2] / "tools/ablate.py"


@pytest.mark.parametrize("truncation", [None, 5])
def test_every_variant_is_another_model(truncation):
    script = runpy.run_path(SCRIPT)
    built = {}
    for name in script["VARIANTS"]:
        options = parse_model_kwargs(script["options_of"](name, truncation))
        built[name] = timm.create_model("lisa_pvt_tiny", device="meta", **options).resolved_options()
    assert built.pop(f"hops-{truncation or 3}") == built["lisa"]
    assert built["global-only"]["truncation"] == built["lisa-agent"]["truncation"] == (truncation or 3)
    assert len({str(sorted(options.items())) for options in built.values()}) == len(built) == 20


def test_the_table_holds_the_runs_scores_and_a_second_call_trains_only_what_is_new(colours, tmp_path):
    def ablate(seeds, *more):
        options = [*TINY, "--epochs=1", "--variants", "local-only", "--seeds", seeds, "--output", tmp_path]
        return subprocess.run(
            [sys.executable, SCRIPT, colours, *options, *more], capture_output=True, check=True
        ).stdout

    ablate("1")
    first = (tmp_path / "local-only-seed0/checkpoint.pt").stat().st_mtime_ns
    assert ablate("2") == (tmp_path / "table.md").read_bytes()
    assert (tmp_path / "local-only-seed0/checkpoint.pt").stat().st_mtime_ns == first
    scores = [metrics(tmp_path / f"local-only-seed{seed}")[-1]["val_top1"] for seed in (0, 1)]
    row = f"| local-only | `alpha=1` | {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f} |"
    assert row in (tmp_path / "table.md").read_text("utf-8")
    with pytest.raises(subprocess.CalledProcessError) as refused:
        ablate("3", "--no-flip")
    assert b"began with" in refused.value.stderr and not (tmp_path / "local-only-seed2").exists()

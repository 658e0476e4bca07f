import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from scipy import stats

from lisa_models.cli.options import parse_model_kwargs
from tests.training.commands import TINY, assert_same_run, lisa, metrics, plain_curves, weights
from tools import ablate

SCRIPT = Path(__file__).parents[2] / "tools/ablate.py"


@pytest.fixture(autouse=True)
def quick_curves(monkeypatch):
    monkeypatch.setattr("lisa_models.training.run_folder.plot_curves", plain_curves)


@pytest.mark.parametrize("truncation", [None, 5])
def test_every_variant_is_another_model(truncation):
    built = {}
    for name in ablate.VARIANTS:
        options = parse_model_kwargs(ablate.options_of(name, truncation))
        built[name] = timm.create_model("lisa_pvt_tiny", device="meta", **options).resolved_options()
    assert built.pop(f"hops-{truncation or 3}") == built["lisa"]
    assert built["global-only"]["truncation"] == built["lisa-agent"]["truncation"] == (truncation or 3)
    assert len({str(sorted(options.items())) for options in built.values()}) == len(built) == 20


def run(data, output, variants, *more):
    ablate.main(
        [str(data), *TINY, "--epochs=1", f"--output={output}", "--variants", *variants.split(), *more]
    )
    return json.loads((output / "results.json").read_bytes())["trials"]


def test_a_variant_takes_its_own_rate_and_fresh_seeds(colours, tmp_path):
    done = run(colours, tmp_path, "lisa+lr=0.004", "--lr=0.001", "--seeds=1", "--first-seed=8")
    lisa_run = tmp_path / "lisa+lr=0.004-seed8"
    assert [(trial["seed"], trial["alpha"]) for trial in done] == [(8, [metrics(lisa_run)[0]["alpha"]])]
    assert json.loads((lisa_run / "run.json").read_bytes())["recipe"]["lr"] == 0.004


def test_the_table_holds_paired_differences_of_the_last_epochs(colours, tmp_path, capsys):
    run(colours, tmp_path, "flatten rala", "--epochs=3", "--last=2", "--seeds=2")
    table = capsys.readouterr().out
    assert table == (tmp_path / "table.md").read_text("utf-8")
    cells = ["rala", "2"]
    for score, digits in (("val_top1", 1), ("val_loss", 3)):
        own, baseline = (
            np.array(
                [[row[score] for row in metrics(tmp_path / f"{name}-seed{s}")[1:]] for s in (0, 1)]
            ).mean(1)
            for name in ("rala", "flatten")
        )
        half = stats.t.ppf(0.975, 1) * np.ptp(own - baseline) / 2
        cells += [f"{own.mean():.{digits}f}", f"{np.mean(own - baseline):+.{digits}f} ± {half:.{digits}f}"]
    assert f"| {' | '.join(cells)} |" in table
    script = subprocess.run(
        [sys.executable, SCRIPT, "--table", "--last=2", "--output", tmp_path],
        capture_output=True,
        cwd=tmp_path,
    )
    assert script.stdout.decode() == table


def test_the_runs_of_a_seed_begin_alike(colours, tmp_path):
    run(colours, tmp_path, "linear hops-5", "--lr=1e-12", "--seeds=2", "--img-size=16x24")
    linear, walk, other = (weights(tmp_path / n) for n in ("linear-seed0", "hops-5-seed0", "hops-5-seed1"))
    torch.testing.assert_close(linear, {name: walk[name] for name in linear}, rtol=0, atol=1e-9)
    assert not torch.allclose(walk["head.weight"], other["head.weight"])


def test_another_machine_goes_on_from_the_results_alone(colours, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    first = run(colours, here, "local-only", "--seeds=1")
    text = (here / "results.json").read_text("utf-8")
    assert colours.name not in text and tmp_path.name not in text
    moved = shutil.copytree(colours, there / "data")
    shutil.copy(here / "results.json", there)
    assert run(moved, there, "local-only", "--seeds=2")[:1] == first
    assert not (there / "local-only-seed0").exists()
    run(colours, here, "local-only", "--seeds=2")
    assert_same_run(here / "local-only-seed1", there / "local-only-seed1")
    with pytest.raises(SystemExit, match="began with flip True, not False"):
        run(moved, there, "local-only", "--no-flip")
    next(moved.glob("val/*/*.png")).unlink()
    with pytest.raises(SystemExit, match="began with images"):
        run(moved, there, "local-only")
    assert not (there / "local-only-seed2").exists()


def test_a_folder_of_the_first_release_goes_on(colours, tmp_path):
    options, old = [*TINY, "--epochs=1"], tmp_path / "local-only-seed0"
    lisa("train", colours, *options, "--model-kwargs=alpha=1", "--output", old)
    with pytest.raises(SystemExit, match="no record of their options"):
        run(colours, tmp_path, "local-only")
    (tmp_path / "options.json").write_text(json.dumps(options))
    with pytest.raises(SystemExit, match="began with"):
        run(colours, tmp_path, "local-only", "--no-flip")
    saved = (old / "checkpoint.pt").stat().st_mtime_ns
    assert run(colours, tmp_path, "local-only", "--seeds=2")[0]["val_loss"] == [metrics(old)[0]["val_loss"]]
    assert (old / "checkpoint.pt").stat().st_mtime_ns == saved


def test_a_variant_that_cannot_work_stops_all_before_any_run(colours, tmp_path):
    with pytest.raises(SystemExit, match="truncation"):
        run(colours, tmp_path, "lisa flatten+truncation=2")
    assert not any(tmp_path.iterdir())


def test_a_variant_whose_class_token_sees_no_patch_is_refused(colours, tmp_path):
    options = ["--model=lisa_deit_tiny", "--img-size=32", "--model-kwargs=depth=1", f"--output={tmp_path}"]
    with pytest.raises(SystemExit, match="local-only cannot learn"):
        ablate.main([str(colours), *options, "--variants", "lisa", "local-only"])

"""The manual's commands and tables, against the results that are kept beside it."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.manual import ROOT
from tools import ablate, block_probe, lookups
from tools.trials import Results

PAGE = (ROOT / "docs/ablations.md").read_text("utf-8").replace("\\\n", "")
TOOLS = {
    "deit": ablate,
    "fresh-deit": ablate,
    "fresh-pvt": ablate,
    "block-probe": block_probe,
    "lookups": lookups,
}


def section_of(name):
    (section,) = (part for part in PAGE.split("\n## ") if f"--output docs/results/{name}" in part)
    return section


def commands_of(name):
    lines = re.findall(r"^python (?:-m )?tools\S+ (.*)", section_of(name), re.M)
    lines = [line for line in lines if f"docs/results/{name} " in f"{line} "]
    assert lines
    return [shlex.split(line) for line in lines]


def test_no_kept_result_names_a_path():
    kept = list(ROOT.glob("docs/results/*/results.json"))
    assert {path.parent.name for path in kept} >= set(TOOLS)
    assert not any(re.search(r'"(/|[A-Z]:)', path.read_text("utf-8")) for path in kept)


@pytest.mark.parametrize("name", TOOLS)
def test_a_table_is_what_its_results_give(name, monkeypatch, capsys):
    section = section_of(name)
    monkeypatch.chdir(ROOT)
    TOOLS[name].main([*commands_of(name)[-1], "--table"])
    assert f"\n\n{capsys.readouterr().out}\n" in section


@pytest.mark.parametrize("variant", ["linear", "flatten", "global-only", "local-only", "hops-2", "hops-5"])
def test_a_verdict_quotes_the_kept_deits(variant):
    trials = json.loads((ROOT / "docs/results/deit/results.json").read_bytes())["trials"]
    trials.sort(key=lambda run: run["seed"])
    cells = [variant]
    for score, digits in (("val_top1", 1), ("val_loss", 3)):
        own, other = (
            np.mean([run[score][-3:] for run in trials if run["variant"] == name], axis=1)
            for name in ("lisa", variant)
        )
        low, high = stats.ttest_rel(own, other).confidence_interval()
        cells.append(f"{(high + low) / 2:+.{digits}f} ± {(high - low) / 2:.{digits}f}")
    assert f"| {' | '.join(cells)} | **" in section_of("deit")


@pytest.mark.parametrize(
    "name", ["deit", "fresh-pvt", pytest.param("block-probe", marks=pytest.mark.slow), "lookups"]
)
def test_the_commands_go_on_from_the_kept_results(name, tmp_path, monkeypatch):
    """A changed default would shut them out of their own folder."""

    class Begun(Exception):
        pass

    def stop(*_):
        raise Begun

    if name != "lookups":
        pictures = Path(os.environ.get("LISA_TEST_DATA", tmp_path), "imagenette-160").resolve()
        if not pictures.is_dir():
            pytest.skip("needs imagenette-160 in LISA_TEST_DATA")
        (tmp_path / pictures.name).symlink_to(pictures)
    kept = Path("docs/results", name, "results.json")
    (tmp_path / kept.parent).mkdir(parents=True)
    before = shutil.copy(ROOT / kept, tmp_path / kept).read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Results, "complete", stop)
    for words in commands_of(name):
        with pytest.raises(Begun):
            TOOLS[name].main(words)
        assert kept.read_text("utf-8") == before

import json
import re
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.manual import ROOT, run_snippets, snippets


@pytest.mark.parametrize("page", ["mhla.md", "mhla-machines.md"])
def test_the_examples_and_their_assertions_run(page):
    (example,) = snippets(f"docs/{page}")
    exec(example, {})


def test_the_eeg_example_gives_its_figures(mhla, capsys):
    page = "docs/mhla-tables.md"
    text = (ROOT / page).read_text("utf-8")
    stated = np.array(re.findall(r"\| (0\.\d+) \| (0\.\d+) \|", text), dtype=float)
    assert_allclose(run_snippets(page)["errors"], stated, atol=1e-3)
    capsys.readouterr()
    (script,) = snippets(page, "sh")
    fit, predict = (json.loads(mhla(*line.split()[1:], "--json")) for line in script.splitlines())
    assert_allclose([fit["relative_train_loss"], predict["relative_loss"]], stated[0], atol=1e-3)
    assert "rank {rank} of {psi}, `λ_min` = {lambda_min:.3f}".format(**fit) in text
    for phrase in ("The {n_samples} windows", "number of {condition_number:.0f}.", "has {heads} heads"):
        assert phrase.format(**fit) in text


@pytest.mark.parametrize("name", ["width-depth", "associative-memory", "dfa-transformer"])
def test_the_manuals_command_redraws_the_kept_trials(mhla, tmp_path, monkeypatch, name):
    """A changed setting would shut the command out of its own folder. Rendering is tested on smaller runs."""
    drawn = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.extend(figure.axes)
    )
    kept = f"docs/results/{name}/results.json"
    (tmp_path / kept).parent.mkdir(parents=True)
    shutil.copy(ROOT / kept, tmp_path / kept)
    text = (ROOT / "docs/mhla-experiments.md").read_text("utf-8")
    (command,) = re.findall(rf"^mhla (.* docs/results/{name})$", text, re.M)
    mhla(*command.split())
    assert drawn and all(axes.has_data() for axes in drawn)
    assert json.loads((tmp_path / kept).read_bytes()) == json.loads((ROOT / kept).read_bytes())


@pytest.mark.parametrize("axis", ["states", "letters", "length"])
def test_the_stated_needs_for_data_are_those_of_the_kept_trials(axis):
    rows = json.loads((ROOT / "docs/results/dfa-transformer/results.json").read_bytes())["rows"]
    needs = {}
    for row in rows:
        if axis in row["sweeps"] and row["outcome"] == "reached":
            search = row[axis], row["seed"]
            needs[search] = min(needs.get(search, np.inf), row["samples"] * row["length"])
    values, need = np.array([(value, needs[value, seed]) for value, seed in sorted(needs)]).T
    medians = ", ".join(f"{median:,.0f}" for median in np.median(need.reshape(4, 3), axis=1))
    fit = stats.linregress(np.log(values), np.log(need))
    slope = f"{fit.slope:.1f} ± {stats.t.ppf(0.975, len(need) - 2) * fit.stderr:.1f}"
    assert re.search(
        f": {medians}.* slope of {slope}", (ROOT / "docs/mhla-experiments.md").read_text("utf-8")
    )

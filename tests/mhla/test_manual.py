import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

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

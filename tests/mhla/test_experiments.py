import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from numpy.testing import assert_allclose
from rich.progress import Progress

from mhla import _benchmark
from mhla.experiments import associative_memory, dfa_transformer, excess_risk, learn_machine, width_depth
from mhla.experiments._runner import Name, run_experiment


@pytest.mark.parametrize("name", Name)
def test_each_experiment_writes_results_and_a_figure(tmp_path, name):
    progress = Progress(disable=True)
    summary = run_experiment(name, "quick", tmp_path, 3, None, progress)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["complete"] and results["summary"] == summary
    assert {row["seed"] for row in results["rows"]} == {3}
    assert len(results["rows"]) == progress.tasks[0].total
    assert imread(tmp_path / "figure.png").std() > 0.02


def test_an_interrupted_experiment_keeps_its_rows(tmp_path):
    class Interrupting(Progress):
        def advance(self, task):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_experiment(Name.excess_risk, "quick", tmp_path, 0, None, Interrupting(disable=True))
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["complete"], len(results["rows"])) == (False, 1)


@pytest.mark.parametrize("experiment", [width_depth, associative_memory, dfa_transformer, excess_risk])
def test_seeds_decide_the_results(experiment):
    first, again, other = (next(experiment.run(experiment.SIZES["quick"], seed)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("kind", "heads", "layers"), [("linear", 2, 2), ("softmax", 2, 2)])
def test_students_cannot_see_later_tokens(kind, heads, layers):
    student, x = width_depth.build_student(kind, 4, heads, layers), torch.randn(2, 6, 4) / 3
    torch.testing.assert_close(student(x)[:, :3], student(x[:, :3]))


def test_convex_baseline_reaches_the_precision_of_its_labels():
    rows = [row for row in width_depth.run(width_depth.SIZES["quick"], 0) if row["model"] == "convex"]
    assert [row["relative_mse"] < 1e-13 for row in rows] == [True, True]


def test_memory_teacher_looks_up_the_value_and_attends_to_itself(rng):
    X = associative_memory.draw_tables(20, 0, rng)
    query, noise = X[:, -1, :4], X[:, -1, 4:]
    values = X[:, :4, 4:][(X[:, :4, :4] == query[:, None]).all(axis=2)]
    assert_allclose(
        associative_memory.TEACHER.predict(X), np.hstack([0 * values, values + noise]), atol=1e-12
    )


def test_dfa_histories_follow_their_tables(rng):
    states, letters, length = 3, 2, 4
    for tokens in dfa_transformer.draw_sequences(20, states, letters, length, rng).numpy():
        assert len(tokens) == 5 * states * letters + 6 * length + 2
        table = {(state, letter): to for _, state, letter, to, _ in tokens[:30].reshape(-1, 5)}
        state = dfa_transformer.FIRST_STATE
        for letter, step in zip(tokens[31:35], tokens[36:].reshape(-1, 5), strict=True):
            assert step[1:4].tolist() == [state, letter, table[state, letter]]
            state = step[3]


def test_excess_risk_approaches_the_least_squares_asymptote():
    settings = replace(
        excess_risk.SIZES["quick"], widths=(4,), samples_per_feature=(100,), reference_factor=2
    )
    row = next(excess_risk.run(settings, 0))
    assert row["excess_risk"] == pytest.approx(row["asymptote"], rel=0.4)


def test_learned_machines_are_right_wherever_they_are_covered():
    rows = list(learn_machine.run(learn_machine.SIZES["quick"], 0))
    assert all(row["covered_but_wrong"] == 0 for row in rows)
    for few, many in (rows[:2], rows[2:]):
        assert few["covered"] < many["covered"] <= many["exact"]


def test_benchmarked_methods_all_recover_the_teacher(monkeypatch):
    monkeypatch.setattr(_benchmark, "_REPEAT_SECONDS", 1e-9)
    timings = [*_benchmark.compare(3, 100, list(_benchmark.METHODS)), _benchmark.stream(2, 15_000)]
    assert [timing.error < 1e-7 for timing in timings] == [True] * 5
    assert timings[-1].samples == 15_000


def test_the_benchmark_leaves_out_memory_on_windows(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    timing = _benchmark.stream(2, 100)
    assert timing.peak_mb is None and timing.error < 1e-7

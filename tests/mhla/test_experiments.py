import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from mhla import MHLA, _benchmark
from mhla.experiments import associative_memory, dfa_transformer, excess_risk, learn_machine, width_depth


@pytest.mark.parametrize("experiment", [width_depth, associative_memory, dfa_transformer, excess_risk])
def test_seeds_decide_the_results(experiment):
    first, again, other = (next(experiment.run(experiment.SIZES["quick"], seed)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("kind", "heads", "layers"), [("linear", 2, 2), ("softmax", 2, 2)])
def test_students_cannot_see_later_tokens(kind, heads, layers):
    student, x = width_depth.build_student(kind, 4, heads, layers), torch.randn(2, 6, 4) / 3
    torch.testing.assert_close(student(x)[:, :3], student(x[:, :3]))


@pytest.mark.parametrize(("heads", "layers"), [(3, 1), (2, 3)])
def test_the_linear_student_is_a_residual_stack_of_our_layers(heads, layers):
    student, x = width_depth.LinearStack(4, heads, layers).double(), torch.randn(5, 6, 4).double() / 2
    tokens = x.numpy()
    for layer in student.hidden:
        tokens = tokens + MHLA.from_torch(layer).predict_prefixes(tokens) / (2 * heads)
    assert_allclose(student(x).detach(), MHLA.from_torch(student.last).predict_prefixes(tokens) / (2 * heads))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("experiment", [width_depth, associative_memory, dfa_transformer])
def test_a_gpu_trains_to_the_same_results(monkeypatch, experiment):
    on_gpu = list(experiment.run(experiment.SIZES["quick"], 0))
    monkeypatch.setattr(experiment, "training_device", lambda: "cpu")
    assert "cuda" in {row["device"] for row in on_gpu}
    value = "test_mse" if experiment is width_depth else "train_loss"
    on_cpu = experiment.run(experiment.SIZES["quick"], 0)
    assert_allclose([row[value] for row in on_gpu], [row[value] for row in on_cpu], rtol=1e-2, atol=1e-12)


def test_convex_baseline_reaches_the_precision_of_its_labels(quick_rows):
    rows = [row for row in quick_rows(width_depth, 3) if row["model"] == "convex"]
    assert [row["relative_mse"] < 1e-13 for row in rows] == [True, True]


def test_memory_teacher_looks_up_the_value_and_attends_to_itself(rng):
    X = associative_memory.draw_tables(20, 0, rng)
    query, noise = X[:, -1, :4], X[:, -1, 4:]
    values = X[:, :4, 4:][(X[:, :4, :4] == query[:, None]).all(axis=2)]
    assert_allclose(
        associative_memory.TEACHER.predict(X), np.hstack([0 * values, values + noise]), atol=1e-12
    )


def test_excess_risk_approaches_the_least_squares_asymptote():
    settings = replace(
        excess_risk.SIZES["quick"], widths=(4,), samples_per_feature=(100,), reference_factor=2
    )
    row = next(excess_risk.run(settings, 0))
    assert row["excess_risk"] == pytest.approx(row["asymptote"], rel=0.4)


def test_learned_machines_are_right_wherever_they_are_covered(quick_rows):
    rows = quick_rows(learn_machine, 3)
    assert all(row["covered_but_wrong"] == 0 for row in rows)
    for few, many in (rows[:2], rows[2:]):
        assert few["covered"] < many["covered"] <= many["exact"]


def test_benchmarked_methods_all_recover_the_teacher(monkeypatch):
    monkeypatch.setattr(_benchmark, "_REPEAT_SECONDS", 1e-9)
    timings = [*_benchmark.compare(3, 100, list(_benchmark.METHODS)), _benchmark.stream(2, 15_000)]
    assert [timing.error < 1e-7 for timing in timings] == [True] * 5
    assert timings[-1].samples == 15_000
    assert timings[1].times_qr == timings[1].seconds / timings[0].seconds


def test_the_benchmark_leaves_out_memory_on_windows(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    timing = _benchmark.stream(2, 100)
    assert timing.peak_mb is None and timing.error < 1e-7

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from mhla import MHLA, InputError, MHLARegressor, certify
from mhla.experiments.associative_memory import draw_tables
from tests.mhla.oracles import attention, design, label

RANKS = {
    "gaussian": 40,
    "unit norm": 40,
    "one token": 20,
    "signs": 28,
    "one-hot": 16,
    "39 samples": 39,
    "orthogonal": 16,
    "unused coordinate": 18,
}
DEFICIENT = [name for name, rank in RANKS.items() if rank < 40]


def draw(case, rng, samples=300):
    X = rng.standard_normal((samples, 6, 4))
    return {
        "gaussian": X,
        "unit norm": X / np.linalg.norm(X, axis=2, keepdims=True),
        "one token": X[:, :1],
        "signs": np.sign(X),
        "one-hot": np.eye(4)[X.argmax(axis=2)],
        "39 samples": X[:39],
        "orthogonal": np.linalg.qr(X)[0] * rng.uniform(1, 2, (samples, 1, 4)),
        "unused coordinate": X * [1, 1, 0, 1],
    }[case]


@pytest.mark.parametrize("case", RANKS)
@pytest.mark.parametrize(("solver", "dtype"), [("qr", np.float64), ("qr", np.float32), ("gram", np.float64)])
def test_rank_does_not_depend_on_scale(rng, case, solver, dtype):
    X = draw(case, rng)
    for scale in (1e-4, 1e-2, 1, 1e2, 1e4, np.array([1e-4, 1, 1e4, 1])):
        report = certify((X * scale).astype(dtype), solver=solver)
        assert (report.rank, report.psi, report.identifiable) == (RANKS[case], 40, RANKS[case] == 40)


@pytest.mark.parametrize("case", [name for name in RANKS if name != "39 samples"])
def test_half_precision_has_the_same_ranks(rng, case):
    X = draw(case, rng)
    for scale in (1e-4, 1, 1e3):
        assert certify((X * scale).astype(np.float16)).rank == RANKS[case]


@pytest.mark.parametrize("scale", [1e-5, 1, 1e3])
def test_half_precision_rounding_is_no_dimension(rng, scale):
    basis = np.linalg.qr(rng.standard_normal((4, 3)))[0].T
    X = (scale * rng.standard_normal((400, 6, 3)) @ basis).astype(np.float16)
    report = certify(X[:300])
    assert report.rank == 18 and "half precision" in report.reason
    assert MHLARegressor().fit(list(X), np.ones(400)).certify().rank == 18
    assert report.covers(X[300:]).all()
    assert certify((X.astype(float) / scale * 1e-6).astype(np.float16)).rank <= 18  # with hardly a digit left


def test_masked_tokens_are_not_uncovered(rng):
    with pytest.raises(InputError, match="masked entries"):
        certify(np.ma.masked_greater(draw("gaussian", rng), 2))


def test_many_single_precision_samples_still_pass(rng):
    assert certify(1 + rng.standard_normal((300_000, 3, 3), dtype=np.float32)).identifiable


def test_lambda_min_is_the_smallest_eigenvalue(rng):
    X = draw("gaussian", rng)
    expected = np.linalg.eigvalsh(design(X).T @ design(X) / len(X))[0]
    report, small = certify(X), certify(1e-4 * X)
    assert report.lambda_min == pytest.approx(expected)
    assert small.lambda_min * 1e24 == pytest.approx(expected)
    assert small.condition_number == pytest.approx(report.condition_number)
    assert MHLARegressor(ridge=5).fit(X, X[:, 0]).certify().lambda_min == pytest.approx(expected)
    assert report.counterexample() is None


def test_reproduces_the_papers_lambda_min(rng):
    assert 0.05 < certify(draw_tables(2**14, 0.05, rng)).lambda_min < 0.075
    assert certify(draw_tables(1000, 0, rng)).rank == 248


@pytest.mark.parametrize("samples", [0, 1, 39])
@pytest.mark.parametrize("solver", ["qr", "gram"])
def test_too_few_samples_is_a_report(rng, samples, solver):
    report = certify(rng.standard_normal((samples, 5, 4)), solver=solver)
    assert (report.identifiable, report.rank, report.lambda_min) == (False, samples, 0)
    assert "Too few samples" in report.reason
    first, second, sequence = report.counterexample()
    assert not np.allclose(first(sequence), second(sequence))


@pytest.mark.parametrize("case", DEFICIENT)
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4, np.array([1e-3, 1, 1e3, 1])])
def test_counterexample_agrees_on_the_data_only(rng, case, scale):
    X = draw(case, rng) * scale
    report, teacher = certify(X), MHLA.random(4, outputs=2, seed=rng)
    for first, second, sequence in (report.counterexample(), report.counterexample(teacher)):
        outputs = label(first, X)
        size = np.abs(outputs).max()
        assert np.abs(outputs - label(second, X)).max() < 1e-12 * size
        assert np.abs(attention(first, sequence) - attention(second, sequence)).max() > 1e-3 * size
        assert not report.covers([sequence])[0]
    assert first is teacher


@pytest.mark.parametrize("case", [name for name in DEFICIENT if name != "39 samples"])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_covers_new_inputs_of_the_same_kind_only(rng, case, scale, dtype):
    report = certify((scale * draw(case, rng)).astype(dtype))
    assert report.covers((scale * draw(case, rng, 50)).astype(dtype)).all()
    others = scale * draw("gaussian", rng, 50)
    assert not report.covers(others).any()
    assert np.isinf(report.error_bound(others, 0)).all()


def test_covers_single_precision_copies_of_the_inputs(rng):
    X = draw("orthogonal", rng)
    assert certify(X).covers(X.astype(np.float32)).all()


@pytest.mark.parametrize("case", ["gaussian", "signs"])
def test_error_bound_is_the_formula_and_holds(rng, case):
    X, teacher = draw(case, rng), MHLA.random(4, seed=rng)
    regressor = MHLARegressor().fit(X, rng.normal(label(teacher, X), 0.1))
    gap = np.mean(np.sum((regressor.predict(X) - label(teacher, X)) ** 2, axis=1))
    unseen = draw(case, rng) * 10 ** rng.uniform(-2, 2, (300, 1, 1))
    bound = regressor.certify().error_bound(unseen, gap)
    inverse = np.linalg.pinv(design(X).T @ design(X) / len(X), rcond=1e-10)
    assert_allclose(bound**2, gap * np.sum(design(unseen) @ inverse * design(unseen), axis=1))
    assert (np.linalg.norm(regressor.predict(unseen) - label(teacher, unseen), axis=1) <= bound).all()


@pytest.mark.parametrize(
    ("narrow", "thickness", "rank"), [("bfloat16", 2e-3, 18), ("float16", 2e-4, 18), ("float32", 5e-4, 33)]
)
def test_a_pass_that_rests_on_a_narrower_types_rounding_says_so(rng, narrow, thickness, rank):
    """Of the 40 features, 18 are free of the thin direction, and 15 more are linear in it."""

    def widened(X):
        return torch.tensor(X).to(getattr(torch, narrow)).double().numpy()

    X = rng.standard_normal((300, 6, 4))
    direction = np.full(4, 0.5)
    flat = X - (1 - thickness) * X @ np.outer(direction, direction)
    report = certify(list(widened(flat)))
    assert report.identifiable and f"cast from {narrow}, in which only {rank} of the 40" in report.reason
    for sound in (widened(X), np.round(5 * X + 200)):
        assert certify(sound).reason.endswith("the same function.")

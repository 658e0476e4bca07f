import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score

from mhla import MHLA, InputError, MHLARegressor
from mhla._benchmark import literal_fit
from tests.mhla.oracles import label, relative_error, weights

each_solver = pytest.mark.parametrize("solver", ["qr", "gram"])


@each_solver
@pytest.mark.parametrize("width", range(2, 9))
@pytest.mark.parametrize("heads", [1, 3, 70])
def test_recovers_teachers_on_unseen_lengths(rng, solver, width, heads):
    teacher = MHLA.random(width, heads, seed=rng)
    X = [rng.standard_normal((length, width)) for length in rng.integers(2, 7, size=600)]
    regressor = MHLARegressor(solver=solver).fit(X, teacher.predict(X))
    for length in (1, 7, 500):
        unseen = rng.standard_normal((3, length, width))
        assert relative_error(regressor.predict(unseen), label(teacher, unseen)) < 1e-9
    assert regressor.model_.distance(teacher) < 1e-9


@each_solver
@pytest.mark.parametrize(
    "case", ["full rank", "few samples", "one token", "unused coordinate", "unequal units"]
)
def test_matches_the_literal_algorithm_on_arbitrary_labels(rng, solver, case):
    X = rng.standard_normal((80, 4, 3))
    X = {
        "full rank": X,
        "few samples": X[:9],
        "one token": X[:, :1],
        "unused coordinate": X * [1, 0, 1],
        "unequal units": X[:9] * [5, 1, 0.2],
    }[case]
    y = rng.standard_normal((len(X), 2))
    fitted = MHLARegressor(solver=solver).fit(X, y).model_
    assert relative_error(weights(fitted), weights(literal_fit(X, y))) < 1e-9


@each_solver
@pytest.mark.parametrize("units", [[1, 1, 1], [1, 1e-6, 0]])
@pytest.mark.parametrize("samples", [7, 60])
def test_ridge_penalises_the_combined_weights(rng, solver, units, samples):
    X, y = rng.standard_normal((samples, 4, 3)) * units, rng.standard_normal((samples, 3))
    redundant = np.einsum("ntj,ntk,nl->njkl", X, X, X[:, -1]).reshape(samples, -1)
    expected = Ridge(alpha=2.5, fit_intercept=False).fit(redundant, y).coef_
    fitted = MHLARegressor(solver=solver, ridge=2.5).fit(X, y).model_
    assert_allclose(weights(fitted).reshape(3, -1), expected, atol=1e-10)


@each_solver
@pytest.mark.parametrize("ridge", [0, 3])
def test_partial_fit_equals_fit_and_survives_a_refused_batch(rng, solver, ridge):
    X, y = rng.standard_normal((2500, 3, 3)), rng.standard_normal((2500, 3))
    streamed = MHLARegressor(solver=solver, ridge=ridge).partial_fit(X[:1], y[:1])
    with pytest.raises(InputError, match="rescale"):
        streamed.partial_fit(X * 1e200, y)
    with pytest.raises(InputError, match="width 2, but width 3"):
        streamed.partial_fit(X[..., :2], y)
    with pytest.raises(InputError, match="earlier labels had length 3"):
        streamed.partial_fit(X, y[:, :2])
    streamed = pickle.loads(pickle.dumps(streamed)).partial_fit(X[1:], y[1:])
    assert streamed.n_samples_seen_ == 2500
    assert streamed.model_.distance(clone(streamed).fit(X, y).model_) < 1e-12
    assert streamed.fit(X[:50], y[:50]).n_samples_seen_ == 50


def test_qr_stays_accurate_on_badly_conditioned_data(rng):
    teacher, X = MHLA.random(4, 2, seed=rng), 30 + rng.standard_normal((400, 5, 4))
    regressor = MHLARegressor().fit(X, teacher.predict(X))
    assert regressor.certify().condition_number > 1e5
    assert regressor.model_.distance(teacher) < 1e-7


@each_solver
def test_well_conditioned_data_need_no_decomposition(rng, monkeypatch, solver):
    monkeypatch.delattr("mhla._solver.Summary.spectrum")  # it costs more than the whole fit
    teacher, X = MHLA.random(10, seed=rng), rng.standard_normal((2200, 8, 10), dtype=np.float32)
    assert MHLARegressor(solver=solver).fit(X, teacher.predict(X)).model_.distance(teacher) < 1e-9


def test_units_of_the_coordinates_do_not_matter(rng):
    X = rng.standard_normal((200, 5, 3))
    y, units = label(MHLA.random(3, 2, seed=rng), X), np.array([1e-6, 1, 1e5])
    regressor = MHLARegressor().fit(X[:100] * units, y[:100])
    assert relative_error(regressor.predict(X[100:] * units), y[100:]) < 1e-9


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, bool, np.float16, np.float32])
def test_narrow_types_are_widened(rng, dtype):
    X = rng.integers(2 if dtype is bool else 100, size=(200, 6, 3)).astype(dtype)
    y = rng.standard_normal(200)
    expected = MHLARegressor().fit(X.astype(float), y).predict(X.astype(float))
    assert_allclose(MHLARegressor().fit(X, y).predict(list(X)), expected, atol=1e-8)


def test_zero_data_give_the_zero_model(rng):
    regressor = MHLARegressor().fit(np.zeros((30, 2, 2)), np.ones(30))
    assert not regressor.predict(rng.standard_normal((3, 2, 2))).any()


def test_works_with_scikit_learn(rng):
    X = [rng.standard_normal((length, 2)) for length in rng.integers(2, 6, size=60)]
    y = label(MHLA.random(2, outputs=1, seed=rng), X)[:, 0]
    with pytest.raises(NotFittedError):
        MHLARegressor().predict(X)
    assert_allclose(cross_val_score(MHLARegressor(), X, y, cv=3), 1)
    search = GridSearchCV(MHLARegressor(), {"ridge": [100, 0]}, cv=3).fit(X, y)
    assert search.best_params_ == {"ridge": 0}
    assert search.predict(X).shape == (60,)


def test_memory_does_not_grow_with_the_samples(rng):
    def peak(samples):
        X, y = rng.standard_normal((samples, 4, 4), dtype=np.float32), rng.standard_normal((samples, 4))
        tracemalloc.start()
        MHLARegressor().fit(X, y)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(100_000) < 1.2 * peak(4096)


def poisoned(shape, position, value=np.nan):
    array = np.ones(shape)
    array[position] = value
    return array


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (poisoned((2000, 3, 2), (1500, 2, 1)), np.ones(2000), r"X\[1500, 2, 1\] is nan"),
        ([np.ones((3, 2)), poisoned((2, 2), (1, 0), np.inf)], [1, 1], r"X\[1\]\[1, 0\] is inf"),
        ([np.ones((3, 2)), []], [1, 1], r"X\[1\] is empty"),
        (np.ones((2, 0, 2)), [1, 1], r"X\[0\] is empty"),
        ([np.ones((3, 2)), np.ones((3, 4))], [1, 1], r"X\[1\] has width 4, but width 2"),
        ([[[1, 2], [3]]], [1], r"X\[0\]\[1\] has length 1"),
        ([[[1, [2, 3]]]], [1], r"X\[0\] is not a rectangular"),
        (np.ones((3, 2)), [1, 1, 1], r"X\[None\]"),
        ([], [], "no sequences"),
        (np.ones((0, 3, 2)), [], "no sequences"),
        (None, [], "X is None"),
        (np.ones((2, 3, 2), dtype=complex), [1, 1], "real numbers"),
        (np.ones((3, 3, 2)), [1, 1], r"X\[2\] has no label"),
        (np.ones((3, 3, 2)), [[1, 1], [1, 1], [1]], r"y\[2\] has length 1"),
        (np.ones((3, 3, 2)), poisoned((3, 2), (1, 1)), r"y\[1, 1\] is nan"),
        (np.ones((3, 3, 2)), np.ones((3, 3, 2)), "one label a sequence"),
        (np.ones((3, 3, 64)), np.ones(3), r"width 64 .* 1,417\.\d+ GB, over the limit of 4.5 GB"),
    ],
)
def test_bad_data_are_named_by_position(X, y, message):
    with pytest.raises(InputError, match=message):
        MHLARegressor().fit(X, y)


@pytest.mark.parametrize(
    "options", [{"solver": "svd"}, {"ridge": -1}, {"ridge": np.nan}, {"memory_limit_gb": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options)).split("_")[0]):
        MHLARegressor(**options).fit(np.ones((2, 2, 2)), [1, 1])


@pytest.mark.parametrize("fault", ["offset", "outlier"])
def test_single_precision_costs_the_fit_no_direction(rng, fault):
    teacher, X = MHLA.random(4, 2, seed=rng), rng.standard_normal((500, 6, 4), dtype=np.float32)
    if fault == "offset":
        X += 30
    else:
        X[0] *= 100
    regressor = MHLARegressor().fit(X, teacher.predict(X))
    assert regressor.model_.distance(teacher) < 1e-6
    assert "float64" in regressor.certify().reason


@pytest.mark.parametrize("spread", [10, 30, 100, 1e3, 1e6])
def test_an_undetermined_fit_in_unequal_units_still_fits(rng, spread):
    Z = rng.standard_normal((500, 1, 4))
    X, y = Z * [1 / spread, 1, 1, spread], MHLA.random(4, 2, seed=rng).predict(Z)
    assert MHLARegressor().fit(X, y).score(X, y) > 1 - 1e-10


def test_compression_in_unequal_units_keeps_the_function(rng):
    Z, units = rng.standard_normal((500, 6, 4)), np.array([1, 100, 100, 1e4])
    y = MHLA.random(4, 2, seed=0).predict(Z)
    small = MHLARegressor().fit(Z * units, y).model_.compress(tolerance=1e-5, scales=units)
    assert small.heads == 2
    assert np.abs(small.predict(Z * units) - y).max() < 1e-4 * np.abs(y).max()

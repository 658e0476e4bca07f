import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mhla import MHLA, InputError, MHLARegressor
from tests.mhla.oracles import attention, design, label, relative_error


@settings(max_examples=30)
@given(*[st.integers(1, 5)] * 3, st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_heads_and_coefficients_give_the_papers_formula(width, heads, outputs, lengths):
    rng = np.random.default_rng(lengths)
    model = MHLA.random(width, heads, outputs, seed=rng)
    X = [rng.standard_normal((length, width)) for length in lengths]
    expected = label(model, X)
    refolded = MHLA.from_coefficients(model.coefficients())
    assert_allclose(model.predict(X), expected, atol=1e-11)
    assert_allclose(model(X[0]), expected[0], atol=1e-11)
    assert_allclose(design(X) @ model.coefficients().T, expected, atol=1e-11)
    assert_allclose(label(refolded, X), expected, atol=1e-11)
    assert refolded.heads <= width * min(width, outputs)


def test_prefix_outputs_are_causal_across_chunks(rng):
    model, X = MHLA.random(3, 2, seed=rng), rng.standard_normal((2, 1100, 3))
    outputs = model.predict_prefixes(X)
    for end in (1, 2, 1024, 1025, 1100):
        assert_allclose(outputs[:, end - 1], label(model, X[:, :end]), atol=1e-9)
    short, long = model.predict_prefixes([X[0, :2], X[1]])
    assert_allclose(short, outputs[0, :2])
    assert_allclose(long, outputs[1])


def test_generation_feeds_outputs_back(rng):
    model, tokens = MHLA.random(3, 2, seed=rng), 0.4 * rng.standard_normal((4, 3))
    generated = model.generate(tokens, 5)
    for _ in range(5):
        tokens = np.vstack([tokens, attention(model, tokens)])
    assert_allclose(generated, tokens[4:])


def test_generation_reports_overflow():
    with pytest.raises(OverflowError, match="token 5"):
        MHLA([[[1]]], [[[1]]]).generate([[10]], 50)  # token t is about 10 ** 3 ** (t + 1)


def test_distance_compares_functions_not_weights(rng):
    model = MHLA.random(3, 2, seed=rng)
    mixing = rng.standard_normal((2, 2))
    same = MHLA(np.tensordot(mixing, model.V, 1), np.tensordot(np.linalg.inv(mixing).T, model.Q, 1))
    assert model.distance(same) < 1e-12
    assert MHLA([[[2]]], [[[3]]]).distance(MHLA([[[1]]], [[[1]]])) == 5
    with pytest.raises(InputError, match="width and outputs must match"):
        model.distance(MHLA.random(4))


def test_torch_module_matches_and_trains(rng):
    model, X = MHLA.random(3, 4, outputs=2, seed=rng), rng.standard_normal((2, 6, 3))
    module = model.to_torch()
    outputs = module(torch.from_numpy(X))
    assert_allclose(outputs.detach(), model.predict_prefixes(X))
    assert MHLA.from_torch(module).distance(model) == 0
    outputs.square().mean().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert MHLA.from_torch(module).distance(model) > 0.01


def test_save_and_load(tmp_path):
    model = MHLA.random(3, 2, seed=0)
    model.save(tmp_path / "model")
    loaded = MHLA.load(tmp_path / "model")
    assert_array_equal(loaded.V, model.V)
    assert_array_equal(loaded.Q, model.Q)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"X": 1}, "no array named format_version"),
        ({"format_version": 1, "V": np.array([{}]), "Q": 1}, "cannot read"),
        ({"format_version": 1, "V": np.ones((1, 2, 2)), "Q": np.ones((2, 2, 2))}, "V has shape"),
    ],
)
def test_load_refuses_other_files(tmp_path, arrays, message):
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(InputError, match=message):
        MHLA.load(tmp_path / "model.npz")


@pytest.mark.parametrize(("width", "heads"), [(2, 1), (4, 1), (4, 2), (4, 3), (8, 4)])
def test_compression_finds_the_teachers_head_count(rng, width, heads):
    teacher, X = MHLA.random(width, heads, seed=rng), rng.standard_normal((600, 5, width))
    fitted = MHLARegressor().fit(X, teacher.predict(X)).model_
    compressed = fitted.compress()
    assert (fitted.heads, compressed.heads) == (width**2, heads)
    assert relative_error(label(compressed, X[:9, :3]), label(teacher, X[:9, :3])) < 1e-9


def test_compression_of_a_noisy_fit_needs_a_tolerance(rng):
    teacher, X = MHLA.random(4, 2, seed=rng), rng.standard_normal((2000, 5, 4))
    fitted = MHLARegressor().fit(X, rng.normal(teacher.predict(X), 0.1)).model_
    assert fitted.compress(max_heads=3) is fitted
    compressed = fitted.compress(tolerance=0.02)
    assert compressed.heads == 2
    assert compressed.distance(teacher) < fitted.distance(teacher)

"""The CPU backends against the dense formulas. test_native.py reruns the native cases on other builds."""

import pytest
import torch
from hypothesis import given, settings

from tests.ops.agreement import CASES, Case, check_layer, check_operator, random_cases

backends = pytest.mark.parametrize("backend", ["portable", "native"])


@backends
@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer(backend, case):
    check_layer(case, backend)


@backends
@settings(max_examples=60)
@given(case=random_cases())
def test_random_layers(backend, case):
    check_layer(case, backend)


@backends
@pytest.mark.parametrize(("hops", "prefix", "window"), [(3, 2, 3), (1, 0, 5), (6, 1, 1)])
def test_operator(backend, hops, prefix, window):
    check_operator(backend, hops=hops, prefix=prefix, window=window)


@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (1, 5), (3, 2), (4, 2), (9, 2)])
def test_native_with_any_division_among_threads(batch, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_layer(Case((17, 18), prefix=1, batch=batch), "native")
    finally:
        torch.set_num_threads(before)


def test_native_with_more_prefix_tokens_than_a_tile_holds():
    check_layer(Case((2, 3), prefix=131), "native")


def test_infinite_walk():
    options = {"truncation": "inf", "hop_weighting": "geometric", "beta": 0.8}
    check_layer(Case((5, 6), prefix=1, options=options), "portable")

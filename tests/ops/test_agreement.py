"""Every backend against the dense formulas in fp64."""

import pytest
import torch
from hypothesis import Phase, given, seed, settings

from lisa_models import use_backend
from lisa_models.ops import lisa_attention
from tests.ops.agreement import CASES, Case, check_layer, check_operator, random_cases, targets

backends = targets("portable", "native", "triton")


@backends
@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer(backend, device, case):
    check_layer(case, backend, device)


@targets("portable", "native")
@settings(max_examples=60)
@given(case=random_cases())
def test_random_layers(backend, device, case):
    check_layer(case, backend, device)


@backends
@pytest.mark.parametrize(("hops", "prefix", "window"), [(3, 2, 3), (1, 0, 5), (6, 1, 1)])
def test_operator(backend, device, hops, prefix, window):
    check_operator(backend, device, hops=hops, prefix=prefix, window=window)


@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (1, 5), (3, 2), (4, 2), (9, 2)])
def test_native_with_any_division_among_threads(batch, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_layer(Case((17, 18), prefix=1, batch=batch), "native")
    finally:
        torch.set_num_threads(before)


@backends
def test_more_prefix_tokens_than_a_tile_holds(backend, device):
    check_layer(Case((2, 3), prefix=131), backend, device)


@pytest.mark.gpu
@pytest.mark.parametrize("seed_value", range(8))
def test_random_layers_on_triton(seed_value):
    """Each case compiles its own kernels, so there are few, in tests that can run side by side."""

    @seed(seed_value)
    @settings(max_examples=2, phases=[Phase.generate])
    @given(case=random_cases())
    def check(case):
        check_layer(case, "triton", "cuda")

    check()


@backends
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 0.05), (torch.bfloat16, 0.1)], ids=["fp16", "bf16"]
)
@pytest.mark.parametrize("case", CASES[:2], ids=str)
def test_half_precision(backend, device, case, dtype, tolerance):
    """The loosest gradient is the gate's, where rounding flips a few ReLUs."""
    check_layer(case, backend, device, dtype, tolerance)


@targets("native", "triton")
@pytest.mark.parametrize("width", [72, 80, 128])
def test_wide_heads(backend, device, width):
    """In bf16, in which they fit every card."""
    check_layer(Case((17, 18), width=width, prefix=1), backend, device, torch.bfloat16, 0.1)


@pytest.mark.parametrize("case", [*CASES, Case((17, 18), width=72, options={"truncation": 4})], ids=str)
def test_native_bf16_products(bf16_products, case):
    check_layer(case, "native", dtype=torch.bfloat16, tolerance=0.1)


def test_native_bf16_products_round_their_factors_and_nothing_in_fp32(bf16_products):
    """Rounding the result alone would leave less error than the lower bound."""
    q, k, v = torch.rand(3, 1, 2, 391, 40).bfloat16()
    v, beta = v - 0.5, torch.tensor([0, 0.5, 0.5]).expand(1, 2, 391, 3)

    def attended(backend, dtype):
        with use_backend(backend):
            return lisa_attention(q.to(dtype), k.to(dtype), v.to(dtype), beta, (17, 23), alpha=0).double()

    wanted = attended("reference", torch.float64)
    floor = (wanted.bfloat16() - wanted).norm()
    assert 1.02 * floor < (attended("native", torch.bfloat16) - wanted).norm() < 2 * floor
    assert (attended("native", torch.float32) - wanted).norm() < 0.01 * floor


def test_infinite_walk():
    options = {"truncation": "inf", "hop_weighting": "geometric", "beta": 0.8}
    check_layer(Case((5, 6), prefix=1, options=options), "portable")

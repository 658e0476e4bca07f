"""The GPU kernels' results, in Triton's interpreter, with every load and store watched."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings

from lisa_models import use_backend
from tests.ops import test_fused, test_numerics
from tests.ops.agreement import (
    CASES,
    Case,
    assert_agree,
    check_layer,
    check_operator,
    layer_results,
    random_cases,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1; `make test` runs it that way"
)


@pytest.fixture(autouse=True)
def launches():
    """Deterministic mode fills fresh memory with NaN, which exposes anything read before it is written."""
    from tools.interpreter import faithful_bf16, quick_calls, watch_memory

    torch.use_deterministic_algorithms(True)
    with quick_calls(), faithful_bf16(), watch_memory() as watched:
        yield watched
    torch.use_deterministic_algorithms(False)
    assert watched
    assert [(kernel, name) for kernel, uses in watched for name, use in uses.items() if use.could_race] == []


@pytest.mark.parametrize("case", CASES, ids=str)
def test_interpreted_layer(case):
    # The interpreter takes a tenth of a second over each program.
    heads = 1 if case.grid[0] * case.grid[1] > 100 else min(case.heads, 2)
    check_layer(replace(case, batch=1, heads=heads), "triton")


@pytest.mark.parametrize(("heads", "width"), [(2, 72), (1, 80), (1, 128)])
def test_interpreted_wide_heads(heads, width):
    check_layer(Case((3, 5), heads, width, batch=1), "triton")


@pytest.mark.parametrize("batch", [3, 6])
def test_interpreted_batches(batch):
    """Images are taken in groups, whose size depends on the batch's."""
    check_layer(Case((1, 2), heads=1, prefix=1, batch=batch, options={"dwc_kernel_size": 1}), "triton")


def test_interpreted_split_sums(launches, monkeypatch):
    """Several images, heads and splits at once, as on a card."""
    monkeypatch.setattr("lisa_models.ops.lisa.triton.plan.multiprocessors", lambda _: 132)
    monkeypatch.setattr("lisa_models.ops.lisa.triton.launch.SUMMARY_TOKENS", 64)
    monkeypatch.setattr("lisa_models.ops.lisa.triton.launch._plans", {})
    check_layer(Case((9, 8), options={"dwc_kernel_size": 3, "lepe": True}), "triton")
    assert [kernel for kernel, _ in launches].count("add_up_summaries") == 2


def test_interpreted_prefix_longer_than_a_tile():
    check_layer(Case((2, 3), heads=1, prefix=67, batch=1), "triton")


@pytest.mark.parametrize(
    ("hops", "prefix", "window"), [(3, 2, 3), pytest.param(1, 0, 1, marks=pytest.mark.slow)]
)
def test_interpreted_operator(hops, prefix, window):
    check_operator("triton", hops=hops, prefix=prefix, window=window)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.05), (torch.bfloat16, 0.1)], ids=str)
def test_interpreted_half_precision(dtype, tolerance):
    check_layer(Case((7, 8), 2, 32, batch=1), "triton", dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("level", [0.0, -1e4, 1e8])
def test_interpreted_flat_queries_and_keys(level):
    test_numerics.test_flat_queries_and_keys_stay_finite("triton", "cpu", 3, level)


def test_interpreted_vanishing_sums():
    test_numerics.test_the_walk_is_stochastic("triton", "cpu", 7)
    test_numerics.test_a_key_channel_that_is_all_zero_keeps_its_gradient("triton", "cpu")


@pytest.mark.parametrize("part", [0, 1, 2], ids=["q", "k", "v"])
def test_interpreted_nan(part):
    test_numerics.test_a_nan_is_not_swallowed("triton", "cpu", part)


def test_interpreted_strided_operands():
    test_fused.test_strided_operands("triton", "cpu")


@pytest.mark.slow
def test_interpreted_under_torch_compile():
    """With symbolic sizes, from which the tensors that are kept take their own."""
    torch.compiler.reset()
    layer, _ = Case((2, 2), heads=1).build()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for grid in [(2, 3), (4, 5)]:
        x, grad_y = torch.randn(2, 2, grid[0] * grid[1], 8)
        actual = layer_results(compiled, x, grid, grad_y, "triton")
        actual = {name.removeprefix("_orig_mod."): value for name, value in actual.items()}
        assert_agree(actual, layer_results(layer, x, grid, grad_y, "reference"), 1e-4)


@pytest.mark.slow
def test_interpreted_limits():
    options = {"truncation": 16, "local_window": 15, "dwc_kernel_size": 7}
    check_layer(Case((9, 9), heads=1, batch=1, options=options), "triton")


@pytest.mark.slow
def test_interpreted_random_layers():
    @settings(max_examples=10, phases=[Phase.generate])
    @given(case=random_cases())
    def check(case):
        check_layer(replace(case, batch=1), "triton")

    check()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_interpreted_proof_allows_for_half_precision(dtype, tmp_path, monkeypatch):
    """Otherwise `auto` would turn every card away under autocast."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    layer, x = Case((2, 2), heads=1, width=64, prefix=1, batch=1).build()
    with warnings.catch_warnings(), torch.autocast("cpu", dtype), use_backend("auto"):
        warnings.filterwarnings("error", ".*could not be proved")
        assert layer(x, (2, 2)).dtype == dtype


def test_interpreted_traffic():
    """In tensors of n × C, leaving out the key table and what does not grow with both n and C."""
    from tools.kernel_costs import Step, watch_parts

    sizes = {"qkv": 3, "y": 1, "grad_y": 1, "grad_features": 2, "grad_qkv": 3}
    moved = [
        sum(sizes.get(name, 0) * part for _, parts in launched for name, part in parts.items())
        for launched in watch_parts(Step(batch=1, grid=(4, 8), prefix=0, heads=1))
    ]
    assert moved == pytest.approx([9, 23])

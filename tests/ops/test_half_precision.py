"""Half precision: `portable` as a GPU runs it, and `native` in bf16."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lisa_models import LiSAAttention, use_backend
from lisa_models.ops import lisa_attention
from lisa_models.ops.native import library
from tests.ops.agreement import CASES, Case, check_layer, layer_results

HALVES = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 0.002), (torch.bfloat16, 0.015)], ids=["fp16", "bf16"]
)
INFINITE = Case((5, 6), options={"truncation": "inf", "hop_weighting": "geometric"})


@pytest.fixture(autouse=True)
def narrow_on_the_cpu(monkeypatch):
    monkeypatch.setattr("lisa_models.ops.lisa.portable.WIDENS_ON", ())


@HALVES
@pytest.mark.parametrize("case", [CASES[1], *CASES[5:], INFINITE], ids=str)
def test_it_agrees_with_the_dense_formulas(case, dtype, tolerance):
    """The bound is the gate's, where rounding flips a few ReLUs."""
    check_layer(case, "portable", "cpu", dtype, 0.1)
    layer, x = case.build()
    layer, x = layer.to(dtype), x.to(dtype)
    with use_backend("portable"):
        y, expected = layer(x, case.grid), layer.double()(x.double(), case.grid)
    assert (y - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "gain", "alpha"),
    [(torch.bfloat16, 1, None), (torch.float16, 100, None), (torch.float16, 100, 0)],
)
def test_more_tokens_than_fp16_can_count(dtype, gain, alpha):
    layer, grid = LiSAAttention(8, 1, (56, 56), alpha=alpha, dwc_kernel_size=0), (200, 336)
    x = gain * (torch.randn(1, 200 * 336, 8) + 0.5)
    with torch.no_grad():
        expected = layer(x, grid)
    with use_backend("portable"), torch.autocast("cpu", dtype):
        y = layer(x.requires_grad_(), grid)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y) / 1024)
    assert all(tensor.isfinite().all() for tensor in (y, *grads))
    if gain == 1 or alpha == 0:  # at 100×, rounding alone flips the local softmax
        assert (y - expected).norm() < 0.02 * expected.norm()


def test_no_token_sized_tensor_is_made_wide_in_bf16_or_kept_wide_in_fp16():
    made, kept = set(), set()

    def note(dtypes, x):
        if isinstance(x, torch.Tensor) and x.numel() >= 2 * 400 * 64:
            dtypes.add(x.dtype)
        return x

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return note(made, operator(*args, **kwargs or {}))

    layer, x = LiSAAttention(64, 2, (20, 20), device="meta"), torch.empty(2, 400, 64, device="meta")
    with Watcher():
        layer.bfloat16()(x.new_empty(x.shape, dtype=torch.bfloat16))
    x = x.half()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: note(kept, x), lambda x: x):
        layer.half()(x)
    assert (made, kept) == ({torch.bfloat16}, {torch.float16})


@HALVES
def test_a_masked_volume(dtype, tolerance):
    layer, x, mask = LiSAAttention(16, 2, (2, 3, 4)), torch.randn(2, 24, 16), torch.rand(2, 24) > 0.3
    expected = layer(x, mask=mask)
    with torch.autocast("cpu", dtype):
        assert (layer(x, mask=mask) - expected).norm() < tolerance * expected.norm()


@pytest.mark.slow
def test_it_compiles_in_one_graph():
    layer, x = Case((3, 4)).build()
    torch.compiler.reset()
    with use_backend("portable"):
        expected = layer.half()(x.half())
        torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x.half()), expected)


@pytest.mark.parametrize("case", [CASES[1], CASES[-1], INFINITE], ids=str)
def test_a_step_reads_nothing_back_from_the_card(case):
    """Each of these would wait for the card, and end the capture of a CUDA graph."""
    layer, x = case.build()
    layer, x = layer.bfloat16(), x.bfloat16()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer_results(layer, x, case.grid, x, "portable")
    assert not {event.name for event in profile.events()} & {"aten::nonzero", "aten::_linalg_check_errors"}


@pytest.mark.skipif(bool(library.UNAVAILABLE), reason="the native kernel is not built")
@pytest.mark.parametrize("width", [20, 32, 64])
def test_the_native_kernel_reads_bf16_exactly_and_rounds_as_torch_does(monkeypatch, width):
    monkeypatch.setattr(library, "HAS_BF16_PRODUCTS", False)
    q, k, v = torch.rand(3, 2, 2, 35, width).bfloat16()
    v[1, 0, 3, 5] = torch.nan
    beta = torch.rand(2, 2, 35, 3)
    with use_backend("native"):
        wide = lisa_attention(q.float(), k.float(), v.float(), beta, (5, 7))
        found = lisa_attention(q, k, v, beta, (5, 7))
    torch.testing.assert_close(found, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(bool(library.UNAVAILABLE), reason="the native kernel is not built")
def test_the_native_kernel_copies_no_bf16_tokens():
    q, beta = torch.rand(1, 2, 1024, 32).bfloat16().requires_grad_(), torch.rand(1, 2, 1024, 3)
    with use_backend("native"), torch.profiler.profile(record_shapes=True) as profile:
        lisa_attention(q, q, q, beta, (32, 32)).sum().backward()
    casts = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert not [shape for shape in casts if math.prod(shape) >= q.numel()]

"""Inputs that overflow, underflow or divide by zero in a naive implementation."""

import pytest
import torch

from lisa_models import LiSAAttention, use_backend
from lisa_models.ops import lisa_attention
from tests.ops.agreement import Case, assert_agree, layer_results, targets

backends = targets("portable", "native", "portable-gpu", "triton")
DETECTION_GRID = (200, 336)  # stride 4 of 800 × 1344: more tokens than fp16 can count


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


@backends
@pytest.mark.parametrize("precision", ["fp16 autocast", "bf16 autocast", "half"])
@pytest.mark.parametrize(("gain", "alpha"), [(1, None), (100, None), (100, 0)])
def test_half_precision_at_detection_size(backend, device, precision, gain, alpha):
    dim = 64 if device == "cuda" else 8  # a CPU multiplies half-precision matrices slowly
    layer = LiSAAttention(dim, 2, (56, 56), alpha=alpha).to(device)
    x = (gain * torch.randn(1, 200 * 336, dim, device=device)).requires_grad_()
    with use_backend(backend):
        with torch.no_grad():
            expected = layer(x, DETECTION_GRID)
        if precision == "half":
            y = layer.half()(x.half(), DETECTION_GRID)
        else:
            with torch.autocast(device, torch.float16 if precision.startswith("fp16") else torch.bfloat16):
                y = layer(x, DETECTION_GRID)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y) / 1024)
    assert all(tensor.isfinite().all() for tensor in (y, *grads))
    if gain == 1 or alpha == 0:  # at 100×, rounding alone flips the local softmax
        assert relative_error(y, expected) < 0.02


@backends
@pytest.mark.parametrize("hops", [1, 3, 7])
@pytest.mark.parametrize("level", [0.0, 2.0, -1e4, 1e8])
def test_flat_queries_and_keys_stay_finite(backend, device, hops, level):
    layer = LiSAAttention(16, 2, (5, 6), truncation=hops, alpha=0 if level > 1e4 else None).to(device)
    with torch.no_grad():
        layer.qkv.weight[:32], layer.qkv.bias[:32] = 0, level
    x = torch.randn(2, 30, 16, device=device)
    results = layer_results(layer, x, (5, 6), torch.randn_like(x), backend)
    assert [name for name, tensor in results.items() if not tensor.isfinite().all()] == []


@backends
@pytest.mark.parametrize("hops", [1, 3, 7])
def test_the_walk_is_stochastic(backend, device, hops):
    q, k = torch.rand(2, 1, 2, 30, 8, device=device)
    q[:, :, 0] = 0  # this row's normaliser is ε alone
    last_hop = torch.eye(hops, device=device)[-1].expand(1, 2, 30, hops)
    with use_backend(backend):
        row_sums = lisa_attention(
            q,
            k + (torch.arange(30, device=device) > 0)[:, None] * 1e6,
            torch.ones_like(q),
            last_hop,
            (5, 6),
            alpha=0,
        )
    torch.testing.assert_close(row_sums[:, :, 1:], torch.ones_like(row_sums[:, :, 1:]))
    assert (row_sums[:, :, 0] == (hops == 1)).all()


@backends
def test_a_key_channel_that_is_all_zero_keeps_its_gradient(backend, device):
    q, k, v, beta = *torch.rand(3, 1, 2, 30, 8, device=device), torch.rand(1, 2, 30, 3, device=device)
    k[..., 0], k[..., 1] = 0, 1e-18

    def results(backend, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        with use_backend(backend):
            y = lisa_attention(*leaves, beta.to(dtype), (5, 6))
        return dict(zip("yqkv", [y, *torch.autograd.grad(y.square().sum(), leaves)], strict=True))

    assert_agree(results(backend, torch.float32), results("reference", torch.float64), 1e-4)


@backends
@pytest.mark.parametrize("part", [0, 1, 2], ids=["q", "k", "v"])
def test_a_nan_is_not_swallowed(backend, device, part):
    """Loss scaling and divergence checks rely on seeing it."""
    layer, x = Case((5, 6)).build()
    layer.qkv.bias.data[16 * part] = torch.nan
    with use_backend(backend):
        assert layer.to(device)(x.to(device), (5, 6)).isnan().any()


def test_native_leaves_denormals_on_for_other_code():
    layer, x = Case((5, 6)).build()
    with use_backend("native"):
        layer(x, (5, 6))
    assert torch.tensor(1e-30) * 1e-10 > 0

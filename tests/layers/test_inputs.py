"""Masks, grids of one and three dimensions, and the options that timm's attention has."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.layers import Attention

from lisa_models import LiSAAttention, use_backend
from lisa_models.layers.factory import AttentionFactory
from lisa_models.ops import lisa_attention

LAYERS = pytest.mark.parametrize("attention", ["lisa", "flatten", "linear"])


def build(attention, grid_size, prefix=1, **options):
    layer = AttentionFactory(attention, options).build(8, 2, grid_size, prefix)
    for parameter in layer.parameters(recurse=False):
        torch.nn.init.normal_(parameter, std=0.5)
    return layer


def with_gradients(layer, y):
    return [y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))]


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("lisa", {}),
        ("lisa", {"truncation": "inf", "hop_weighting": "geometric", "qk_norm": True}),
        ("flatten", {}),
        ("linear", {}),
    ],
)
@pytest.mark.parametrize("grid", [(9,), (5, 6), (3, 4, 5)])
def test_padding_changes_no_real_tokens_output_or_any_gradient(attention, options, grid):
    layer = build(attention, (3, 2, 4)[: len(grid)], **options).double()
    boxes = [[slice(0, side - 2) for side in grid], [slice(1, side) for side in grid], [slice(None)]]
    real = torch.zeros(4, *grid, dtype=torch.bool)  # the last sample is all padding
    for sample, box in enumerate(boxes):
        real[(sample, *box)] = True
    mask = F.pad(real.flatten(1), (1, 0), value=True)
    mask[3] = False
    x = torch.randn(*mask.shape, 8, dtype=torch.float64).masked_fill(~mask[..., None], math.nan)
    alone = [layer(x[i, mask[i]][None], real[(i, *box)].shape)[0] for i, box in enumerate(boxes)]
    expected = with_gradients(layer, torch.cat(alone))
    for backend in ("auto", "reference"):
        with use_backend(backend):
            y = layer(x, grid, mask=mask)
        assert not y[~mask].any()
        torch.testing.assert_close(with_gradients(layer, y[mask]), expected)


def test_a_mask_with_holes_agrees_with_the_dense_formulas_and_no_kernel_ignores_it():
    layer, x, mask = build("lisa", (5, 6), 2), torch.randn(2, 32, 8), torch.rand(2, 32) > 0.4
    with use_backend("reference"):
        expected = layer(x, mask=mask)
    torch.testing.assert_close(layer(x, mask=mask), expected)
    torch.testing.assert_close(layer(x, mask=torch.ones_like(mask)), layer(x))
    with use_backend("native"), pytest.raises(RuntimeError, match="mask"):
        layer(x, mask=mask)


@pytest.mark.parametrize(("grid", "backend"), [((7,), "native"), ((7,), "portable"), ((3, 4, 2), "auto")])
@pytest.mark.parametrize("lepe", [False, True])
def test_other_grids_against_a_loop_over_tokens(grid, backend, lepe):
    layer = LiSAAttention(8, 2, grid, alpha=1, focus_power=1, dwc_kernel_size=3, lepe=lepe)
    torch.nn.init.normal_(layer.key_pos)
    x, conv = torch.randn(1, math.prod(grid), 8), layer.lepe if lepe else layer.dwc
    q, k, v = layer.qkv(x[0]).view(*grid, 24).chunk(3, -1)
    q, k = ((part.relu() + 1e-6).view(*grid, 2, 4) / math.log(2) for part in (q, k + layer.key_pos))
    rows = []
    for cell in itertools.product(*map(range, grid)):
        near = [c for c in itertools.product(*map(range, grid)) if np.abs(np.subtract(c, cell)).max() <= 1]
        shares = torch.stack([(q[cell] * k[c]).sum(-1) / 2 for c in near]).softmax(0).repeat_interleave(4, 1)
        taps = torch.stack([conv.weight[:, 0][(..., *np.subtract(c, cell) + 1)] for c in near])
        mixed = (shares + taps.repeat(1, 2 - lepe)) * torch.stack([v[c] for c in near])
        rows.append(mixed.sum(0) + conv.bias.repeat(2 - lepe))
    with use_backend(backend):
        torch.testing.assert_close(layer(x)[0], layer.proj(torch.stack(rows)))


@LAYERS
@pytest.mark.parametrize("grid", [(6,), (2, 3), (2, 3, 2)])
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_the_grid_defaults_to_the_one_last_set_in_scripts_too(attention, grid):
    layer, x = build(attention, (2,) * len(grid), qk_norm=True), torch.randn(2, 1 + math.prod(grid), 8)
    expected = layer(x, grid)
    layer.set_grid_size(grid)
    torch.testing.assert_close(layer(x), expected)
    if attention == "lisa" or len(grid) == 2:
        scripted, mask = torch.jit.script(layer), torch.rand(x.shape[:2]) > 0.3
        torch.testing.assert_close([scripted(x), scripted(x, grid, mask)], [expected, layer(x, grid, mask)])


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["lisa", "flatten"])
def test_a_masked_volume_compiles_and_exports(attention):
    layer, x, mask = build(attention, (2, 2, 2)), torch.randn(2, 13, 8), torch.rand(2, 13) > 0.3
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    exported = torch.export.export(layer, (x, (2, 3, 2), torch.ones_like(mask))).module()
    for twin in (compiled, exported):
        torch.testing.assert_close(twin(x, (2, 3, 2), mask), layer(x, (2, 3, 2), mask))


@pytest.mark.parametrize("attention", ["lisa", "flatten", "agent", "lisa_angular", "landmark"])
@pytest.mark.parametrize("grid", [20, (20,), (4, 5, 1), (4.0, 5.0), "45", (-4, -5), torch.ones(1, 21) > 0])
def test_a_bad_grid_is_named(attention, grid):
    with pytest.raises(ValueError, match=r"grid .*\(height, width\)"):
        build(attention, (4, 5))(torch.zeros(1, 21, 8), grid)


def test_grids_of_other_types_and_none():
    layer, x = build("lisa", (2, 2)), torch.randn(1, 21, 8)
    for grid in ([4, 5], torch.Size([4, 5]), (np.int64(4), np.int64(5)), np.array([4, 5])):
        assert torch.equal(layer(x, grid), layer(x, (4, 5)))
    with pytest.raises(ValueError, match="2x2 grid"):
        layer(x)
    with pytest.raises(ValueError, match="must pass grid"):
        LiSAAttention(8, 2, use_key_pos=False)(x)
    with pytest.raises(ValueError, match="grid must be"):
        lisa_attention(*torch.ones(4, 1, 2, 20, 4), 20)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(torch.ones(1, 21), "booleans"), (torch.ones(1, 20) > 0, "prefix tokens included"), ([True], "tensor")],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        build("lisa", (4, 5))(torch.zeros(1, 21, 8), mask=mask)


@LAYERS
def test_timms_options_have_its_keys_and_its_meaning(attention):
    options = {"qkv_bias": False, "qk_norm": True, "proj_drop": 0.5}
    layer, x = build(attention, (4, 5), **options), torch.randn(2, 21, 8)
    assert options.items() <= layer.options.items()
    timms = Attention(8, 2, **options, norm_layer=lambda d, **_: torch.nn.LayerNorm(d, 1e-6))
    for parameter in timms.parameters():
        torch.nn.init.normal_(parameter)
    keys = layer.load_state_dict(timms.state_dict(), strict=False)
    assert not keys.unexpected_keys and "qkv.bias" not in keys.missing_keys

    def timms_qkv(_, __, ___):
        q, k, v = timms.qkv(x).view(2, 21, 3, 2, 4).unbind(2)
        return torch.cat([part.flatten(2) for part in (timms.q_norm(q), timms.k_norm(k), v)], -1)

    without = build(attention, (4, 5))
    without.load_state_dict(layer.state_dict(), strict=False)
    without.qkv.register_forward_hook(timms_qkv)
    expected, dropped = without(x), layer(x)
    torch.testing.assert_close(layer.eval()(x), expected)
    assert 0.3 < (dropped == 0).float().mean() < 0.7
    torch.testing.assert_close(dropped[dropped != 0], 2 * expected[dropped != 0])

"""PolaFormer, InLine, MLLA and RALA, against dense n × n formulas."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lisa_models.layers.factory import AttentionFactory
from tests.layers.test_other_cores import (
    GRID,
    HEADS,
    PREFIX,
    assert_same_with_gradients,
    heads,
    image,
    merged,
)
from tests.models.small import perturbed

WIDTH, TOKENS = 8, PREFIX + math.prod(GRID)


def build(attention, dtype=torch.float64, **options):
    return perturbed(
        AttentionFactory(attention, options).build(HEADS * WIDTH, HEADS, GRID, PREFIX, dtype=dtype)
    )


def tokens(maps):
    return F.pad(maps.flatten(2), (PREFIX, 0)).mT


def normalised(weights, by):
    return weights / (by.sum(-1, keepdim=True) + TOKENS * 1e-6)


def rotated(x, frequencies):
    """Each token times its own block-diagonal rotation matrix."""
    cells = [(0, 0)] * PREFIX + [(row, column) for row in range(GRID[0]) for column in range(GRID[1])]
    matrices = []
    for cell in cells:
        angles = [place * frequency for place in cell for frequency in frequencies]
        blocks = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
        matrices.append(torch.block_diag(*x.new_tensor(blocks)))
    return (torch.stack(matrices) @ x[..., None])[..., 0]


def pola(layer, x, q, k, v):
    k = k + torch.cat([layer.key_pos_prefix, layer.key_pos.flatten(0, 1)])
    power, scale = 1 + 4 * layer.power_logit.sigmoid(), F.softplus(layer.scale)
    q_up, q_down, k_up, k_down = (heads((part / scale).relu() ** power) for part in (q, -q, k, -k))
    like, opposite = q_up @ k_up.mT + q_down @ k_down.mT, q_up @ k_down.mT + q_down @ k_up.mT
    first, second = heads(v).chunk(2, -1)
    y = torch.cat([normalised(like, like) @ first, normalised(opposite, opposite) @ second], -1)
    local = torch.cat([layer.dwc(head) for head in image(v).chunk(HEADS, 1)], 1)
    return (merged(y) + tokens(local)) * layer.output_gate(x)


def inline(layer, x, q, k, v):
    scores = heads(q) @ heads(k).mT / math.sqrt(WIDTH) / TOKENS
    weights = scores - scores.mean(-1, keepdim=True) + 1 / TOKENS
    taps = layer.filter_out(F.gelu(layer.filter_in(x.mean(1)[..., None])))
    local = (F.unfold(image(v), 3, padding=1) * taps).unflatten(1, (-1, 9)).sum(2)
    return merged(weights @ heads(v)) + tokens(local)


def mlla(layer, x, q, k, v):
    q, k, frequencies = F.elu(q) + 1, F.elu(k) + 1, [1, 0.1, 0.01, 0.001]
    scores = heads(rotated(q, frequencies)) @ heads(rotated(k, frequencies)).mT
    return merged(normalised(scores, heads(q) @ heads(k).mT) @ heads(v)) + tokens(layer.lepe(image(v)))


def rala(layer, x, q, k, v):
    q, k, frequencies = heads(F.elu(q) + 1), heads(F.elu(k) + 1), [1, 0.0001]
    importance = TOKENS * (q @ k.mT / math.sqrt(WIDTH)).mean(2, keepdim=True).softmax(-1)
    scores = rotated(q, frequencies) @ rotated(k, frequencies).mT * importance
    y = merged(normalised(scores, q @ k.mT * importance) @ heads(v))
    return (y + tokens(layer.lepe(image(v)))) * layer.output_gate(x)


FORMULAS = {"pola": pola, "inline": inline, "mlla": mlla, "rala": rala}
every_peer = pytest.mark.parametrize("attention", FORMULAS)


@every_peer
def test_the_output_and_gradients_are_the_formulas(attention):
    layer, x = build(attention), torch.randn(2, TOKENS, HEADS * WIDTH, dtype=torch.float64)
    expected = layer.proj(FORMULAS[attention](layer, x, *layer.qkv(x).chunk(3, -1)))
    assert_same_with_gradients(layer, layer(x, GRID), expected)


@every_peer
def test_a_traced_layer_is_the_same_at_another_batch_size(attention):
    class OnGrid(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x, GRID)

    module, x = OnGrid(build(attention, torch.float32)), torch.randn(3, TOKENS, HEADS * WIDTH)
    assert_close(torch.jit.trace(module, x[:2], check_trace=False)(x), module(x))


@every_peer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_half_precision_stays_close_on_many_tokens(attention, dtype):
    layer, x, grid = build(attention, torch.float32), 5 * torch.randn(1, 1 + 200 * 200, 16), (200, 200)
    expected = layer(x, grid)
    with torch.autocast("cpu", dtype):
        mixed = layer(x, grid)
    for y in (mixed, copy.deepcopy(layer).to(dtype)(x.to(dtype), grid)):
        assert (y - expected).norm() < 0.05 * expected.norm()


def test_training_follows_inference_on_a_new_grid():
    layer, x = build("mlla", torch.float32), torch.randn(1, 1 + 3 * 7, HEADS * WIDTH)
    with torch.inference_mode():
        layer(x, (3, 7))
    layer(x, (3, 7)).sum().backward()
    assert layer.qkv.weight.grad.any()


@every_peer
def test_a_grid_that_does_not_match_is_refused(attention):
    with pytest.raises(ValueError, match="4x4 grid"):
        build(attention, torch.float32)(torch.zeros(1, TOKENS, HEADS * WIDTH), (4, 4))


@pytest.mark.parametrize(("attention", "dim"), [("pola", 6), ("mlla", 6), ("rala", 12), ("inline", 7)])
def test_a_width_that_cannot_work_is_refused(attention, dim):
    with pytest.raises(ValueError, match=r"width|divide"):
        AttentionFactory(attention, {}).build(dim, 2, GRID)

"""Agent and angular attention, and their multi-hop forms, against dense n × n formulas."""

import math

import pytest
import torch
import torch.nn.functional as F

from lisa_models.layers.factory import AttentionFactory
from tests.models.small import perturbed

GRID, PREFIX, HEADS, WIDTH = (5, 4), 1, 2, 6


def build(attention, **options):
    factory = AttentionFactory(attention, options)
    return perturbed(factory.build(HEADS * WIDTH, HEADS, (3, 3), PREFIX, dtype=torch.float64))


@pytest.fixture
def x():
    return torch.randn(2, PREFIX + math.prod(GRID), HEADS * WIDTH, dtype=torch.float64)


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(-3, -2)


def image(x):
    return x[:, PREFIX:].mT.unflatten(2, GRID)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def agent_bias(bias):
    def resized(table):
        return F.interpolate(table.permute(2, 0, 1)[None], size=GRID, mode="bilinear")[0].flatten(1).T

    return heads(torch.cat([bias.prefix, resized(bias.coarse) + resized(bias.rows) + resized(bias.columns)]))


def agent_transitions(layer, q, k):
    agents = heads(F.adaptive_avg_pool2d(image(q), 3).flatten(2).mT)
    left = (heads(q) @ agents.mT / math.sqrt(WIDTH) + agent_bias(layer.query_bias)).softmax(-1)
    right = (agents @ heads(k).mT / math.sqrt(WIDTH) + agent_bias(layer.key_bias).mT).softmax(-1)
    return left @ right


def cosines(q, k):
    return F.cosine_similarity(heads(q)[:, :, :, None], heads(k)[:, :, None], dim=-1)


def lisa_mix(layer, transitions, q, k, v):
    q, k, v = heads(q), heads(k), heads(v)
    beta = layer.gate(torch.cat([q, k], dim=-1)).softmax(-1)
    walked = sum(beta[..., t, None] * (transitions.matrix_power(t) @ v) for t in range(beta.shape[-1]))
    cells = torch.cartesian_prod(*map(torch.arange, GRID))
    near = torch.block_diag(torch.eye(PREFIX), ((cells[:, None] - cells).abs().amax(-1) <= 1).float())
    local = (q @ k.mT / math.sqrt(WIDTH)).masked_fill(near == 0, -math.inf).softmax(-1) @ v
    alpha = layer.alpha_logit.sigmoid()
    return (1 - alpha) * walked + alpha * local


def assert_same_with_gradients(layer, actual, expected):
    results = [
        [y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))] for y in (actual, expected)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("attention", "options"), [("agent", {}), ("lisa_agent", {"truncation": 4})])
def test_agent(attention, options, x):
    layer = build(attention, num_agents=9, **options)
    q, k, v = layer.qkv(x).chunk(3, dim=-1)
    transitions = agent_transitions(layer, q, k)
    y = transitions @ heads(v) if attention == "agent" else lisa_mix(layer, transitions, q, k, v)
    convolved = F.pad(layer.dwc(image(v)).flatten(2), (PREFIX, 0)).mT
    assert_same_with_gradients(layer, layer(x, GRID), layer.proj(merged(y) + convolved))


@pytest.mark.parametrize("attention", ["angular", "lisa_angular"])
def test_angular(attention, x):
    layer = build(attention)
    q, k, v = layer.qkv(x).chunk(3, dim=-1)
    if attention == "angular":
        y = F.normalize(heads(v) / 2 + cosines(q, k) @ heads(v) / math.pi, dim=-1)
    else:
        y = lisa_mix(layer, F.normalize(0.5 + cosines(q, k) / math.pi, p=1, dim=-1), q, k, v)
    assert_same_with_gradients(layer, layer(x, GRID), layer.proj(merged(y + layer.dconv(heads(v)))))


@pytest.mark.parametrize("attention", ["agent", "lisa_agent", "angular", "lisa_angular"])
def test_a_grid_that_does_not_match_is_refused(attention, x):
    with pytest.raises(ValueError, match="4x4 grid"):
        build(attention)(x, (4, 4))


@pytest.mark.parametrize("attention", ["agent", "lisa_agent", "angular", "lisa_angular"])
def test_heads_that_do_not_divide_the_width_are_refused(attention):
    with pytest.raises(ValueError, match="num_heads must divide dim=12, got 5"):
        AttentionFactory(attention, {}).build(12, 5, GRID)

"""Each backend's steps against an oracle. Choices are discontinuous, so they are given."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.cluster.vq import vq
from scipy.special import logsumexp, softmax

from lisa_models.ops.landmark import portable, reference
from lisa_models.ops.landmark.native import NativeSteps
from lisa_models.ops.landmark.planning import Level, Plan, kmeans, probes_of

on_both = pytest.mark.parametrize("steps", [portable, NativeSteps(torch.float32)], ids=["portable", "native"])


def drawn(queries, keys, width, value_width, level):
    """Rows that lie apart, as a head's do. Some groups and clusters may be empty."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, 2, d)[:, 0] for n, d in ((queries, width), (keys, width), (keys, value_width)))
    groups, clusters = torch.randint(level.groups, (queries,)), torch.randint(level.clusters, (keys,))
    return q, k, v, Plan(level, groups, torch.randn(level.groups, width), clusters)


def wide(q, k, v, plan):
    return q.double(), k.double(), v.double(), plan._replace(centres=plan.centres.double())


def test_the_reference_is_the_manuals_formula():
    q, k, v, plan = wide(*drawn(9, 30, 4, 3, Level(3, 20, 8)))
    y = reference.attend_groups(q, k, v, plan)
    k, v, clusters = k.numpy(), v.numpy(), plan.clusters.numpy()
    for query, centre, found in zip(q.numpy(), plan.centres[plan.groups].numpy(), y, strict=True):
        rest, exact = np.split(np.argsort(k @ centre), [10])
        logits, values = list(k[exact] @ query), list(v[exact])
        for members in (rest[clusters[rest] == cluster] for cluster in set(clusters[rest])):
            w = softmax(k[members] @ centre)
            logits.append((query - centre) @ (w @ k[members]) + logsumexp(k[members] @ centre))
            values.append(w @ v[members])
        np.testing.assert_allclose(found, softmax(logits) @ values, atol=1e-12)


def test_a_query_at_its_groups_centre_gets_softmax():
    _, k, v, plan = wide(*drawn(9, 50, 4, 3, Level(3, 5, 4)))
    q = plan.centres[plan.groups]
    torch.testing.assert_close(reference.attend_groups(q, k, v, plan), (q @ k.T).softmax(1) @ v)


@on_both
@settings(max_examples=20)
@example(queries=300, keys=900, width=64, value_width=64, level=Level(2, 200, 100))  # several tiles
@example(queries=200, keys=40, width=3, value_width=5, level=Level(150, 40, 3))  # every key is exact
@given(
    queries=st.integers(1, 150),
    keys=st.integers(30, 300),
    width=st.integers(1, 40),
    value_width=st.integers(1, 40),
    level=st.builds(Level, st.integers(1, 70), st.integers(1, 30), st.integers(1, 40)),
)
def test_the_softmax_of_given_groups(steps, queries, keys, width, value_width, level):
    inputs = drawn(queries, keys, width, value_width, level)
    wanted = reference.attend_groups(*wide(*inputs))
    torch.testing.assert_close(steps.attend_groups(*inputs), wanted.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "sizes",
    [
        (300, 900, 64, 64, Level(2, 200, 100)),
        (70, 301, 141, 7, Level(40, 31, 3)),
        (9, 40, 3, 80, Level(3, 5, 60)),
    ],
)
def test_the_native_softmax_with_bf16_products(bf16_products, sizes):
    q, k, v, plan = drawn(*sizes)
    scale = q.shape[1] ** -0.5
    q, k, v, centres = (x.bfloat16().float() for x in (scale * q, k, v, scale * plan.centres))
    inputs = q, k, v, plan._replace(centres=centres)
    wanted = reference.attend_groups(*wide(*inputs))
    error = (NativeSteps(torch.bfloat16).attend_groups(*inputs) - wanted).norm() / wanted.norm()
    assert 1e-4 < error < 4e-3


@pytest.mark.parametrize(("tokens", "width", "count"), [(130, 7, 5), (333, 135, 101)])
def test_a_native_step_of_k_means_with_bf16_products(bf16_products, tokens, width, count):
    x, centres = torch.randn(tokens, width), torch.randn(count, width).bfloat16().float()
    members, _ = NativeSteps(torch.bfloat16).assign(x, centres, -0.5 * centres.square().sum(1))
    assert members.tolist() == vq(x.bfloat16().float().numpy(), centres.numpy())[0].tolist()


def test_portable_gradients_are_the_derivatives():
    *qkv, plan = wide(*drawn(7, 20, 2, 3, Level(3, 12, 9)))  # some clusters have only exact keys
    leaves = [x.clone().requires_grad_() for x in qkv]
    assert torch.autograd.gradcheck(lambda *x: portable.attend_groups(*x, plan), leaves, fast_mode=True)


@on_both
@pytest.mark.parametrize(("tokens", "width", "count"), [(1, 3, 2), (130, 7, 5), (333, 64, 101)])
def test_a_step_of_k_means(steps, tokens, width, count):
    x, centres = torch.randn(2 * tokens, width)[::2], torch.randn(count, width)
    members, sums = steps.assign(x, centres, -0.5 * centres.square().sum(1))
    assert members.tolist() == vq(x.numpy(), centres.numpy())[0].tolist()
    wanted = [[*x[members == m].sum(0), (members == m).sum()] for m in range(count)]
    torch.testing.assert_close(sums, torch.tensor(wanted))


@on_both
def test_k_means_ends_with_each_centre_at_its_members_mean(steps):
    x = torch.randn(500, 4) + 1000
    members, centres = kmeans(x, 8, steps)
    torch.testing.assert_close(centres, torch.stack([x[members == m].mean(0) for m in range(8)]))
    assert (x - centres[members]).square().mean() < 0.6 * x.var(0).mean()


def test_the_probes_are_not_the_tokens_that_seed_the_groups():
    """Seeds fit their groups better than most tokens, so a check on them would read too low."""
    x, seeds = torch.arange(10_000.0)[:, None], []

    def assign(sample, directions, offsets):
        seeds.append(directions[:, 0] + 5000)  # they are measured from the first, which is the middle token
        return portable.assign(sample, directions, offsets)

    kmeans(x, 128, SimpleNamespace(assign=assign))
    assert len(set(seeds[0].tolist()) & set(probes_of(x).tolist())) <= 1

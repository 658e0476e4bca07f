"""The dense reference and the clustering, against the manual's formula written out in loops."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.cluster.vq import vq

from lisa_models import use_backend
from lisa_models.ops import landmark_attention
from lisa_models.ops.landmark import clusters, layout, reference
from tests.ops.landmark.cases import Case


def one_query_at_a_time(q, k, v, members, grid, window):
    """`q` is scaled, and on the grid. The first key and value are a class token's."""
    places, keys, values = list(itertools.product(*map(range, grid))), k[1:], v[1:]
    mean_k, mean_v = ({m: x[members == m].mean(0) for m in set(members)} for x in (keys, values))
    covariance = np.mean(
        [np.outer(keys[j] - mean_k[m], values[j] - mean_v[m]) for j, m in enumerate(members)], 0
    )
    for query, place in zip(q, places, strict=True):
        corner = [
            max(0, min(p // 8 * 8 - (window - 8) // 2, side - window))
            for p, side in zip(place, grid, strict=True)
        ]
        near = np.array(
            [all(c <= p < c + window for c, p in zip(corner, other, strict=True)) for other in places]
        )
        # A key outside the window is replaced by its cluster's mean, and so is its value.
        seen_k = [k[0], *(keys[j] if near[j] else mean_k[m] for j, m in enumerate(members))]
        seen_v = [v[0], *(values[j] if near[j] else mean_v[m] for j, m in enumerate(members))]
        weights = np.exp(np.array(seen_k) @ query)
        weights /= weights.sum()
        yield weights @ seen_v + 0.7 * weights[1:][~near].sum() * (query - q.mean(0)) @ covariance


def test_the_reference_is_the_formula():
    grid, window = (11, 19), 10
    q, k, v = Case(grid, width=4, heads=1, batch=1).tensors(torch.float64)
    members = torch.randint(1, 7, (1, 1, 11 * 19))
    y = reference.attend(q[:, :, 1:], k, v, members, grid, 0.5, 7, window)
    arrays = (x[0, 0].numpy() for x in (0.5 * q[:, :, 1:], k, v, members))
    np.testing.assert_allclose(y[0, 0], list(one_query_at_a_time(*arrays, grid, window)), atol=1e-12)


def test_clustering_is_k_means_from_cells():
    k = torch.randn(1, 1, 12 * 18, 5, dtype=torch.float64)
    keys, (rows, columns) = k[0, 0].numpy(), np.divmod(np.arange(12 * 18), 18)
    centres = np.array([keys[rows // 3 * 6 + columns // 3 == m].mean(0) for m in range(24)])
    for sample in (keys[::5], keys[::3], keys[::3]):
        members = vq(sample, centres)[0]
        for m in set(members):
            centres[m] = sample[members == m].mean(0)
    assert clusters.assign(k, (12, 18), 24).flatten().tolist() == vq(keys, centres)[0].tolist()


@pytest.mark.parametrize("grid", [(100, 100), (1, 3000), (3000, 1), (37, 90), (4, 700)])
def test_cells_use_most_of_the_landmarks_on_a_grid_of_any_shape(grid):
    cells = layout.cells(grid, 256, torch.device("cpu"))
    assert cells.max() < 256 and len(cells.unique()) >= 240


@pytest.mark.parametrize("backend", ["reference", "portable", "native"])
@pytest.mark.parametrize(
    "options", [{"window": 20, "landmarks": 3}, {"window": 8, "landmarks": 400}], ids=str
)
def test_a_whole_window_or_a_landmark_for_each_token_is_softmax(backend, options):
    q, k, v = Case((20, 20), prefix=3).tensors()
    with use_backend(backend):
        y = landmark_attention(q, k, v, (20, 20), 3, scale=0.4, exact_below=0, **options)
    torch.testing.assert_close(y, F.scaled_dot_product_attention(q, k, v, scale=0.4))


def test_the_first_order_term_brings_it_nearer_to_softmax(monkeypatch):
    q, k, _ = Case((24, 24), prefix=0, width=8).tensors()
    v = k @ torch.randn(8, 8)

    def error():
        with use_backend("reference"):
            y = landmark_attention(q, k, v, (24, 24), landmarks=16, window=8, exact_below=0)
        return (y - F.scaled_dot_product_attention(q, k, v)).norm()

    with_term = error()
    monkeypatch.setattr(reference, "DAMPING", 0)
    assert with_term < 0.6 * error()

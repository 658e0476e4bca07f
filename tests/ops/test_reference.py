"""The oracle's own oracle: the layer token by token, in NumPy, sharing no code with the package."""

import numpy as np
import pytest
import torch
from scipy.ndimage import correlate, zoom
from scipy.special import expit, softmax

from lisa_models import LiSAAttention, use_backend
from lisa_models.layers.flatten import FLattenAttention
from tests.ops.agreement import Case


def by_hand(layer, x, grid, prefix, heads, attend):
    p = {name: value.numpy() for name, value in layer.state_dict().items()}
    q, k, v = np.split(x @ p["qkv.weight"].T + p["qkv.bias"], 3, axis=1)
    factors = (grid[0] / p["key_pos"].shape[0], grid[1] / p["key_pos"].shape[1], 1)
    table = zoom(p["key_pos"], factors, order=1, grid_mode=True, mode="nearest")
    k = k + np.concatenate([p["key_pos_prefix"], table.reshape(-1, x.shape[1])])

    def features(rows):
        u = (np.maximum(rows, 0) + 1e-6) / np.log1p(np.exp(p["scale"]))
        return np.array([np.linalg.norm(row) * row**3 / np.linalg.norm(row**3) for row in u])

    outputs = []
    for head in zip(*(np.split(part, heads, axis=1) for part in (features(q), features(k), v)), strict=True):
        y = attend(p, *head)
        for c in range(y.shape[1]):
            image = head[2][prefix:, c].reshape(grid)
            y[prefix:, c] += (
                correlate(image, p["dwc.weight"][c, 0], mode="constant").ravel() + p["dwc.bias"][c]
            )
        outputs.append(y)
    return np.concatenate(outputs, axis=1) @ p["proj.weight"].T + p["proj.bias"]


# 4 × 16 and 16 × 4 have 64 tokens, so guessing a square grid would be wrong without raising.
@pytest.mark.parametrize("grid", [(16, 20), (4, 16), (16, 4)])
@torch.no_grad()
def test_lisa(grid):
    layer, x = Case(grid, prefix=2, table=(5, 3)).build()
    places = [None, None, *np.ndindex(grid)]

    def attend(p, q, k, v):
        step = np.array([k @ query / (query @ k.sum(0) + 1e-6) for query in q])
        hops, y = [v, step @ v, step @ step @ v], np.zeros_like(v)
        for i, here in enumerate(places):
            hidden = np.maximum(p["gate.fc1.weight"] @ np.concatenate([q[i], k[i]]) + p["gate.fc1.bias"], 0)
            beta, alpha = softmax(p["gate.fc2.weight"] @ hidden + p["gate.fc2.bias"]), expit(p["alpha_logit"])
            near = [
                j
                for j, there in enumerate(places)
                if i == j or (here and there and max(abs(here[0] - there[0]), abs(here[1] - there[1])) <= 1)
            ]
            local = softmax(k[near] @ q[i] / np.sqrt(8)) @ v[near]
            y[i] = (1 - alpha) * sum(
                weight * hop[i] for weight, hop in zip(beta, hops, strict=True)
            ) + alpha * local
        return y

    with use_backend("reference"):
        y = layer.double()(x.double(), grid)
    np.testing.assert_allclose(y[0], by_hand(layer, x[0].double().numpy(), grid, 2, 2, attend), atol=1e-10)


@torch.no_grad()
def test_flatten():
    layer, x = FLattenAttention(16, 2, (5, 3), 1).double(), torch.randn(1, 25, 16).double()
    for parameter in layer.parameters(recurse=False):
        parameter.normal_()

    def attend(_, q, k, v):
        return np.array([(k @ query) @ v / len(k) / (query @ k.mean(0) + 1e-6) for query in q])

    np.testing.assert_allclose(
        layer(x, (4, 6))[0], by_hand(layer, x[0].numpy(), (4, 6), 1, 2, attend), atol=1e-10
    )


def test_the_infinite_walk_is_the_limit_of_geometric_ones():
    infinite, long = (
        LiSAAttention(16, 2, (4, 5), truncation=hops, hop_weighting="geometric").double()
        for hops in ("inf", 40)
    )
    long.load_state_dict(infinite.state_dict())
    x = torch.randn(2, 20, 16).double()
    torch.testing.assert_close(infinite(x, (4, 5)), long(x, (4, 5)), atol=1e-10, rtol=0)

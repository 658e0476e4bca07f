"""Inputs for the attention maps' tests, and a model on which landmarks pass their check."""

import math

import torch
from PIL import Image

from tests.models.small import create, perturbed

SIZE = (200, 232)  # 25 × 29 patches, which is enough for the first level to pay


def with_landmarks(attention="landmark", **options):
    """Its attention is sharp enough for landmarks to differ from softmax."""
    options = {"tolerance": 100, "exact_below": 0, "depth": 1, "reg_tokens": 1} | options
    model = perturbed(create("deit", attention=attention, **options))
    for block in model.blocks:
        block.attn.qkv.weight.data *= 3
    return model


def pixels(height=48, width=56):
    return torch.randn(3, height, width, dtype=torch.float64)


def photograph(width=140, height=120):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


def all_rows(maps, name, hops=None):
    """One field of every token's `Rows`, stacked into matrices `(…, n, n)`."""
    count = maps.num_prefix_tokens + math.prod(maps.grid)
    return torch.stack([getattr(maps.rows(token, hops), name) for token in range(count)], -2)


@torch.no_grad()
def input_of(block, model, image):
    inputs = []
    with block.norm1.register_forward_hook(lambda _, __, x: inputs.append(x)):
        model(image[None])
    return inputs[0]

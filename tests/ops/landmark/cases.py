"""Inputs for landmark attention."""

import torch
import torch.nn.functional as F


def scene(tokens=1500, width=16, heads=2, batch=1, kinds=24, noise=0.1, seed=0):
    """q, k and v as views of one projection. As in a picture, each token is near one of a few kinds."""
    generator = torch.Generator().manual_seed(seed)
    kind = torch.randint(kinds, (batch, tokens), generator=generator)
    x = 1.5 * torch.randn(kinds, 3, heads, width, generator=generator)[kind]
    return (x + noise * torch.randn(x.shape, generator=generator)).permute(2, 0, 3, 1, 4)


def error(y, q, k, v, **options):
    """Against softmax in fp64, as the operator measures it, but on every query."""
    wanted = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    return ((y - wanted).norm() / (wanted - wanted.mean(2, keepdim=True)).norm()).item()

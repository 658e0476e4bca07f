"""What LiSA's local branch has learned so far: its share, and how far it is from a box blur."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lisa_models.layers.lisa import LiSAAttention
from lisa_models.ops.dispatch import use_backend


@torch.no_grad()
def measure_local_branch(model: nn.Module, images: Tensor) -> dict[str, float]:
    """Means over the layers, or nothing if none has a window. An entropy of 1 is an even mean over it."""
    measured = []

    def measure(layer: LiSAAttention, inputs: tuple[Tensor, tuple[int, int]]) -> None:
        walk = layer.factors(*inputs).walk
        assert walk is not None
        shares = walk.local[:, :, layer.num_prefix_tokens :]
        entropy = torch.special.entr(shares.cpu()).sum(-1).mean().item()
        measured.append((walk.alpha, entropy / math.log(shares.shape[-1])))

    layers = [
        layer for layer in model.modules() if isinstance(layer, LiSAAttention) and layer.local_window > 1
    ]
    if not layers:
        return {}
    with ExitStack() as hooks, use_backend("portable"):  # a GPU would compile kernels for this one call
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        model.eval()(images)
    return dict(zip(("alpha", "local_entropy"), torch.tensor(measured).mean(0).tolist(), strict=True))

"""Whether the model is being turned into a graph that must run elsewhere, at any size."""

import torch

from lisa_models.ops.torch_internals import is_exported

__all__ = ["is_exported", "is_traced_or_exported"]


def is_traced_or_exported() -> bool:
    return torch.jit.is_tracing() or is_exported()

"""Whether the model is being turned into a graph that must run elsewhere, at any size."""

import torch


def is_traced_or_exported() -> bool:
    return torch.jit.is_tracing() or is_exported()


def is_exported() -> bool:
    """Under `torch.export`, on which the ONNX exporter rests."""
    # Not `torch.compiler.is_exporting()`, which torch 2.11 also calls true under `torch.compile`.
    return torch.compiler._is_exporting_flag

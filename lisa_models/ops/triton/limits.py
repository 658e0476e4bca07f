"""What the kernels can take, and what they keep. This is read without importing Triton."""

import torch
from torch import Tensor

from lisa_models.ops.operands import Weights
from lisa_models.ops.sizes import Sizes

READS_ALPHA_LOGIT = False


def exceeded(sizes: Sizes) -> str | None:
    """Why the kernels cannot take these sizes."""
    # Past these, a head's matrices outgrow shared memory, or the unrolled loops take minutes to compile.
    for name, value, limit in (
        ("head width", sizes.head_width, 64),
        ("dim", sizes.channels, 4096),
        ("truncation", sizes.hops, 16),
        ("local_window", sizes.window, 7),
        ("dwc_kernel_size", sizes.conv_size, 7),
    ):
        if value > limit:
            return f"its {name} is at most {limit}, not {value}"
    return None


def empty_kept(qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """`norms` and `state`. A head's state is z, a summary per read-out, and the core."""
    padded = max(16, 1 << (int(sizes.head_width) - 1).bit_length())
    rows = 1 + (sizes.readouts + (1 if sizes.has_core else 0)) * padded
    state = qkv.new_empty((sizes.batch, sizes.heads, rows, padded), dtype=torch.float32)
    return qkv.new_empty((sizes.batch, sizes.tokens, 0), dtype=torch.float32), state

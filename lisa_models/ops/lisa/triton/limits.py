"""What the kernels can take, and what they keep. This is read without importing Triton."""

import torch
from torch import Tensor

from lisa_models.ops.lisa.operands import Sizes, Weights
from lisa_models.ops.lisa.triton.layer import HOP_PAD, describe, kept_lengths

READS_ALPHA_LOGIT = True


def exceeded(sizes: Sizes) -> str | None:
    """Why the kernels cannot take these sizes."""
    # Past these, a tile outgrows shared memory, or the unrolled loops take minutes to compile.
    for name, value, limit in (
        ("head width", sizes.head_width, 128),
        ("dim", sizes.channels, 4096),
        ("truncation", sizes.hops, HOP_PAD),
        ("local_window", sizes.window, 15),
        ("dwc_kernel_size", sizes.conv_size, 7),
    ):
        if value > limit:
            return f"its {name} is at most {limit}, not {value}"
    return None


def empty_kept(qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """`norms` and `state`, which hold what `kept_lengths` lists."""
    layer = describe(qkv, weights, sizes)
    floats, matrices = kept_lengths(layer, sizes.batch, sizes.tokens)
    norms = qkv.new_empty(sum(floats), dtype=torch.float32)
    return norms, (qkv if layer.BF16 else norms).new_empty(sum(matrices))

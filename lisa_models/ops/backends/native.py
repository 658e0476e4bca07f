"""The fused CPU kernel as a backend."""

import torch
from torch import Tensor

from lisa_models.ops.backends.fused import FusedBackend
from lisa_models.ops.native import library
from lisa_models.ops.operands import Weights
from lisa_models.ops.sizes import Sizes


class NativeBackend(FusedBackend):
    name = "native"
    merit = "the fastest on cpu"
    launcher = "lisa_models.ops.native.launch"

    def device_obstacle(self, device: torch.device) -> str | None:
        return library.UNAVAILABLE if device.type == "cpu" else f"it runs on the CPU, not on {device.type}"

    def describe(self) -> str:
        obstacle = library.UNAVAILABLE
        return f"unavailable: {obstacle}" if obstacle else f"available ({library.describe()})"

    def empty_kept(self, qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
        """A head's state is z, a summary for each read-out, and the core."""
        padded = (sizes.head_width + 15) // 16 * 16
        rows = 1 + (sizes.readouts + (1 if sizes.has_core else 0)) * padded
        state = qkv.new_empty((sizes.batch, sizes.heads, rows, padded), dtype=torch.float32)
        return qkv.new_empty((sizes.batch, sizes.tokens, 4), dtype=torch.float32), state

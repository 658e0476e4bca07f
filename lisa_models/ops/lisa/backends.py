"""What a backend of LiSA answers, and the two that are plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.lisa import half_precision, portable
from lisa_models.ops.lisa.operands import Settings, Weights, weights_like
from lisa_models.ops.precision import HALVES, full_precision, widened
from lisa_models.ops.torch_internals import is_transformed


class Backend:
    """One way to compute the operator. Each `why_not` gives a reason why it cannot, or `None` if it can."""

    name: str
    why_chosen: str

    def why_not_on(self, device: torch.device) -> str | None:
        return None

    def why_not(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        return self.why_not_on(qkv.device)

    def why_untrusted(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        """Why `auto` passes over a call that this backend could run."""
        return None

    def describe(self) -> str:
        """Whether it can run on this machine, and why not."""
        return "available"

    def attend(self, qkv: Tensor, weights: Weights, settings: Settings, by_name: bool) -> Tensor:
        """`(batch, n, 3C)` to `(batch, n, C)`. Asked for `by_name`, it hands nothing to another backend."""
        raise NotImplementedError


WIDENS_ON = ("cpu",)  # most processors emulate half-precision products, slowly


class PlainBackend(Backend):
    def __init__(self, name: str, function: Callable[[Tensor, Weights, Settings], Tensor]) -> None:
        self.name, self.function = name, function

    def attend(self, qkv: Tensor, weights: Weights, settings: Settings, by_name: bool) -> Tensor:
        with full_precision(qkv.device):
            wide = widened(qkv)
            return self.function(wide, weights_like(weights, wide), settings).to(qkv.dtype)


class PortableBackend(PlainBackend):
    def __init__(self) -> None:
        super().__init__("portable", portable.attend)

    def attend(self, qkv: Tensor, weights: Weights, settings: Settings, by_name: bool) -> Tensor:
        if not _stays_in_half(qkv):
            return super().attend(qkv, weights, settings, by_name)
        with full_precision(qkv.device):
            return half_precision.attend(
                qkv, weights_like(weights, qkv.new_empty(0, dtype=torch.float32)), settings
            )


def _stays_in_half(qkv: Tensor) -> bool:
    if qkv.dtype not in HALVES or qkv.device.type in WIDENS_ON or is_traced_or_exported():
        return False
    return torch.compiler.is_compiling() or not is_transformed()

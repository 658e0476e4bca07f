"""The two backends that are plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from lisa_models.ops.backend import Backend
from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.lisa import narrow, portable
from lisa_models.ops.lisa.operands import Settings, Weights
from lisa_models.ops.precision import HALVES, full_precision, weights_like, widened
from lisa_models.ops.torch_internals import is_transformed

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
        if not _stays_narrow(qkv):
            return super().attend(qkv, weights, settings, by_name)
        with full_precision(qkv.device):
            return narrow.attend(qkv, weights_like(weights, qkv.new_empty(0, dtype=torch.float32)), settings)


def _stays_narrow(qkv: Tensor) -> bool:
    if qkv.dtype not in HALVES or qkv.device.type in WIDENS_ON or is_traced_or_exported():
        return False
    return torch.compiler.is_compiling() or not is_transformed()

"""The optimiser of both stages. Its schedule follows the share of the time that has been spent."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.training.hardware import Hardware, Precision

WARMUP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
# What the teacher lacks starts far from where it ends, and its few numbers each have a small effect.
NEW_PARAMETER_GAIN = 20
_INHERITED = ("qkv.", "proj.", "norm", "ls1.", "ls2.", "mlp.")


class Descent:
    def __init__(self, parameters: Iterable[tuple[str, nn.Parameter]], lr: float, hardware: Hardware) -> None:
        groups: list[dict[str, Any]] = [
            {
                "params": [parameter.requires_grad_()],
                "peak": lr * (1 if _is_inherited(name) else NEW_PARAMETER_GAIN),
            }
            for name, parameter in parameters
        ]
        self.parameters = [group["params"][0] for group in groups]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        in_fp16 = hardware.training_precision == Precision.fp16
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=in_fp16)

    def step(self, loss: Tensor, progress: float) -> None:
        rate = max(0.02, min(progress / WARMUP_SHARE, (1 - progress) / (1 - WARMUP_SHARE)))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM).isfinite():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def _is_inherited(name: str) -> bool:
    return any(part in name for part in _INHERITED)

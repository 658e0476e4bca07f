"""What both stages train, and how. The schedule follows the share of the budget that has been spent."""

from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.convert.method import Method
from lisa_models.convert.soap import Soap
from lisa_models.runtime.hardware import Hardware, Precision

WARMUP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
MAX_NARROW_GAIN = 4


class Descent:
    """Takes the same step in every process, on the mean of their gradients.

    The MLPs' matrices stay the teacher's: training them gains less than the time that it costs.
    """

    optimizer: Soap

    def __init__(self, hardware: Hardware, method: Method) -> None:
        self._hardware, self._method = hardware, method
        self.scaler = torch.amp.GradScaler(
            hardware.device.type, enabled=hardware.training_precision == Precision.fp16
        )

    def autocast(self) -> torch.autocast:
        return self._hardware.autocast(training=True)

    def begin(
        self, blocks: Any, teachers: Any, lr: float, new_gain: float, query_key_gain: float = 1
    ) -> None:
        """What `teachers` lack learns `new_gain` times as fast, as each of its numbers has little effect."""
        hardware, method = self._hardware, self._method
        self._parameters, groups = [], []
        for block, teacher in zip(blocks, teachers, strict=True):
            inherited, width = dict(teacher.named_parameters()), len(block.norm1.weight)
            own_lr = lr * min(method.usual_width / width, MAX_NARROW_GAIN) if method.usual_width else lr
            for name, parameter in block.named_parameters():
                if name.startswith("mlp.") and parameter.ndim == 2:
                    continue
                # This is inherited too, though PVT's teacher has it in two parts.
                is_qkv = name.startswith("attn.qkv.")
                peak = own_lr if is_qkv or name in inherited else lr * new_gain
                group = {"params": [parameter.requires_grad_()], "peak": peak, "rotates": method.rotates}
                if is_qkv and query_key_gain != 1:
                    group["fast_rows"] = (2 * len(parameter) // 3, query_key_gain)
                groups.append(group)
                self._parameters.append(parameter)
                # Each process has calibrated on its own pictures. All go on from the first one's result.
                parameter.data = hardware.sum(parameter.data * hardware.is_primary)
        is_bf16 = hardware.training_precision == Precision.bf16
        self.optimizer = Soap(groups, lr, torch.bfloat16 if is_bf16 else torch.float32)

    def step(self, loss: Tensor, progress: float) -> None:
        rate = max(0.02, min(progress / WARMUP_SHARE, (1 - progress) / (1 - WARMUP_SHARE)))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate
        self.scaler.scale(loss).backward()
        if self._hardware.world_size > 1:
            self._average([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        self.scaler.unscale_(self.optimizer)
        if nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM).isfinite():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _average(self, gradients: list[Tensor]) -> None:
        """DDP would need a wrapper for each block, as the trained set changes from one to the next."""
        mean = self._hardware.sum(torch.cat([g.flatten() for g in gradients])) / self._hardware.world_size
        for gradient, part in zip(gradients, mean.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

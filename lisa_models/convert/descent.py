"""What both stages train, and how. The schedule follows the share of the time that has been spent."""

import torch
from torch import Tensor, nn

from lisa_models.convert.soap import Soap
from lisa_models.training.hardware import Hardware, Precision

WARMUP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
_INHERITED = ("qkv.", "proj.", "norm", "ls1.", "ls2.", "mlp.")


class Descent:
    """The MLPs' matrices stay the teacher's: training them gains less than the time that it costs.

    What the teacher lacks learns `new_gain` times as fast, since each of its numbers has a small effect.
    """

    def __init__(self, blocks: nn.Module, lr: float, new_gain: float, hardware: Hardware) -> None:
        self.parameters, groups = [], []
        for name, parameter in blocks.named_parameters():
            if not ("mlp." in name and parameter.ndim == 2):
                is_new = not any(part in name for part in _INHERITED)
                self.parameters.append(parameter.requires_grad_())
                groups.append({"params": [parameter], "peak": lr * new_gain if is_new else lr})
        precision = hardware.training_precision
        self.optimizer = Soap(groups, lr, torch.bfloat16 if precision == Precision.bf16 else torch.float32)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=precision == Precision.fp16)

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

"""What both stages train, and how. The schedule follows the share of the budget that has been spent."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from lisa_models.convert.plan import Method
from lisa_models.runtime.hardware import Hardware, Precision

WARMUP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
MAX_NARROW_GAIN = 4
MOMENTUM, SQUARES_MOMENTUM, COVARIANCE_MOMENTUM = 0.9, 0.99, 0.95
STEPS_PER_BASIS = 20
_EARLY_BASES = (1, 3, 8)  # the first estimates change fast


class Soap(torch.optim.Optimizer):
    """One-sided SOAP (Vyas et al., 2024): Adam, in the eigenbasis of each matrix's gradients.

    A ViT's channels are strongly correlated, which plain Adam cannot see. Neither torch nor timm has SOAP.
    It rotates a matrix's input side, with products in `product_dtype`. Other parameters get plain Adam.

    In a group with `fast_rows=(count, gain)`, the first `count` rows learn `gain` times as fast.
    One with `rotates=False` gets plain Adam throughout.
    """

    def __init__(self, parameters: ParamsT, lr: float, product_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(parameters, {"lr": lr})
        self.product_dtype = product_dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, self.state[parameter], group)

    def _update(
        self, parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient), squares=torch.zeros_like(gradient))
        step = state["step"] = state["step"] + 1
        if rotates := gradient.ndim == 2 and group.get("rotates", True):
            gradient = gradient.to(self.product_dtype)
            _follow_basis(gradient, state)
            basis = state["basis"].to(self.product_dtype)
            gradient = (gradient @ basis).to(parameter.dtype)
        state["mean"].lerp_(gradient, 1 - MOMENTUM)
        state["squares"].lerp_(gradient.square(), 1 - SQUARES_MOMENTUM)
        direction = state["mean"] / state["squares"].sqrt().add_(1e-12)
        if rotates:
            direction = direction.to(self.product_dtype) @ basis.T
        if "fast_rows" in group:
            count, gain = group["fast_rows"]
            direction[:count] *= gain
        rate = group["lr"] * (1 - SQUARES_MOMENTUM**step) ** 0.5 / (1 - MOMENTUM**step)
        parameter.add_(direction, alpha=-rate)


def _follow_basis(gradient: Tensor, state: dict[str, Any]) -> None:
    step, dtype = state["step"], state["mean"].dtype
    if step % 2:  # every other step is enough, and this product needs full precision
        sample = gradient.T.to(dtype) @ gradient.to(dtype)
        state["covariance"] = state.get("covariance", sample).lerp(sample, 1 - COVARIANCE_MOMENTUM)
    if step in _EARLY_BASES or step % STEPS_PER_BASIS == 0:
        covariance = state["covariance"].cpu() if gradient.is_mps else state["covariance"]  # it has no fp64
        basis = torch.linalg.eigh(covariance.double()).eigenvectors.to(dtype).to(gradient.device)
        if step > 1:
            turn = state["basis"].T @ basis
            state["mean"], state["squares"] = state["mean"] @ turn, state["squares"] @ turn.square()
        state["basis"] = basis


class Descent:
    """Takes the same step in every process, on the mean of their gradients.

    The MLPs' matrices stay the teacher's: training them gains less than the time that it costs.
    """

    optimizer: Soap

    def __init__(self, hardware: Hardware, method: Method) -> None:
        self.hardware, self.method = hardware, method
        self.scaler = torch.amp.GradScaler(
            hardware.device.type, enabled=hardware.training_precision == Precision.fp16
        )

    def begin(
        self, blocks: Any, teachers: Any, lr: float, new_gain: float, query_key_gain: float = 1
    ) -> None:
        """What `teachers` lack learns `new_gain` times as fast, as each of its numbers has little effect."""
        hardware, method = self.hardware, self.method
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
        if self.hardware.world_size > 1:
            self._average([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        self.scaler.unscale_(self.optimizer)
        if nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM).isfinite():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _average(self, gradients: list[Tensor]) -> None:
        """DDP would need a wrapper for each block, as the trained set changes from one to the next."""
        mean = self.hardware.sum(torch.cat([g.flatten() for g in gradients])) / self.hardware.world_size
        for gradient, part in zip(gradients, mean.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

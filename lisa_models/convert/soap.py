"""One-sided SOAP (Vyas et al., 2024): Adam, in the eigenbasis of each matrix's gradients.

A ViT's channels are strongly correlated, which plain Adam cannot see. Neither torch nor timm has SOAP.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

MOMENTUM, SQUARES_MOMENTUM, COVARIANCE_MOMENTUM = 0.9, 0.99, 0.95
STEPS_PER_BASIS = 20
_EARLY_BASES = (1, 3, 8)  # the first estimates change fast


class Soap(torch.optim.Optimizer):
    """Rotates a matrix's input side, with products in `product_dtype`. Other parameters get plain Adam.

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

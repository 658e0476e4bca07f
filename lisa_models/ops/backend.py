"""What a backend answers."""

import torch
from torch import Tensor

from lisa_models.ops.lisa.operands import Settings, Weights


class Backend:
    """One way to compute the operator. An obstacle is a reason why it cannot; `None` means that it can."""

    name: str
    merit: str  # why `auto` takes it

    def device_obstacle(self, device: torch.device) -> str | None:
        return None

    def obstacle(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        return self.device_obstacle(qkv.device)

    def doubt(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        """Why `auto` passes over a call that this backend could run."""
        return None

    def describe(self) -> str:
        """Whether it can run on this machine, and why not."""
        return "available"

    def attend(self, qkv: Tensor, weights: Weights, settings: Settings, by_name: bool) -> Tensor:
        """`(batch, n, 3C)` to `(batch, n, C)`. Asked for `by_name`, it hands nothing to another backend."""
        raise NotImplementedError

"""The gradient descent that the experiments share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def training_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def one_thread() -> Iterator[None]:
    """For tiny models, which gain nothing from more threads and stall when they share a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def warmup_cosine(steps: int) -> Callable[[int], float]:
    """Warms up over a tenth of the steps, then decays to 1%."""
    warmup = max(1, steps // 10)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return 0.01 + 0.99 * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2

    return factor


class Descent:
    """AdamW with a schedule and gradient clipping. Without weight decay, it is Adam."""

    def __init__(
        self,
        model: nn.Module,
        rate: float,
        schedule: Callable[[int], float],
        *,
        clip: float = 5.0,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters = list(model.parameters())
        self.clip = clip
        self.optimizer = torch.optim.AdamW(
            self.parameters, rate, betas, weight_decay=weight_decay, fused=True
        )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, schedule)

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, self.clip)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

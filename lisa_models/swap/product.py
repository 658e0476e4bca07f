"""Landmark attention in place of another library's `softmax(q kᵀ) v`, for the calls that it can serve."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from lisa_models.ops import landmark_attention
from lisa_models.ops.dispatch import use_backend
from lisa_models.ops.landmark import placeholder
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.torch_internals import backward_step
from lisa_models.swap.grid import GridTracker


@dataclass
class LandmarkProduct:
    tracker: GridTracker
    num_prefix_tokens: int
    options: LandmarkOptions

    def saves_time(self, tokens: int) -> bool:
        """Where it does not, the model's own code runs, so that its results keep every bit."""
        return placeholder.is_wanted() or tokens - self.num_prefix_tokens >= self.options.exact_below

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, *, masked: bool, dropout: float
    ) -> Tensor | None:
        """All tensors are `(batch, h, n, d)`. `None`, after a warning, leaves the call to exact softmax."""
        grid, backend, places = self.tracker.layout()
        prefix = self.num_prefix_tokens
        if masked:
            stay_exact("it was given a mask or a bias")
        elif dropout:
            stay_exact("attention dropout is on; set its rate to 0")
        elif not q.shape[2] == k.shape[2] == prefix + grid[0] * grid[1]:
            stay_exact("tokens were dropped or added after the patch embedding, so they fill no grid")
        elif places is None:
            return self._on_grid(q, k, v, grid, backend, scale)
        else:
            q, k, v = (_reordered(tensor, places, prefix) for tensor in (q, k, v))
            return _reordered(self._on_grid(q, k, v, grid, backend, scale), places.argsort(dim=1), prefix)
        return None

    def _on_grid(
        self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int], backend: str, scale: float | None
    ) -> Tensor:
        with nullcontext() if backward_step() is None else use_backend(backend):
            return landmark_attention(
                q, k, v, grid, self.num_prefix_tokens, scale=scale, **vars(self.options)
            )


def stay_exact(reason: str) -> None:
    warnings.warn(f"this attention stays exact, at quadratic cost, because {reason}", stacklevel=2)


def _reordered(tokens: Tensor, order: Tensor, prefix: int) -> Tensor:
    index = order.to(tokens.device)[:, None, :, None].expand(-1, tokens.shape[1], -1, tokens.shape[3])
    return torch.cat([tokens[:, :, :prefix], tokens[:, :, prefix:].gather(2, index)], dim=2)

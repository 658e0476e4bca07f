"""The first stage: each attention layer in turn learns to give what its teacher's block gave."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lisa_models.training.hardware import Hardware
from lisa_models.training.linearize.descent import Descent
from lisa_models.training.linearize.likeness import stream_error
from lisa_models.training.linearize.student import centre_keys

LR, NEW_GAIN = 7e-4, 25
POOL_BYTES = 2**31
# Carrying a batch through both blocks costs two forward passes, and each of about three steps on it, three.
FORWARD_PASSES_PER_BATCH = 11
MAX_PASSES = 8  # more only overfits the pool, so a fast device hands the time on to tuning
MIN_STEPS = 12


@dataclass
class Streams:
    """One batch's tokens in both models, in bf16 to double what the pool holds."""

    teacher: Tensor
    student: Tensor
    grid: tuple[int, int]


class BlockFitter:
    """A block reads the student's stream and aims at the teacher's, so it also mends those before it."""

    def __init__(self, teacher: Any, student: Any, hardware: Hardware) -> None:
        self.teacher, self.student, self.hardware = teacher, student, hardware
        self.pool: list[Streams] = []

    @torch.no_grad()
    def fill_pool(self, batches: Iterator[Tensor], seconds: float, first_block: int) -> None:
        """Take as many batches as can be used in `seconds`, and carry them up to `first_block`."""
        blocks_left = len(self.student.blocks) - first_block
        room, spare = POOL_BYTES, seconds / blocks_left / FORWARD_PASSES_PER_BATCH
        fastest = float("inf")
        for images in batches:
            tokens, grid = self.teacher.embed(images)
            self.pool.append(Streams(tokens.bfloat16(), tokens.bfloat16(), grid))
            if len(self.pool) <= 3:  # the first calls pay for setting up
                start = time.monotonic()
                self._run(self.student.blocks[0], tokens, grid)[0, 0, 0].item()
                fastest = min(fastest, time.monotonic() - start)
            room -= 2 * self.pool[-1].teacher.nbytes
            if room <= 0 or (len(self.pool) >= 3 and len(self.pool) * fastest >= spare):
                break
        for index in range(first_block):
            self._advance("teacher", index)
            self._advance("student", index)

    def fit(self, index: int, seconds: float) -> Iterator[float]:
        """Fit one block in about `seconds`. Yields the error of each step."""
        start = time.monotonic()
        self._advance("teacher", index)
        began = time.monotonic()
        seconds = max(seconds - 2 * (began - start), 1e-3)  # the student's stream is still to be advanced
        block = self.student.blocks[index]
        centre_keys(block, self.pool[0].student.float())
        descent = Descent(block, LR, NEW_GAIN, self.hardware)
        for step, streams in enumerate(itertools.cycle(self.pool), 1):
            tokens = self._run(block, streams.student, streams.grid)
            error = stream_error(tokens, streams.teacher.float(), self.student.num_prefix_tokens)
            progress = max((time.monotonic() - began) / seconds, step / (MAX_PASSES * len(self.pool)))
            progress = min(progress, step / MIN_STEPS)
            descent.step(error.log(), progress)  # the logarithm gives every block gradients of one size
            yield error.item()
            if progress >= 1:
                break
        block.requires_grad_(False)
        if index + 1 < len(self.student.blocks):
            self._advance("student", index)

    @torch.no_grad()
    def _advance(self, model: str, index: int) -> None:
        block = getattr(self, model).blocks[index]
        for streams in self.pool:
            tokens = getattr(streams, model)
            tokens.copy_(self._run(block, tokens, streams.grid))

    def _run(self, block: Any, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        with self.hardware.autocast(training=True):
            return block(tokens.float(), grid)

"""The first stage: each attention layer in turn learns to give what its teacher's block gave."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lisa_models.convert.descent import Descent
from lisa_models.convert.likeness import stream_error
from lisa_models.convert.student import centre_keys
from lisa_models.training.hardware import Hardware

LR, NEW_GAIN = 7e-4, 25
POOL_BYTES = 2**31
# Carrying a batch through both blocks costs two forward passes, and each of about three steps on it, three.
FORWARD_PASSES_PER_BATCH = 11
MAX_PASSES = 8  # more only overfits the pool, so a fast device hands the time on to tuning
MIN_BATCHES, MIN_STEPS = 3, 12
MAX_LOADING_SHARE = 0.2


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
        passes = FORWARD_PASSES_PER_BATCH * (len(self.student.blocks) - first_block) + 2 * first_block
        deadline, room = time.monotonic() + MAX_LOADING_SHARE * seconds, POOL_BYTES
        costs: dict[tuple[int, int], float] = {}
        for images in batches:
            tokens, grid = self.teacher.embed(images)
            self.pool.append(Streams(tokens.bfloat16(), tokens.bfloat16(), grid))
            if grid not in costs:
                costs[grid] = self._pass_seconds(tokens, grid)
            room, seconds = room - 2 * self.pool[-1].teacher.nbytes, seconds - passes * costs[grid]
            if room <= 0 or (len(self.pool) >= MIN_BATCHES and (seconds <= 0 or time.monotonic() > deadline)):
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

    def _pass_seconds(self, tokens: Tensor, grid: tuple[int, int]) -> float:
        """The teacher's pass is one of eleven, but at a large size it can be the dearest by far."""

        def timed(model: Any) -> float:
            start = time.monotonic()
            self._run(model.blocks[0], tokens, grid)[0, 0, 0].item()  # waits for a GPU
            return time.monotonic() - start

        teacher, student = (min(timed(model), timed(model)) for model in (self.teacher, self.student))
        return student + (teacher - student) / FORWARD_PASSES_PER_BATCH

    @torch.no_grad()
    def _advance(self, model: str, index: int) -> None:
        block = getattr(self, model).blocks[index]
        for streams in self.pool:
            tokens = getattr(streams, model)
            tokens.copy_(self._run(block, tokens, streams.grid))

    def _run(self, block: Any, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        with self.hardware.autocast(training=True):
            return block(tokens.float(), grid)

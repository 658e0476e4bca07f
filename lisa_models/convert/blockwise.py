"""The first stage: each attention layer in turn learns to give what its teacher's block gave."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lisa_models.convert.descent import Descent
from lisa_models.convert.likeness import stream_error
from lisa_models.models.lisa_deit import VisionTransformer
from lisa_models.pictures.sizes import Size, compact

LR, NEW_GAIN = 7e-4, 25
POOL_BYTES = 2**31
STEPS_PER_BATCH = 3
PASSES_PER_STEP = 3  # forward, and twice as much backward
MAX_PASSES = 8  # more only overfits the pool, so a fast device hands the time on to tuning
MIN_BATCHES, MIN_STEPS = 3, 12
MAX_LOADING_SHARE = 0.2

Costs = dict[Size, tuple[float, float]]  # by size, a batch's seconds in a teacher's block and in a student's


@dataclass
class Streams:
    """One batch's tokens in both models, in bf16 to double what the pool holds."""

    teacher: Tensor
    student: Tensor
    grid: tuple[int, int]


class BlockFitter:
    """A block reads the student's stream and aims at the teacher's, so it also mends those before it.

    With `steps`, each block takes that many, and every `seconds` below is infinite.
    """

    def __init__(
        self,
        teacher: VisionTransformer,
        student: VisionTransformer,
        descent: Descent,
        clock: Callable[[], float],
        costs: Costs,
        steps: int | None,
    ) -> None:
        self.teacher, self.student, self.descent = teacher, student, descent
        self.clock, self.costs, self.steps = clock, costs, steps
        self.pool: list[Streams] = []

    @torch.no_grad()
    def fill_pool(self, batches: Iterator[Tensor], seconds: float, first_block: int) -> None:
        """Take as many batches as can be used in `seconds`, and carry them up to `first_block`."""
        depth = len(self.student.blocks)
        fitting_passes = STEPS_PER_BATCH * PASSES_PER_STEP * (depth - first_block)
        deadline, room = self.clock() + MAX_LOADING_SHARE * seconds, POOL_BYTES
        wanted = self.steps / STEPS_PER_BATCH if self.steps else math.inf
        for images in batches:
            tokens, grid = self.teacher.embed(images)
            self.pool.append(Streams(tokens.bfloat16(), tokens.bfloat16(), grid))
            teacher_seconds, student_seconds = self.costs[compact(images.shape[-2:])]
            seconds -= depth * (teacher_seconds + student_seconds) + fitting_passes * student_seconds
            room -= 2 * self.pool[-1].teacher.nbytes
            is_enough = len(self.pool) >= wanted or seconds <= 0 or self.clock() > deadline
            if room <= 0 or (len(self.pool) >= MIN_BATCHES and is_enough):
                break
        for index in range(first_block):
            self.pass_over(index)

    def pass_over(self, index: int) -> None:
        """Carry both streams through a block that is not to be fitted."""
        self._advance("teacher", index)
        self._advance("student", index)

    def fit(self, index: int, seconds: float) -> Iterator[float]:
        """Fit one block in about `seconds`. Yields the error of each step."""
        start = self.clock()
        self._advance("teacher", index)
        began = self.clock()
        seconds = max(seconds - 2 * (began - start), 1e-3)  # the student's stream is still to be advanced
        most = min(self.steps or math.inf, max(MAX_PASSES * len(self.pool), MIN_STEPS))
        block = self.student.blocks[index]
        if calibrate := getattr(block.attn, "calibrate", None):
            with torch.no_grad():
                calibrate(block.norm1(self.pool[0].student.float()))
        self.descent.begin(block, self.teacher.blocks[index], LR, NEW_GAIN)
        for step, streams in enumerate(itertools.cycle(self.pool), 1):
            tokens = self._run(block, streams.student, streams.grid)
            error = stream_error(tokens, streams.teacher.float(), self.student.num_prefix_tokens)
            progress = max(min((self.clock() - began) / seconds, step / MIN_STEPS), step / most)
            self.descent.step(error.log(), progress)  # the logarithm gives every block gradients of one size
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
            self.clock()  # which shows the progress

    def _run(self, block: nn.Module, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        with self.descent.autocast():
            return block(tokens.float(), grid)

"""The first stage: each attention layer in turn learns to give what its teacher's block gave."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lisa_models.convert.chain import Chain, Stream, feature_error, stream_error
from lisa_models.convert.descent import Descent
from lisa_models.convert.plan import Method
from lisa_models.models.blocks import Block
from lisa_models.pictures.sizes import Size, compact

LR, NEW_GAIN = 7e-4, 25
POOL_BYTES = 2**31
STEPS_PER_BATCH = 3
MAX_PASSES = 8  # more only overfits the pool, so a fast device hands the time on to tuning
MIN_BATCHES, MIN_STEPS = 3, 12
MAX_LOADING_SHARE, MAX_CARRYING_SHARE = 0.2, 0.6
ATTENTION_SHARE = 0.4  # of the time of a pass through a block

# By size, a batch's mean seconds in a teacher's block and a student's.
Costs = dict[Size, tuple[float, float]]
Part = Callable[[Tensor, tuple[int, int]], Tensor]  # of a block


@dataclass
class Streams:
    """One batch's tokens in both models, in bf16 to double what the pool holds."""

    teacher: Stream
    student: Stream


class BlockFitter:
    """A block reads the student's stream and aims at the teacher's, so it also mends those before it.

    With `steps`, each block takes that many, and every `seconds` below is infinite.
    """

    def __init__(
        self,
        teacher: Chain,
        student: Chain,
        method: Method,
        descent: Descent,
        clock: Callable[[], float],
        costs: Costs,
        steps: int | None,
    ) -> None:
        self.teacher, self.student, self.method, self.descent = teacher, student, method, descent
        self.clock, self.costs, self.steps = clock, costs, steps
        self.pool: list[Streams] = []

    @torch.no_grad()
    def fill_pool(self, batches: Iterator[Tensor], seconds: float, first_block: int) -> None:
        """Take as many batches as can be used in `seconds`, and carry them up to `first_block`."""
        depth = len(self.student.blocks)
        fitting_passes = STEPS_PER_BATCH * self.method.passes_per_step * (depth - first_block)
        deadline, room = self.clock() + MAX_LOADING_SHARE * seconds, POOL_BYTES
        wanted = self.steps / STEPS_PER_BATCH if self.steps else math.inf
        for images in batches:
            self.pool.append(
                Streams(_stored(self.teacher.embed(images)), _stored(self.student.embed(images)))
            )
            teacher_seconds, student_seconds = self.costs[compact(images.shape[-2:])]
            seconds -= depth * (teacher_seconds + student_seconds) + fitting_passes * student_seconds
            room -= 2 * self.pool[-1].teacher.tokens.nbytes
            is_enough = len(self.pool) >= wanted or seconds <= 0 or self.clock() > deadline
            if room <= 0 or (len(self.pool) >= MIN_BATCHES and is_enough):
                break
        for index in range(first_block):
            self.pass_over(index)

    def pass_over(self, index: int) -> None:
        """Carry both streams through a block that is not to be fitted."""
        self._enter(index)
        original = self.teacher.blocks[index]
        # In the parts that `fit` takes, so that a resumed run rounds its pool alike.
        for part in [original] if self.method.through_mlp else [original.add_attention, _mlp_of(original)]:
            self._advance("teacher", part)
        self._advance("student", self.student.blocks[index])

    def fit(self, index: int, seconds: float) -> Iterator[float]:
        """Fit one block in about `seconds`. Yields the error of each step."""
        start, method = self.clock(), self.method
        original, block = self.teacher.blocks[index], self.student.blocks[index]
        is_last = index + 1 == len(self.student.blocks)
        self._enter(index)
        entered = self.clock()
        # The classifier reads the last block. In a PVT it must also learn to pool what the class token held.
        by_features = is_last and not method.through_mlp
        is_whole = method.through_mlp or by_features
        self._advance("teacher", original if is_whole else original.add_attention)
        # In all, the pool takes one pass through each model's block.
        carrying = entered - start + 2 * (self.clock() - entered) / (1 if is_whole else ATTENTION_SHARE)
        if carrying > MAX_CARRYING_SHARE * seconds:  # the machine has slowed since the pool was filled
            share = max(MAX_CARRYING_SHARE * seconds, 0) / max(carrying, 1e-9)
            del self.pool[max(MIN_BATCHES, int(share * len(self.pool))) :]
            carrying *= share
        seconds -= carrying
        if calibrate := getattr(block.attn, "calibrate", None):
            with torch.no_grad():
                calibrate(block.norm1(self.pool[0].student.tokens.float()))
        self.descent.begin([block], [original], LR, NEW_GAIN, method.query_key_gain)

        def error_of(streams: Streams) -> Tensor:
            got = self._run(block if is_whole else block.add_attention, streams.student)
            if by_features:
                wanted = self.teacher.features(_widened(streams.teacher))
                return feature_error(self.student.features(got), wanted, len(got.tokens))
            return stream_error(got, _widened(streams.teacher))

        yield from self._descend(error_of, max(seconds, 1e-3))
        block.requires_grad_(False)
        if not is_last:
            self._advance("student", block)
            if not is_whole:
                self._advance("teacher", _mlp_of(original))

    def _descend(self, error_of: Callable[[Streams], Tensor], seconds: float) -> Iterator[float]:
        most = min(self.steps or math.inf, max(MAX_PASSES * len(self.pool), MIN_STEPS))
        began = None
        for step, streams in enumerate(itertools.cycle(self.pool), 1):
            error = error_of(streams)
            spent = 0.0 if began is None else self.clock() - began
            progress = max(min(spent / seconds, step / MIN_STEPS), step / most)
            self.descent.step(error.log(), progress)  # the logarithm gives every block gradients of one size
            yield error.item()
            if progress >= 1:
                break
            began = self.clock() if began is None else began  # the first step may have compiled a kernel

    @torch.no_grad()
    def _enter(self, index: int) -> None:
        """Downsample both streams, where a stage begins."""
        if self.student.begins_stage(index):
            for streams in self.pool:
                streams.teacher = _stored(self.teacher.enter(index, _widened(streams.teacher)))
                streams.student = _stored(self.student.enter(index, _widened(streams.student)))
                self.clock()

    @torch.no_grad()
    def _advance(self, model: str, part: Part) -> None:
        for streams in self.pool:
            stream = getattr(streams, model)
            stream.tokens.copy_(self._run(part, stream).tokens)
            self.clock()  # which shows the progress

    def _run(self, part: Part, stream: Stream) -> Stream:
        with self.descent.autocast():
            return Stream(part(*_widened(stream)), stream.grid)


def _mlp_of(block: Block) -> Part:
    return lambda tokens, _: block.add_mlp(tokens)


def _stored(stream: Stream) -> Stream:
    return Stream(stream.tokens.bfloat16(), stream.grid)


def _widened(stream: Stream) -> Stream:
    return Stream(stream.tokens.float(), stream.grid)

"""The first stage: each attention layer in turn learns to give what its teacher's block gave."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lisa_models.convert.chain import Chain, Stream, feature_error, stream_error
from lisa_models.convert.descent import Descent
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


class BlockFitter:
    """A block reads the student's stream and aims at the teacher's, so it also mends those before it.

    With `steps`, each block takes that many, and every `seconds` below is infinite.
    """

    def __init__(
        self, teacher: Chain, student: Chain, descent: Descent, clock: Callable[[], float], steps: int | None
    ) -> None:
        self.teacher, self.student, self.descent, self.method = teacher, student, descent, descent.method
        self.clock, self.steps = clock, steps
        # The pool: each batch's tokens in the student and in the teacher, in bf16 to double what it holds.
        self.inputs: list[Stream] = []
        self.targets: list[Stream] = []

    @torch.no_grad()
    def fill_pool(self, batches: Iterator[Tensor], costs: Costs, seconds: float, first_block: int) -> None:
        """Take as many batches as can be used in `seconds`, and carry them up to `first_block`."""
        depth = len(self.student.blocks)
        fitting_passes = STEPS_PER_BATCH * self.method.passes_per_step * (depth - first_block)
        deadline, room = self.clock() + MAX_LOADING_SHARE * seconds, POOL_BYTES
        wanted = self.steps / STEPS_PER_BATCH if self.steps else math.inf
        for count, images in enumerate(batches, 1):
            self.inputs.append(self.student.embed(images).bfloat16())
            self.targets.append(self.teacher.embed(images).bfloat16())
            teacher_seconds, student_seconds = costs[compact(images.shape[-2:])]
            seconds -= depth * (teacher_seconds + student_seconds) + fitting_passes * student_seconds
            room -= 2 * self.targets[-1].tokens.nbytes
            is_enough = count >= wanted or seconds <= 0 or self.clock() > deadline
            if room <= 0 or (count >= MIN_BATCHES and is_enough):
                break
        for index in range(first_block):
            self.pass_over(index)

    def pass_over(self, index: int) -> None:
        """Carry both streams through a block, in the parts that `fit` takes, so that they round alike."""
        original, is_whole = self.teacher.blocks[index], self.method.through_mlp
        self._enter(index)
        self._advance(self.targets, original if is_whole else original.add_attention)
        self._leave(index, is_whole)

    def fit(self, index: int, seconds: float) -> list[float]:
        """Fit one block in about `seconds`. Returns the error of each step."""
        start, method = self.clock(), self.method
        original, block = self.teacher.blocks[index], self.student.blocks[index]
        is_last = index + 1 == len(self.student.blocks)
        self._enter(index)
        entered = self.clock()
        # The classifier reads the last block. In a PVT it must also learn to pool what the class token held.
        by_features = is_last and not method.through_mlp
        is_whole = method.through_mlp or by_features
        self._advance(self.targets, original if is_whole else original.add_attention)
        # In all, the pool takes one pass through each model's block.
        carrying = entered - start + 2 * (self.clock() - entered) / (1 if is_whole else ATTENTION_SHARE)
        if carrying > MAX_CARRYING_SHARE * seconds:  # the machine has slowed since the pool was filled
            share = max(MAX_CARRYING_SHARE * seconds, 0) / max(carrying, 1e-9)
            kept = max(MIN_BATCHES, int(share * len(self.inputs)))
            del self.inputs[kept:], self.targets[kept:]
            carrying *= share
        if calibrate := getattr(block.attn, "calibrate", None):
            with torch.no_grad():
                calibrate(block.norm1(self.inputs[0].tokens.float()))
        self.descent.begin([block], [original], LR, NEW_GAIN, method.query_key_gain)

        def error_of(batch: int) -> Tensor:
            got = self._run(block if is_whole else block.add_attention, self.inputs[batch])
            if by_features:
                wanted = self.teacher.features(self.targets[batch].float())
                return feature_error(self.student.features(got), wanted, len(got.tokens))
            return stream_error(got, self.targets[batch].float())

        errors = list(self._descend(error_of, max(seconds - carrying, 1e-3)))
        block.requires_grad_(False)
        if not is_last:
            self._leave(index, is_whole)
        return errors

    def _descend(self, error_of: Callable[[int], Tensor], seconds: float) -> Iterator[float]:
        most = min(self.steps or math.inf, max(MAX_PASSES * len(self.inputs), MIN_STEPS))
        began = None
        for step in itertools.count(1):
            error = error_of((step - 1) % len(self.inputs))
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
            for chain, streams in ((self.teacher, self.targets), (self.student, self.inputs)):
                for batch, stream in enumerate(streams):
                    streams[batch] = chain.enter(index, stream.float()).bfloat16()
                    self.clock()

    def _leave(self, index: int, is_whole: bool) -> None:
        self._advance(self.inputs, self.student.blocks[index])
        if not is_whole:
            self._advance(self.targets, lambda tokens, _: self.teacher.blocks[index].add_mlp(tokens))

    @torch.no_grad()
    def _advance(self, streams: list[Stream], part: Part) -> None:
        for stream in streams:
            stream.tokens.copy_(self._run(part, stream).tokens)
            self.clock()  # which shows the progress

    def _run(self, part: Part, stream: Stream) -> Stream:
        with self.descent.hardware.autocast(training=True):
            return Stream(part(*stream.float()), stream.grid)

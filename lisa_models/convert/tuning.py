"""The second stage: the whole student follows its teacher, on fresh views at every step."""

import torch
from torch import Tensor

from lisa_models.convert.descent import Descent
from lisa_models.convert.encoder import Features, summary
from lisa_models.convert.likeness import cosines, stream_error
from lisa_models.models.lisa_deit import VisionTransformer

SUMMARY_WEIGHT = 0.5
NEW_GAIN = 12


class Tuner:
    def __init__(
        self,
        teacher: VisionTransformer,
        student: VisionTransformer,
        descent: Descent,
        lr: float,
        full_batch: int,
    ) -> None:
        self.teacher, self.student, self.descent, self.full_batch = teacher, student, descent, full_batch
        descent.begin(student.blocks, teacher.blocks, lr, NEW_GAIN)

    def step(self, images: Tensor, progress: float) -> None:
        teacher, student = self.teacher, self.student
        with torch.no_grad():
            tokens, grid = teacher.embed(images)
        targets, errors = tokens, []
        with self.descent.autocast():
            for original, block in zip(teacher.blocks, student.blocks, strict=True):
                targets, tokens = original(targets, grid), block(tokens, grid)
                # Dense heads read the middle blocks too, so every block is held to its teacher.
                errors.append(stream_error(tokens, targets, student.num_prefix_tokens))
        summaries, patches = cosines(self._features(targets), self._features(tokens))
        # A sum, so that the lone image of a large step weighs no more than any other.
        summary_loss = (1 - summaries).sum() / self.full_batch
        loss = torch.lerp((1 - patches).mean(), summary_loss, SUMMARY_WEIGHT) + torch.stack(errors).mean()
        self.descent.step(loss, progress)

    def _features(self, stream: Tensor) -> Features:
        tokens = self.teacher.norm(stream)
        return Features(summary(self.teacher, tokens), tokens[:, self.teacher.num_prefix_tokens :], None)

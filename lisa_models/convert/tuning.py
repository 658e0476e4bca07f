"""The second stage: the whole student follows its teacher, on fresh views at every step."""

from typing import Any

import torch
from torch import Tensor

from lisa_models.convert.descent import Descent
from lisa_models.convert.likeness import cosines, stream_error
from lisa_models.training.hardware import Hardware

SUMMARY_WEIGHT = 0.5
NEW_GAIN = 12


class Tuner:
    def __init__(self, teacher: Any, student: Any, lr: float, full_batch: int, hardware: Hardware) -> None:
        self.teacher, self.student, self.full_batch, self.hardware = teacher, student, full_batch, hardware
        self.descent = Descent(student.blocks, lr, NEW_GAIN, hardware)

    def step(self, images: Tensor, progress: float) -> None:
        teacher, student = self.teacher, self.student
        with torch.no_grad():
            tokens, grid = teacher.embed(images)
        targets, errors = tokens, []
        with self.hardware.autocast(training=True):
            for original, block in zip(teacher.blocks, student.blocks, strict=True):
                targets, tokens = original(targets, grid), block(tokens, grid)
                # Dense heads read the middle blocks too, so every block is held to its teacher.
                errors.append(stream_error(tokens, targets, student.num_prefix_tokens))
        summaries, patches = cosines(teacher, teacher.norm(tokens), teacher.norm(targets))
        # A sum, so that the lone image of a large step weighs no more than any other.
        summary_loss = (1 - summaries).sum() / self.full_batch
        loss = torch.lerp((1 - patches).mean(), summary_loss, SUMMARY_WEIGHT) + torch.stack(errors).mean()
        self.descent.step(loss, progress)

"""The second stage: the whole student follows its teacher, on fresh views at every step."""

import torch
from torch import Tensor

from lisa_models.convert.chain import Chain
from lisa_models.convert.descent import Descent
from lisa_models.convert.likeness import feature_error, stream_error

NEW_GAIN = 12


class Tuner:
    def __init__(self, teacher: Chain, student: Chain, descent: Descent, lr: float, full_batch: int) -> None:
        self.teacher, self.student, self.descent, self.full_batch = teacher, student, descent, full_batch
        descent.begin(student.blocks, teacher.blocks, lr, NEW_GAIN)

    def step(self, images: Tensor, progress: float) -> None:
        teacher, student = self.teacher, self.student
        with torch.no_grad():
            wanted, got = teacher.embed(images), student.embed(images)
        errors = []
        with self.descent.autocast():
            for index in range(len(student.blocks)):
                wanted, got = (
                    teacher.run(index, teacher.enter(index, wanted)),
                    student.run(index, student.enter(index, got)),
                )
                # Dense heads read the middle blocks too, so every block is held to its teacher.
                errors.append(stream_error(got, wanted))
        final = feature_error(student.features(got), teacher.features(wanted), self.full_batch)
        self.descent.step(final + torch.stack(errors).mean(), progress)

"""Timing a teacher against its student."""

import math
import time
from typing import Any

import torch

from lisa_models.convert.likeness import final_tokens
from lisa_models.training.hardware import Hardware

PATCHES_PER_SIDE = (8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
MIN_ROUNDS, MAX_ROUNDS, ENOUGH_SECONDS = 2, 10, 1.5


def time_pair(teacher: Any, student: Any, size: int, hardware: Hardware) -> tuple[float, float]:
    """Each model's best time on one image, in seconds. They take turns, so that noise meets both."""
    image = torch.randn(1, teacher.in_chans, size, size, device=hardware.device)
    best, began = [math.inf, math.inf], time.perf_counter()
    for finished in range(MAX_ROUNDS):
        if finished >= MIN_ROUNDS and time.perf_counter() - began > ENOUGH_SECONDS:
            break
        for index, model in enumerate((teacher, student)):
            start = time.perf_counter()
            final_tokens(model, image, hardware)[0, 0, 0].item()  # waits for a GPU
            best[index] = min(best[index], time.perf_counter() - start)
    return best[0], best[1]


def faster_from(teacher: Any, student: Any, hardware: Hardware) -> int | None:
    """The first size on the ladder at which the student wins, and wins at the next too."""
    candidate = None
    for size in (patches * teacher.patch_size for patches in PATCHES_PER_SIDE):
        teacher_seconds, student_seconds = time_pair(teacher, student, size, hardware)
        if student_seconds >= teacher_seconds:
            candidate = None
        elif candidate:
            break
        else:
            candidate = size
    return candidate

"""Timing a teacher against its student."""

import math
import time

import torch
from torch import Tensor

from lisa_models.analysis.bench import meters
from lisa_models.convert.likeness import is_exact
from lisa_models.loading.encoder import Encoder, Features
from lisa_models.runtime.progress import Reporter

PATCHES_PER_SIDE = (8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
MIN_ROUNDS, MAX_ROUNDS, ENOUGH_SECONDS = 2, 10, 1.5


def timed(encoder: Encoder, images: Tensor) -> tuple[Features, float]:
    """The features, and the seconds that they took."""
    return meters.timed(lambda: encoder(images), images.device)


def faster_from(teacher: Encoder, student: Encoder, channels: int, reporter: Reporter) -> int | None:
    """The first size on the ladder at which the student wins, and wins at the next too."""
    candidate = None
    for patches in reporter.track(PATCHES_PER_SIDE, "Timing other sizes", len(PATCHES_PER_SIDE)):
        size = patches * teacher.patch_size
        if not _student_wins(teacher, student, torch.randn(1, channels, size, size, device=teacher.device)):
            candidate = None
        elif candidate:
            break
        else:
            candidate = size
    return candidate


def _student_wins(teacher: Encoder, student: Encoder, image: Tensor) -> bool:
    """By each model's best time. They take turns, so that noise meets both."""
    teacher_best, student_best, began = math.inf, math.inf, time.perf_counter()
    for finished in range(MAX_ROUNDS):
        if finished >= MIN_ROUNDS and time.perf_counter() - began > ENOUGH_SECONDS:
            break
        (wanted, teacher_seconds), (got, student_seconds) = timed(teacher, image), timed(student, image)
        if is_exact(wanted, got):  # the same work, so any win would be noise
            return False
        teacher_best, student_best = min(teacher_best, teacher_seconds), min(student_best, student_seconds)
    return student_best < teacher_best

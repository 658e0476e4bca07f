"""Spending a conversion's time: block by block, then end to end, with checks and checkpoints."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from lisa_models.convert.blockwise import BlockFitter
from lisa_models.convert.pictures import RandomViews
from lisa_models.convert.plan import Plan
from lisa_models.convert.tuning import Tuner
from lisa_models.training.hardware import Hardware
from lisa_models.training.progress import Reporter, format_duration

BLOCKWISE_SHARE = 0.45
CHECKS = 4
CHECKPOINT_SECONDS = 120
_FIRST_TUNING_STEP = 2**32  # past any view that the first stage drew


@dataclass
class Position:
    seconds: float = 0.0
    blocks_fitted: int = 0
    tuning_began: float = 0.0
    tuning_steps: int = 0
    tuning_images: int = 0


class Fitter:
    def __init__(
        self,
        teacher: Any,
        student: Any,
        views: RandomViews,
        plan: Plan,
        hardware: Hardware,
        reporter: Reporter,
    ) -> None:
        self.teacher, self.student, self.views = teacher, student, views
        self.plan, self.hardware, self.reporter = plan, hardware, reporter
        self.position = Position()
        self.budget = 60 * plan.minutes
        self._optimizer_state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.student.state_dict(),
            "optimizer": self._optimizer_state,
            "position": asdict(self.position),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.student.load_state_dict(state["model"])
        self._optimizer_state, self.position = state["optimizer"], Position(**state["position"])

    def fit(self, save: Callable[[], None], check: Callable[[str], None]) -> None:
        """Go on until the time is spent. `check` gets a label, and is only ever called after `save`."""
        origin = time.monotonic() - self.position.seconds
        with self.reporter.bar("Fitting (seconds)", math.ceil(self.budget)) as show:

            def tick() -> float:
                self.position.seconds = time.monotonic() - origin
                show(int(min(self.position.seconds, self.budget)))
                return self.position.seconds

            if self.position.blocks_fitted < len(self.student.blocks):
                self._fit_blocks(tick, save)
                check("After the blocks")
            self._tune(tick, save, check)

    def _fit_blocks(self, tick: Callable[[], float], save: Callable[[], None]) -> None:
        position, depth, end = self.position, len(self.student.blocks), BLOCKWISE_SHARE * self.budget
        fitter = BlockFitter(self.teacher, self.student, self.hardware)
        batches = self.views.batches(0, self.hardware, self.reporter.say)
        fitter.fill_pool(batches, end - tick(), position.blocks_fitted)
        del batches  # ends its workers
        for index in range(position.blocks_fitted, depth):
            errors = []
            for error in fitter.fit(index, (end - tick()) / (depth - index)):
                errors.append(error)
                tick()
            position.blocks_fitted, position.tuning_began = index + 1, tick()
            save()
            last = statistics.fmean(errors[-len(self.views.sizes) :])
            self.reporter.say(
                f"{format_duration(position.seconds)}  Block {index + 1} of {depth}: "
                f"error {errors[0]:.3f} to {last:.3f} in {len(errors):,} steps"
            )

    def _tune(
        self, tick: Callable[[], float], save: Callable[[], None], check: Callable[[str], None]
    ) -> None:
        position, views = self.position, self.views
        if tick() >= self.budget and position.tuning_steps:
            return
        full_batch = views.batch_size(min(views.sizes))
        tuner = Tuner(self.teacher, self.student, self.plan.lr, full_batch, self.hardware)
        if self._optimizer_state:
            tuner.descent.optimizer.load_state_dict(self._optimizer_state)
        span = max(self.budget - position.tuning_began, 1e-3)
        interval = max(span / CHECKS, min(span / 2, CHECKPOINT_SECONDS))
        saved = checked = position.seconds
        first_step = _FIRST_TUNING_STEP + position.tuning_steps
        for images in views.batches(first_step, self.hardware, self.reporter.say):
            tuner.step(images, (position.seconds - position.tuning_began) / span)
            position.tuning_steps += 1
            position.tuning_images += len(images)
            is_over = tick() >= self.budget
            # A check just ahead of the last would tell nothing new.
            is_check = is_over or checked + interval <= position.seconds <= self.budget - interval / 2
            if is_check or position.seconds - saved >= CHECKPOINT_SECONDS:
                self._optimizer_state, saved = tuner.descent.optimizer.state_dict(), position.seconds
                save()
            if is_check:
                checked = position.seconds
                check(f"After {position.tuning_steps:,} steps of tuning")
            if is_over:
                break

"""Spending a conversion's budget: block by block, then end to end, with checks and checkpoints."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from lisa_models.convert.blockwise import BlockFitter, Costs
from lisa_models.convert.chain import Chain, feature_error, stream_error
from lisa_models.convert.descent import Descent
from lisa_models.convert.plan import Plan
from lisa_models.convert.student import choose_attention
from lisa_models.convert.views import RandomViews
from lisa_models.models.backbone import Backbone
from lisa_models.pictures.sizes import area
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter, format_duration

CHECKS = 4
NEW_GAIN = 12
CHECKPOINT_SECONDS = 120
_FIRST_TUNING_STEP = 2**32  # past any view that the first stage drew


@dataclass
class Position:
    seconds: float = 0.0
    blocks_fitted: int = 0
    tuning_began: float = 0.0
    tuning_steps: int = 0
    tuning_images: int = 0


class Tuner:
    """The second stage: the whole student follows its teacher, on fresh views at every step."""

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


class Fitter:
    """Every process runs one. All read the first one's clock, so they decide alike."""

    def __init__(
        self,
        teacher: Backbone,
        student: Backbone,
        views: RandomViews,
        plan: Plan,
        hardware: Hardware,
        reporter: Reporter,
    ) -> None:
        self.teacher, self.student, self.views = Chain(teacher), Chain(student), views
        self.plan, self.reporter, self._hardware = plan, reporter, hardware
        self.descent, self.position = Descent(hardware, views.method), Position()
        self.budget = math.inf if plan.steps else 60 * plan.minutes
        self._optimizer_state: dict[str, Any] = {}
        # Its blocks are near their teacher's already, and the first stage's high rate would only spoil them.
        self.skips_blocks = choose_attention(plan.attention, plan.model_kwargs).follows_softmax

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.student.model.state_dict(),
            "optimizer": self._optimizer_state,
            "position": asdict(self.position),
            "scaler": self.descent.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.student.model.load_state_dict(state["model"])
        self._optimizer_state, self.position = state["optimizer"], Position(**state["position"])
        if state.get("scaler"):  # only fp16 has one
            self.descent.scaler.load_state_dict(state["scaler"])

    def blocks_left(self) -> list[int]:
        if self.skips_blocks:
            return []
        return [index for index in self.student.changed_blocks() if index >= self.position.blocks_fitted]

    def may_be_kept(self) -> bool:
        """A student with unfitted blocks is of no use, and would pass for a finished one.

        A run in steps chooses among the same few students, wherever it was stopped.
        """
        steps, done = self.plan.steps, self.position.tuning_steps
        return not self.blocks_left() and (
            not steps or done >= steps or done % math.ceil(steps / CHECKS) == 0
        )

    def fit(self, costs: Costs, save: Callable[[], None], check: Callable[[str], object]) -> None:
        """Go on until the budget is spent. `check` gets a label, and is only ever called after `save`."""
        position, steps, hardware = self.position, self.plan.steps, self._hardware
        origin = time.monotonic() - position.seconds
        with self.reporter.bar(*self._extent()) as show:

            def clock() -> float:
                own = round(1e6 * (time.monotonic() - origin)) * hardware.is_primary  # MPS has no fp64
                position.seconds = hardware.sum(torch.tensor(own, device=hardware.device)).item() / 1e6
                show(self._extent()[2])
                return position.seconds

            if self.blocks_left():
                fitter = BlockFitter(
                    self.teacher, self.student, self.views.method, self.descent, clock, costs, steps
                )
                self._fit_blocks(fitter, save)
                del fitter  # frees the pool
                check("After the blocks")
            self._tune(clock, save, check)

    def _extent(self) -> tuple[str, int, int]:
        """The progress bar's label, total and count."""
        position, steps = self.position, self.plan.steps
        if not steps:
            return "Fitting (seconds)", math.ceil(self.budget), int(min(position.seconds, self.budget))
        if self.skips_blocks:
            return "Fitting (steps)", steps, position.tuning_steps
        share = position.blocks_fitted / len(self.student.blocks)
        return "Fitting (steps of both stages)", 2 * steps, int(share * steps) + position.tuning_steps

    def _fit_blocks(self, fitter: BlockFitter, save: Callable[[], None]) -> None:
        position, depth = self.position, len(self.student.blocks)
        end = self.views.method.blockwise_share * self.budget
        batches = self.views.batches(0)
        fitter.fill_pool(batches, end - fitter.clock(), position.blocks_fitted)
        del batches  # ends its workers
        while left := self.blocks_left():
            index = left[0]
            for unchanged in range(position.blocks_fitted, index):
                fitter.pass_over(unchanged)
            errors = list(fitter.fit(index, (end - fitter.clock()) / len(left)))
            position.blocks_fitted = index + 1 if left[1:] else depth
            position.tuning_began = fitter.clock()
            save()
            last = statistics.fmean(errors[-len(self.views.sizes) :])
            self.reporter.say(
                f"{format_duration(position.seconds)}  Block {index + 1} of {depth}: "
                f"error {errors[0]:.3f} to {last:.3f} in {len(errors):,} steps"
            )

    def _tune(
        self, clock: Callable[[], float], save: Callable[[], None], check: Callable[[str], object]
    ) -> None:
        position, views, steps = self.position, self.views, self.plan.steps
        span = max(self.budget - position.tuning_began, 1e-3)

        def progress() -> float:
            return (
                position.tuning_steps / steps if steps else (position.seconds - position.tuning_began) / span
            )

        def is_over() -> bool:
            return clock() >= self.budget or position.tuning_steps >= (steps or math.inf)

        if is_over() and position.tuning_steps:
            return
        tuner = Tuner(
            self.teacher,
            self.student,
            self.descent,
            self.plan.lr,
            views.batch_size(min(views.sizes, key=area)),
        )
        if self._optimizer_state:
            self.descent.optimizer.load_state_dict(self._optimizer_state)
        interval = max(span / CHECKS, min(span / 2, CHECKPOINT_SECONDS))
        saved = checked = position.seconds
        for images in views.batches(_FIRST_TUNING_STEP + position.tuning_steps):
            tuner.step(images, progress())
            position.tuning_steps += 1
            position.tuning_images += len(images) * self._hardware.world_size
            is_last = is_over()
            if steps:
                is_check = self.may_be_kept()
            else:  # a check just ahead of the last would tell nothing new
                is_check = is_last or checked + interval <= position.seconds <= self.budget - interval / 2
            if is_check or position.seconds - saved >= CHECKPOINT_SECONDS:
                self._optimizer_state, saved = self.descent.optimizer.state_dict(), position.seconds
                save()
            if is_check:
                checked = position.seconds
                check(f"After {position.tuning_steps:,} steps of tuning")
            if is_last:
                break

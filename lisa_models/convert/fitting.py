"""A conversion's budget: how far it will reach, and spending it block by block and then end to end."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.compare.comparison import images_at, report_sizes
from lisa_models.convert.blockwise import MIN_BATCHES, MIN_STEPS, STEPS_PER_BATCH, BlockFitter, Costs
from lisa_models.convert.chain import Chain, Stream, feature_error, stream_error
from lisa_models.convert.descent import Descent
from lisa_models.convert.plan import Plan
from lisa_models.convert.student import choose_attention
from lisa_models.convert.views import HeldOut, RandomViews
from lisa_models.loading.encoder import encoder_of, is_pyramid
from lisa_models.pictures.sizes import area, by_area, sides
from lisa_models.runtime.hardware import Hardware, timed
from lisa_models.runtime.progress import format_duration

CHECKS = 4
NEW_GAIN = 12
CHECKPOINT_SECONDS = 120
PASSES_PER_TUNING_STEP = 3  # forward, and twice as much backward
MAX_TIMED_CALLS, ENOUGH_SECONDS = 5, 0.25
NOTABLE_SECONDS = 60
_FIRST_TUNING_STEP = 2**32  # past any view that the first stage drew


@dataclass
class Position:
    seconds: float = 0.0
    blocks_fitted: int = 0
    tuning_began: float = 0.0
    tuning_steps: int = 0
    tuning_images: int = 0


class Fitter:
    """Every process runs one. All read the first one's clock, so they decide alike."""

    def __init__(
        self, teacher: nn.Module, student: nn.Module, views: RandomViews, plan: Plan, hardware: Hardware
    ) -> None:
        self.teacher, self.student, self.views = Chain(teacher), Chain(student), views
        self.plan, self.reporter, self.hardware = plan, views.loader.reporter, hardware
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
        position, hardware = self.position, self.hardware
        origin = time.monotonic() - position.seconds
        with self.reporter.bar(*self._extent()) as show:

            def clock() -> float:
                own = round(1e6 * (time.monotonic() - origin)) * hardware.is_primary  # MPS has no fp64
                position.seconds = hardware.sum(torch.tensor(own, device=hardware.device)).item() / 1e6
                show(self._extent()[2])
                return position.seconds

            if self.blocks_left():
                self._fit_blocks(costs, clock, save)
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

    def _fit_blocks(self, costs: Costs, clock: Callable[[], float], save: Callable[[], None]) -> None:
        position, depth = self.position, len(self.student.blocks)
        end = self.views.method.blockwise_share * self.budget
        fitter = BlockFitter(self.teacher, self.student, self.descent, clock, self.plan.steps)
        fitter.fill_pool(self.views.batches(0), costs, end - clock(), position.blocks_fitted)
        while left := self.blocks_left():
            index = left[0]
            for unchanged in range(position.blocks_fitted, index):
                fitter.pass_over(unchanged)
            errors = fitter.fit(index, (end - clock()) / len(left))
            position.blocks_fitted = index + 1 if left[1:] else depth
            position.tuning_began = clock()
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

        def is_over() -> bool:
            return clock() >= self.budget or position.tuning_steps >= (steps or math.inf)

        if is_over() and position.tuning_steps:
            return
        self.descent.begin(self.student.blocks, self.teacher.blocks, self.plan.lr, NEW_GAIN)
        if self._optimizer_state:
            self.descent.optimizer.load_state_dict(self._optimizer_state)
        interval = max(span / CHECKS, min(span / 2, CHECKPOINT_SECONDS))
        saved = checked = position.seconds
        for images in views.batches(_FIRST_TUNING_STEP + position.tuning_steps):
            spent = position.seconds - position.tuning_began
            self.tuning_step(images, position.tuning_steps / steps if steps else spent / span)
            position.tuning_steps += 1
            position.tuning_images += len(images) * self.hardware.world_size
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

    def tuning_step(self, images: Tensor, progress: float) -> None:
        """The second stage: the whole student follows its teacher, on fresh views at every step."""
        teacher, student, errors = self.teacher, self.student, []
        with torch.no_grad():
            wanted, got = teacher.embed(images), student.embed(images)
        with self.hardware.autocast(training=True):
            for index in range(len(student.blocks)):
                wanted, got = teacher.run(index, wanted), student.run(index, got)
                # Dense heads read the middle blocks too, so every block is held to its teacher.
                errors.append(stream_error(got, wanted))
        full_batch = self.views.batch_size(min(self.views.sizes, key=area))
        final = feature_error(student.features(got), teacher.features(wanted), full_batch)
        self.descent.step(final + torch.stack(errors).mean(), progress)


@torch.no_grad()
def measure_costs(fitter: Fitter) -> Costs:
    """From a pass through one block of each stage, on this machine."""
    views, changed, costs = fitter.views, fitter.student.changed_blocks(), {}
    sizes, loader = by_area(views.sizes), views.loader
    for size in fitter.reporter.track(sizes, "Timing a block at each size", len(sizes)):
        x = torch.randn(views.batch_size(size), loader.channels, *sides(size), device=loader.device)
        with fitter.hardware.autocast(training=True):
            costs[size] = _mean_seconds(fitter.teacher, x, changed), _mean_seconds(fitter.student, x, changed)
    return costs


def forecast(fitter: Fitter, held_out: HeldOut, costs: Costs, report_images: int) -> Iterator[str]:
    """What the user should know of the time ahead. `report_images` is 0 if there is to be no report."""
    plan, depth = fitter.plan, len(fitter.student.blocks)
    checks = 1 + bool(fitter.blocks_left()) + (CHECKS if plan.steps else 1)
    seconds = _least_fitting(fitter, costs)
    for size, (teacher, student) in costs.items():
        seconds += depth * held_out.batches_at(size) * (teacher + checks * student)
    left = 60 * plan.minutes - fitter.position.seconds
    if plan.steps and seconds > NOTABLE_SECONDS:
        yield f"These steps and their checks will take about {format_duration(seconds)}."
    elif not plan.steps and seconds > left and (left > 0 or not fitter.position.tuning_steps):
        needed = math.ceil((fitter.position.seconds + seconds) / 60)
        yield (
            f"Warning: --minutes {plan.minutes:g} cannot be kept. At these sizes the shortest fit and its "
            f"checks take about {format_duration(seconds)} here. Give a smaller --img-size or --batch-size, "
            f"or --minutes of at least {needed:,}."
        )
    if (seconds := _least_report(fitter, costs, report_images)) > NOTABLE_SECONDS:
        yield f"The report will take at least {format_duration(seconds)} more. --no-report skips it."


def _least_fitting(fitter: Fitter, costs: Costs) -> float:
    steps, depth, sizes = fitter.plan.steps, len(fitter.student.blocks), fitter.views.sizes

    def spent(batches: int, teacher_passes: int, student_passes: float) -> float:
        """By the first few batches, or by whole cycles of them."""
        cycles, rest = divmod(batches, len(sizes))
        each = [teacher_passes * costs[size][0] + student_passes * costs[size][1] for size in sizes]
        return cycles * sum(each) + sum(each[:rest])

    tuning_steps = max(steps - fitter.position.tuning_steps, 0) if steps else 1
    seconds = spent(tuning_steps, depth, PASSES_PER_TUNING_STEP * depth)
    if blocks := fitter.blocks_left():
        seconds += spent(max(MIN_BATCHES, (steps or 0) // STEPS_PER_BATCH), depth, depth)
        seconds += spent(steps or MIN_STEPS, 0, fitter.views.method.passes_per_step * len(blocks))
    return seconds


def _least_report(fitter: Fitter, costs: Costs, images: int) -> float:
    """A size that was not timed costs at least as much for each pixel as the largest that was."""
    views, seconds, patch = fitter.views, 0.0, encoder_of(fitter.student.model).patch_size
    for size in report_sizes(views.sizes, is_pyramid(fitter.student.model)):
        known = size if size in costs else max(costs, key=area)
        each = sum(costs[known]) / views.batch_size(known) * area(size) / area(known)
        seconds += min(images, images_at(size, patch)) * each
    return seconds * len(fitter.student.blocks)


def _mean_seconds(chain: Chain, images: Tensor, changed: list[int]) -> float:
    """Over all blocks. In each stage, the first that is changed stands for the others."""
    stream, total = chain.embed(images), 0.0
    for _, members in itertools.groupby(range(len(chain.blocks)), chain.stage_of.__getitem__):
        stage = list(members)
        stream = chain.enter(stage[0], stream)
        first = next((index for index in stage if index in changed), stage[0])
        total += len(stage) * _seconds(chain.blocks[first], stream)
    return total / len(chain.blocks)


def _seconds(block: nn.Module, stream: Stream) -> float:
    """A mean, as the best call hides a busy machine. The first is left out: it may compile a kernel."""
    block(*stream)
    times: list[float] = []
    while len(times) < MAX_TIMED_CALLS and sum(times) <= ENOUGH_SECONDS:
        times.append(timed(lambda: block(*stream), stream.tokens.device)[1])
    return statistics.fmean(times)

"""How long a conversion will take on this machine, from a pass through one block of each stage."""

import itertools
import math
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from lisa_models.compare.comparison import images_at, report_sizes
from lisa_models.convert import blockwise
from lisa_models.convert.blockwise import Costs
from lisa_models.convert.chain import Chain
from lisa_models.convert.fitting import CHECKS, Fitter
from lisa_models.convert.held_out import HeldOut
from lisa_models.loading.encoder import encoder_of, is_pyramid
from lisa_models.pictures.sizes import area, by_area, sides
from lisa_models.runtime.hardware import timed
from lisa_models.runtime.progress import format_duration

PASSES_PER_TUNING_STEP = 3  # forward, and twice as much backward
MAX_TIMED_CALLS, ENOUGH_SECONDS = 5, 0.25
NOTABLE_SECONDS = 60


@torch.no_grad()
def measure_costs(fitter: Fitter) -> Costs:
    views, changed, costs = fitter.views, fitter.student.changed_blocks(), {}
    sizes, loader = by_area(views.sizes), views.loader
    for size in fitter.reporter.track(sizes, "Timing a block at each size", len(sizes)):
        images = torch.randn(views.batch_size(size), loader.channels, *sides(size), device=loader.device)
        with fitter.descent.autocast():
            teacher, student = (
                _mean_seconds(chain, images, changed) for chain in (fitter.teacher, fitter.student)
            )
        costs[size] = teacher, student
    return costs


def forecast(fitter: Fitter, held_out: HeldOut, costs: Costs, report_images: int) -> Iterator[str]:
    """What the user should know of the time ahead. `report_images` is 0 if there is to be no report."""
    plan, depth = fitter.plan, len(fitter.student.blocks)
    teacher_check, student_check = (
        depth * sum(held_out.batches_at(size) * cost[model] for size, cost in costs.items())
        for model in (0, 1)
    )
    checks = 1 + bool(fitter.blocks_left()) + (CHECKS if plan.steps else 1)
    seconds = _least_fitting(fitter, costs) + teacher_check + checks * student_check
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
    steps, depth = fitter.plan.steps, len(fitter.student.blocks)

    def spent(batches: int, teacher_passes: int, student_passes: float) -> float:
        """By the first few batches, or by whole cycles of them."""
        cycles, rest = divmod(batches, len(fitter.views.sizes))
        each = [
            teacher_passes * costs[size][0] + student_passes * costs[size][1] for size in fitter.views.sizes
        ]
        return cycles * sum(each) + sum(each[:rest])

    seconds = spent(
        max(steps - fitter.position.tuning_steps, 0) if steps else 1, depth, PASSES_PER_TUNING_STEP * depth
    )
    if blocks := fitter.blocks_left():
        pool = max(blockwise.MIN_BATCHES, (steps or 0) // blockwise.STEPS_PER_BATCH)
        seconds += spent(pool, depth, depth)
        seconds += spent(steps or blockwise.MIN_STEPS, 0, fitter.views.method.passes_per_step * len(blocks))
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


def _seconds(block: nn.Module, inputs: tuple) -> float:
    """A mean, as the best call hides a busy machine. The first is left out: it may compile a kernel."""
    work, device, times = partial(block, *inputs), inputs[0].device, []
    work()
    for _ in range(MAX_TIMED_CALLS):
        times.append(timed(work, device)[1])
        if sum(times) > ENOUGH_SECONDS:
            break
    return statistics.fmean(times)

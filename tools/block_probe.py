"""How closely, and how fast, can each attention stand in for softmax? python -m tools.block_probe IMAGES

Fits each block of a pretrained ViT as `lisa linearize` does, for equal steps on the same crops. Unlike there,
a block reads its teacher's input, so no block's error depends on another's.
"""

import functools
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lisa_models.compare.likeness import ROUNDING
from lisa_models.convert.blockwise import BlockFitter
from lisa_models.convert.chain import Chain, Stream, stream_error
from lisa_models.convert.descent import Descent
from lisa_models.convert.plan import FOR_VITS, Plan
from lisa_models.convert.student import build_student
from lisa_models.convert.views import PictureFolder, RandomViews
from lisa_models.errors import InputError
from lisa_models.loading.encoder import is_pyramid
from lisa_models.loading.opening import open_model
from lisa_models.pictures.batches import Loader
from lisa_models.pictures.sizes import check_sizes
from lisa_models.runtime.hardware import Hardware, Precision, choose_hardware, timed
from lisa_models.runtime.progress import Reporter
from tools import trials
from tools.trials import Results, Trial, count, rounded, select

TIMED_ROUNDS = 9
LARGE_FACTOR = 4  # the second timed size, where linear cost begins to matter


class OneBlock(Chain):
    """One block of a ViT, whose inputs are at hand."""

    def __init__(self, model: Any, index: int, grid: tuple[int, int]) -> None:
        self.blocks, self.stage_of, self.grid = [model.blocks[index]], [0], grid

    def embed(self, tokens: Tensor) -> Stream:
        return Stream(tokens, self.grid)


class Probe:
    def __init__(self, plan: Plan, held_out: int, hardware: Hardware, began_with: str | None = None) -> None:
        self.plan, self.hardware, reporter = plan, hardware, Reporter()
        self.teacher, self.size = open_model(plan.teacher, "teacher", reporter.say), plan.img_size[0]
        self.model: Any = self.teacher.model.to(hardware.device)
        if is_pyramid(self.model):
            raise InputError(f"{plan.teacher} is a pyramid. Name a ViT, such as facebook/dinov2-small.")
        check_sizes(plan.img_size, self.model.patch_size)
        self.grid = (self.size // self.model.patch_size,) * 2  # --img-size is one number here
        self.loader = Loader(self.teacher.preprocessing, False, hardware, reporter)
        folder = PictureFolder(Path(plan.images or ""), reporter, began_with)
        self.fingerprint = folder.fingerprint
        fitted, self.held_out = folder.split(self.loader, held_out / len(folder.paths), plan.seed, self.size)
        self.views = RandomViews(fitted, self.loader, plan, FOR_VITS)
        self.streams = functools.lru_cache(maxsize=2)(self._streams)

    def student(self, variant: str) -> Any:
        attention, options = trials.attention_of(variant)
        plan = replace(self.plan, attention=attention, model_kwargs=options)
        return build_student(self.teacher, plan, Reporter().say)

    def fit(self, variant: str, block: int) -> Trial:
        inputs, held_out = self.streams(block)
        targets = self.streams(block + 1)[1]
        student, teacher = (OneBlock(m, block, self.grid) for m in (self.student(variant), self.model))
        layer = student.blocks[0].to(self.hardware.device)

        @torch.no_grad()
        def error() -> float:
            outputs = torch.cat([layer(tokens, self.grid) for tokens in held_out])
            return rounded(stream_error(student.embed(outputs), teacher.embed(torch.cat(targets))).item())

        start = error()
        if start < ROUNDING**2:
            return {"start": 0.0, "error": 0.0, "steps": 0}
        costs: Any = defaultdict(lambda: (0.0, 0.0))  # only a budget in minutes needs them
        descent = Descent(self.hardware, FOR_VITS)
        fitter = BlockFitter(teacher, student, descent, time.monotonic, self.plan.steps)
        fitter.fill_pool(iter(inputs), costs, math.inf, 0)
        steps = len(fitter.fit(0, math.inf))
        return {"start": start, "error": error(), "steps": steps}

    def time(self, timed: list[str]) -> Trial:
        """One block on one picture. The variants take turns in one process, so their times compare."""
        device, times = self.hardware.device, defaultdict(list)
        blocks = {variant: self.student(variant).blocks[0].to(device) for variant in timed}
        sides = [self.grid[0], LARGE_FACTOR * self.grid[0]]
        for side in sides:
            tokens = torch.randn(1, self.model.num_prefix_tokens + side**2, self.model.embed_dim).to(device)
            for block in blocks.values():
                block.set_grid_size((side, side))
            for _, (variant, block) in itertools.product(range(TIMED_ROUNDS), blocks.items()):
                with torch.no_grad(), self.hardware.autocast():
                    times[variant, side].append(_ms(functools.partial(block, tokens, (side, side)), device))
        return {
            "patches": [side**2 for side in sides],
            "ms": {
                variant: [rounded(statistics.median(times[variant, side])) for side in sides]
                for variant in timed
            },
            "hardware": self.hardware.describe(training=False).replace("CPU", _cpu_name()),
        }

    @torch.no_grad()
    def _streams(self, block: int) -> tuple[list[Tensor], list[Tensor]]:
        """The teacher's inputs to a block: the batches to fit on, and those held out."""
        if block:
            before = self.model.blocks[block - 1]
            fitted, held_out = ([before(x, self.grid) for x in part] for part in self.streams(block - 1))
            return fitted, held_out
        crops = itertools.islice(self.views.batches(0), math.ceil(self.plan.steps / 3))
        plain = self.loader.plain_batches(self.held_out, self.size, self.plan.batch_size)
        return [self.model.embed(x)[0] for x in crops], [self.model.embed(x)[0] for x in plain]


def _cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", "CPU"))


def _ms(work: Callable[[], object], device: torch.device) -> float:
    """CPU time on a CPU, which other processes disturb less than the clock."""
    if device.type != "cpu":
        return 1000 * timed(work, device)[1]
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def table(baseline: str | None, settings: dict[str, Any], done: list[Trial]) -> str:
    variants = trials.variants_in(done)
    baseline = trials.choose_baseline(baseline, variants, "lisa")
    errors = {name: {t["block"]: t["error"] for t in select(done, variant=name)} for name in variants}
    logs = {name: {b: math.log(e) for b, e in errors[name].items() if e} for name in variants}
    timing = next((trial for trial in reversed(done) if "timed" in trial), {"patches": [], "ms": {}})
    rows = []
    for variant in sorted(variants, key=lambda name: statistics.fmean(errors[name].values())):
        own, ratio = select(done, variant=variant), ""
        if variant != baseline and (gaps := trials.differences(logs[variant], logs.get(baseline, {}))):
            mean, half = trials.interval(gaps)
            ratio = f"{math.exp(mean):.3f}"
            ratio += f" ({math.exp(mean - half):.3f} to {math.exp(mean + half):.3f})" if gaps[1:] else ""
        means = [f"{100 * statistics.fmean(trial[name] for trial in own):.2f}" for name in ("start", "error")]
        times = [f"{ms:.1f}" for ms in timing["ms"].get(variant, [])] or [""] * len(timing["patches"])
        rows.append([variant, len(own), *means, ratio, *times])
    heads = ["Variant", "Blocks", "Error at the start (%)", "Fitted (%)", f"Over {baseline}'s (95% interval)"]
    heads += [f"ms at {patches:,} patches" for patches in timing["patches"]]
    return (
        f"Mean error of the blocks of {settings['teacher']} on {settings['held_out']} held-out pictures, "
        f"after {settings['steps']} steps each at {settings['img_size']} pixels in {settings['precision']}."
        + (f" Times are of one block's forward pass ({timing['hardware']})." if timing["ms"] else "")
        + f"\n\n{trials.markdown(heads, rows)}"
    )


def main(words: list[str] | None = None) -> None:
    parser = trials.common_parser(__doc__, "runs/block-probe")
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("--teacher", default="facebook/dinov2-small")
    sizes = {"img_size": 224, "steps": 120, "batch_size": 2, "held_out": 32}
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=count, default=default)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--retime", action="store_true", help="take the times again, as on a quiet machine")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", type=Precision, choices=list(Precision), default=Precision.fp32)
    arguments = parser.parse_args(words)
    results = Results(arguments.output, "block_probe", functools.partial(table, arguments.baseline))

    def work(variants: list[str]) -> None:
        if not arguments.images:
            raise InputError("name a folder of pictures to fit on.")
        variants = variants or trials.every_attention()
        for variant in variants:
            trials.attention_of(variant)
        settings = {name: getattr(arguments, name) for name in ("teacher", "seed", *sizes)}
        held_out = settings.pop("held_out")
        one_size = [arguments.img_size] * 2  # a plan adds larger sizes to a lone one
        plan = Plan(**settings | {"images": str(arguments.images), "img_size": one_size})
        hardware = choose_hardware(arguments.device, arguments.precision)
        probe = Probe(plan, held_out, hardware, results.saved_settings().get("images"))
        sources = {"images": probe.fingerprint, "weights": probe.teacher.fingerprint()}
        settings |= {"held_out": len(probe.held_out)}
        results.begin(settings | sources | {"precision": probe.hardware.training_precision})
        blocks = range(len(probe.model.blocks))
        results.complete([{"variant": name, "block": b} for b in blocks for name in variants], probe.fit)
        results.complete([{"timed": trials.variants_in(results.trials())}], probe.time, arguments.retime)

    trials.run_tool(arguments, results, work)


if __name__ == "__main__":
    main()

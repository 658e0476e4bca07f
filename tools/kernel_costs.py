"""Print what a layer's Triton kernels cost in a training step, without a GPU: python -m tools.kernel_costs

Bytes are counted. Triton's interpreter runs a small probe, in which every load and store is watched, and the
part of each tensor that a kernel touched there is applied to that tensor's size in the real launch.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lisa_models import use_backend
from lisa_models.layers.factory import AttentionFactory
from tools.no_card import SHARED_MEMORY, Launch, fixed_choices, pretend_card

H100_BYTES_PER_MICROSECOND = 3.35e6  # the SXM card's peak, by NVIDIA's data sheet
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PASSES = ("forward", "backward")
# For each attention, the fields of `Step` that make it small enough to interpret. Between them, the probes
# launch every sequence of kernels that a pass can: here, with whole sums over tokens and with split ones.
PROBES: dict[str, list[dict[str, Any]]] = {"lisa": [{"grid": (4, 8)}, {"grid": (16, 16), "prefix": 1}]}

Parts = list[tuple[str, dict[str, float]]]  # for each launch, its name and `Use.moved` of each tensor


@dataclass(frozen=True)
class Step:
    """All between a layer's two projections, with weights in fp32, as under autocast."""

    attention: str = "lisa"
    batch: int = 8
    grid: tuple[int, int] = (128, 128)
    prefix: int = 1
    heads: int = 3
    width: int = 64
    dtype: str = "bf16"
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.prefix + self.grid[0] * self.grid[1], self.heads * self.width

    def passes(self, fill: Callable[..., Tensor] = torch.empty) -> tuple[Callable[[], None], ...]:
        """The forward pass, and the backward pass from its latest result."""
        (batch, tokens, dim), dtype, results = self.shape, DTYPES[self.dtype], {}
        layer = AttentionFactory(self.attention, self.options).build(dim, self.heads, self.grid, self.prefix)
        x, qkv = (fill(batch, tokens, count * dim, dtype=dtype) for count in (1, 3))
        layer.qkv, layer.proj = _Given(qkv.requires_grad_()), nn.Identity()
        leaves = [qkv, *layer.parameters()]

        def forward() -> None:
            results["y"] = layer(x, self.grid)

        def backward() -> None:
            torch.autograd.grad(results.pop("y"), leaves, x)

        return forward, backward


class _Given(nn.Module):
    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result


def record_launches(step: Step, capability: int) -> list[list[Launch]]:
    """Each pass's kernels, compiled with the choices that are taken untimed."""
    found = []
    with pretend_card(capability) as driver, fixed_choices(), use_backend("triton"):
        for run in step.passes():
            driver.launches = []
            run()
            found.append(driver.launches)
    return found


def torch_operations(step: Step, capability: int) -> list[list[str]]:
    """What torch itself would launch or wait for in each pass: all but allocations and views."""

    def computing(event: Any) -> list[str]:
        if event.name.startswith("aten::") and "empty" not in event.name:
            packet = getattr(torch.ops.aten, event.name.removeprefix("aten::"))
            if not getattr(packet, packet.overloads()[0]).is_view:
                return [event.name]
        return [name for child in event.cpu_children for name in computing(child)]

    found = []
    with pretend_card(capability), fixed_choices(), use_backend("triton"):
        for run in step.passes():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                run()
            roots = [event for event in profile.events() if event.cpu_parent is None]
            found.append([name for event in roots for name in computing(event)])
    return found


def host_microseconds(step: Step, capability: int, rounds: int = 15, calls: int = 40) -> list[float]:
    """Each pass's processor time under `auto`, in the best round, with only the driver's launch left out."""
    best = [float("inf")] * len(PASSES)
    with (
        pretend_card(capability) as driver,
        fixed_choices(),
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        mock.patch("lisa_models.ops.lisa.triton.proof.compare"),  # no kernel runs, so none could pass
        use_backend("auto"),
    ):
        driver.launches, passes = None, step.passes()
        for _ in range(rounds):
            spent = [0.0] * len(PASSES)
            for _ in range(calls):
                for number, run in enumerate(passes):
                    start = time.process_time()
                    run()
                    spent[number] += (time.process_time() - start) * 1e6 / calls
            best = list(map(min, best, spent))
    return best


def watch_parts(step: Step) -> list[Parts]:
    """Each pass's use of its tensors. Needs a process in which Triton interprets."""
    from tools.interpreter import faithful_bf16, quick_calls, watch_memory

    found = []
    with quick_calls(), faithful_bf16(), use_backend("triton"):
        for run in step.passes(torch.randn):
            with watch_memory() as launches:
                run()
            found.append([(name, {key: use.moved for key, use in uses.items()}) for name, uses in launches])
    return found


def count_bytes(step: Step, passes: list[list[Launch]]) -> list[list[float]]:
    """For each launch of each pass, from the first probe that launches the same kernels."""
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):

        @functools.cache
        def probe(number: int) -> list[Parts]:
            small = replace(step, batch=1, heads=1, **PROBES[step.attention][number])
            return pool.submit(watch_parts, small).result()

        def matching(which: int, names: list[str]) -> Parts:
            for number in range(len(PROBES[step.attention])):
                if [name for name, _ in probe(number)[which]] == names:
                    return probe(number)[which]
            raise LookupError(f"no probe launches {', '.join(names)}; add one to PROBES")

        return [
            [
                sum(part * launch.arguments[name].nbytes for name, part in parts.items())
                for launch, (_, parts) in zip(
                    launches, matching(which, [launch.name for launch in launches]), strict=True
                )
            ]
            for which, launches in enumerate(passes)
        ]


def report(step: Step, capabilities: list[int]) -> list[str]:
    compiled = [record_launches(step, capability) for capability in capabilities]
    moved = count_bytes(step, compiled[0])
    extra, host = torch_operations(step, capabilities[0]), host_microseconds(step, capabilities[0])
    unit = torch.Size(step.shape).numel() * DTYPES[step.dtype].itemsize

    def traffic(name: str, count: float) -> str:
        return f"{name:22}{count / unit:7.2f}{count / 1e6:9.1f}{count / H100_BYTES_PER_MICROSECOND:9.1f}"

    def resources(launch: Launch) -> str:
        registers, spilled = launch.binary.registers_and_spills()
        return f"{registers:18}{spilled:9}{launch.binary.shared / 1024:11.1f}"

    titles = "".join(f"  sm_{capability}: registers  spill B  shared KB" for capability in capabilities)
    lines = [str(step), f"{'kernel':22}{'n × C':>7}{'MB':>9}{'H100 µs':>9}{titles}"]
    for which, name in enumerate(PASSES):
        for count, *launches in zip(moved[which], *(passes[which] for passes in compiled), strict=True):
            lines.append(traffic(launches[0].name, count) + "".join(map(resources, launches)))
        by_torch = ", ".join(extra[which]) or "none"
        summary = f"launches: {len(moved[which])}; torch's own: {by_torch}; host: {host[which]:.0f} µs"
        lines += [f"{traffic(name.upper(), sum(moved[which]))}  {summary}", ""]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="The defaults are a layer of lisa_deit_tiny at 2048 pixels and batch 8."
    )
    parser.add_argument("--attention", choices=PROBES, default=Step.attention)
    parser.add_argument("--batch", type=int, default=Step.batch)
    parser.add_argument("--grid", type=int, nargs=2, default=Step.grid, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--prefix", type=int, default=Step.prefix, help="class and register tokens")
    parser.add_argument("--heads", type=int, default=Step.heads)
    parser.add_argument("--width", type=int, default=Step.width, help="of a head")
    parser.add_argument("--dtype", choices=DTYPES, default=Step.dtype)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_MEMORY, default=[80, 90])
    chosen = vars(parser.parse_args())
    capabilities, grid = chosen.pop("sm"), tuple(chosen.pop("grid"))
    print("\n".join(report(Step(**chosen, grid=grid), capabilities)))


if __name__ == "__main__":
    main()

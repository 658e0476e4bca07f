"""Running the cases. Rivals take turns, so that a change in the machine's speed touches them all."""

import functools
import math
import statistics
from dataclasses import dataclass, field

import torch

from lisa_models.analysis.bench import meters
from lisa_models.analysis.bench.workloads import Case, Workload, find_rival
from lisa_models.errors import InputError

MIN_ROUNDS = 3
TURN_SECONDS = 0.02


@dataclass
class Measurement:
    milliseconds: float  # the median turn
    peak_megabytes: float  # weights and input included
    kept_ratio: float | None  # activations kept for the backward pass, over the input's size
    parameters: int = 0
    macs: int | None = None  # of one image's forward pass


@dataclass
class Result:
    """A rival that would not fit the limits has no measurement."""

    case: Case
    floor_milliseconds: float | None
    rivals: dict[str, Measurement] = field(default_factory=dict)


class Runner:
    """Give it cases from small to large: it judges from the earlier ones whether a rival will fit."""

    def __init__(
        self, rivals: list[str], device: torch.device, dtype: torch.dtype, seconds: float, limit: float
    ) -> None:
        self.rivals, self.device, self.dtype = rivals, device, dtype
        self.seconds_per_rival, self.seconds_per_call = seconds, limit
        # This is also the warm-up: new threads can share one core for their first second or two.
        self.product_rate = meters.product_rate(device, dtype, min(10 * seconds, 3))
        if device.type == "cpu" and dtype != torch.float32:  # the kernel widens, and a CPU may emulate halves
            self.product_rate = max(self.product_rate, meters.product_rate(device, torch.float32, seconds))
        self.results: list[Result] = []
        self.megabytes = meters.usable_bytes(device) / 1e6

    def measure(self, case: Case, names: list[str] | None = None) -> Result:
        """`names` take the place of the runner's own rivals."""
        torch.manual_seed(0)
        rivals = {name: find_rival(name) for name in names or self.rivals}
        if any(rival.compiled for rival in rivals.values()):
            torch.compiler.reset()  # past its recompile limit, a compiled rival would silently run eagerly
        entrants, macs, x = {}, {}, None
        for name, rival in rivals.items():
            macs[name] = counts.macs if (counts := case.counts(rival)) else None
            if not self._fits(case, name, macs[name]):
                continue
            try:
                workload = Workload(case, rival, self.device, self.dtype)
                x = workload.new_input() if x is None else x
                workload.run(x)  # compiles, and warms up
                entrants[name] = workload
            except torch.OutOfMemoryError:
                continue
            except (RuntimeError, ValueError, AssertionError) as error:  # such as batch norm on one value
                where = f"{case.mode}, batch {case.batch}, {case.size[0]}x{case.size[1]}"
                raise InputError(f"{case.subject} with {name} fails ({where}): {error}") from None
        floor = case.product_macs()
        result = Result(case, None if floor is None else 1e3 * floor / self.product_rate)
        if x is not None:
            for name, turns in self._take_turns(entrants, x).items():
                parameters = sum(parameter.numel() for parameter in entrants[name].module.parameters())
                result.rivals[name] = Measurement(
                    1e3 * statistics.median(turns), *self._memory(entrants[name], x), parameters, macs[name]
                )
        self.results.append(result)
        return result

    def _take_turns(self, entrants: dict[str, Workload], x: torch.Tensor) -> dict[str, list[float]]:
        turns: dict[str, list[float]] = {name: [] for name in entrants}
        calls, spent = dict.fromkeys(entrants, 1), dict.fromkeys(entrants, 0.0)
        while waiting := [
            name for name in entrants if len(turns[name]) < MIN_ROUNDS or spent[name] < self.seconds_per_rival
        ]:
            for name in waiting:
                elapsed = meters.seconds(functools.partial(entrants[name].run, x, calls[name]), self.device)
                turns[name].append(elapsed / calls[name])
                spent[name] += elapsed
                calls[name] = math.ceil(TURN_SECONDS / min(turns[name]))
        return turns

    def _memory(self, workload: Workload, x: torch.Tensor) -> tuple[float, float | None]:
        parameters = list(workload.module.parameters())
        resident = x.nbytes + sum(parameter.nbytes for parameter in parameters)
        megabytes = (resident + meters.peak_bytes(lambda: workload.run(x), self.device)) / 1e6
        if workload.case.mode != "train" or not workload.case.host.is_layer:
            return megabytes, None
        with workload.rival.context():
            kept = meters.kept_bytes(lambda: workload.forward(x), parameters)
        return megabytes, kept / (x.numel() * self.dtype.itemsize)

    def _fits(self, case: Case, name: str, macs: int | None) -> bool:
        """Whether some earlier case, scaled up, stays inside the limits. With none, the rival gets a try."""
        if name == "softmax-matrix" and 3 * case.matrix_megabytes() > self.megabytes:  # it holds up to three
            return False
        estimates = []
        for result in self.results:
            known, earlier = result.rivals.get(name), result.case
            if known is None or (earlier.subject, earlier.mode) != (case.subject, case.mode):
                continue
            if earlier.batch <= case.batch and earlier.tokens <= case.tokens:
                longer = case.tokens / earlier.tokens
                growth = longer * case.batch / earlier.batch
                time_growth = growth * (max(macs / known.macs / longer, 1) if macs and known.macs else 1)
                memory_growth = growth * (longer if name == "softmax-matrix" else 1)
                estimates.append(
                    (known.milliseconds / 1e3 * time_growth, known.peak_megabytes * memory_growth)
                )
        return not estimates or any(
            time <= self.seconds_per_call and size <= self.megabytes for time, size in estimates
        )

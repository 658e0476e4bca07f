"""What is timed, a subject under each rival attention, and the runner in which the rivals take turns."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lisa_models.analysis.bench import engine, meters
from lisa_models.analysis.bench.subjects import LAYER_SHAPE, Size, Subject
from lisa_models.analysis.counts import count, count_model
from lisa_models.errors import InputError
from lisa_models.inference.optimize import optimize
from lisa_models.layers.registry import attention_class, attention_names
from lisa_models.ops import record_landmarks
from lisa_models.ops.dispatch import use_backend
from lisa_models.runtime.hardware import timed

AS_IS = "as-is"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
WAYS = ("eager", "compiled", "openvino", "portable")
MODES = ("forward", "train")
MIN_ROUNDS = 3
TURN_SECONDS = 0.02
REST_SECONDS = 0.02  # between two engines' turns, in which the idle threads of one stop spinning


class Rival(NamedTuple):
    attention: str | None  # None leaves the subject as it is
    way: str = ""  # one of WAYS, or "matrix"

    def context(self) -> AbstractContextManager:
        if self.way == "matrix":
            return sdpa_kernel(SDPBackend.MATH)
        return use_backend("portable") if self.way == "portable" else nullcontext()


def find_rival(name: str) -> Rival:
    base, _, way = name.rpartition("-")
    if way not in WAYS and name != "softmax-matrix":
        base, way = name, ""
    if base == AS_IS:
        return Rival(None, way)
    if base not in attention_names():
        raise InputError(
            f"--rival {name!r} is not available; choose from {', '.join(attention_names())}, {AS_IS}, any of "
            f"them with -{', -'.join(WAYS)}; softmax-matrix or all. For your own, add --import MODULE"
        )
    attention_class(base)  # an entry point's options are known only once it is loaded
    return Rival(base, way)


class Case(NamedTuple):
    subject: Subject
    mode: str
    batch: int
    size: Size

    def __str__(self) -> str:
        return f"{self.mode}, batch {self.batch}, {self.size[0]}x{self.size[1]}"

    @property
    def tokens(self) -> int:
        """For a model, those of its first attention."""
        return self.subject.tokens(self.size)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What follows the input in a call."""
        return (self.subject.grid(self.size),) if self.subject.is_layer else ()

    @contextmanager
    def building(self, rival: Rival) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.subject.name} with {rival.attention or AS_IS}: {error}") from None

    def is_optimized(self, rival: Rival, device: torch.device, dtype: torch.dtype) -> bool:
        is_inference = device.type == "cpu" and self.mode == "forward" and not self.subject.is_layer
        return is_inference and dtype != torch.float16 and rival.way not in ("eager", "compiled", "openvino")

    def check(self, names: list[str], device: torch.device, dtype: torch.dtype) -> None:
        """Refuses what cannot work. Each rival is built, but without weights."""
        subject, rivals = self.subject, list(map(find_rival, names))
        taken = [subject.attention_options(rival.attention) for rival in rivals]
        if unused := set(subject.options).difference(subject.host_options(), *taken):
            raise InputError(f"{min(unused)} is an option of none of these rivals: {', '.join(names)}")
        for rival in rivals:
            self.macs(rival)
            if rival.way == "openvino":
                self._check_openvino(rival, device)
            elif dtype == torch.int8 and not self.is_optimized(rival, device, dtype):
                raise InputError(
                    "int8 is for a whole model's forward pass on a CPU, and neither -eager nor -compiled. "
                    "Give --subject MODEL --mode forward"
                )

    def _check_openvino(self, rival: Rival, device: torch.device) -> None:
        if self.mode != "forward" or device.type != "cpu":
            raise InputError("OpenVINO runs forward passes on a CPU. Give --mode forward --device cpu")
        if "landmark" in str(rival.attention or self.subject.own_attention):
            raise InputError("OpenVINO's converter makes landmark attention exact. Give softmax-openvino")
        engine.import_openvino()

    def macs(self, rival: Rival) -> int | None:
        """For one image. A layer that needs real data, as a kernel of its own may, cannot be counted."""
        try:
            with self.building(rival), torch.device("meta"):
                module = self.subject.build(rival.attention, self.size).eval()
            if self.subject.is_layer:
                return count(module, (1, self.tokens, self.subject.channels), *self.arguments).macs
            return count_model(module).macs
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError):
            return None

    def product_macs(self) -> int | None:
        """Multiply-accumulates in a default LiSA layer's projections, gate, summaries and read-outs."""
        if not self.subject.is_layer or self.subject.options.keys() - LAYER_SHAPE:
            return None
        dim, heads = self.subject.channels, self.subject.heads
        d = dim // heads
        forward = self.batch * (self.tokens * (4 * dim * dim + 6 * dim * d) + heads * d**3)
        return forward if self.mode == "forward" else 3 * forward


class Workload:
    """One call is a forward pass, or a forward and a backward pass.

    A whole model's forward pass on a CPU is `optimize`d, unless its rival names another way. Otherwise half
    precision is used as people use it: cast weights for inference, and autocast for training.
    """

    def __init__(self, case: Case, rival: Rival, device: torch.device, dtype: torch.dtype) -> None:
        self.rival, self.dtype, self.arguments = rival, dtype, case.arguments
        self.training = training = case.mode == "train"
        with case.building(rival):
            self.module, self.x = case.subject.to_time(rival.attention, case.size, case.batch, device)
        self.runner: Callable[..., Tensor] = self.module.train(training)
        if case.is_optimized(rival, device, dtype):
            self.runner = optimize(self.module, next(name for name in DTYPES if DTYPES[name] == dtype))
        elif rival.way == "openvino":
            self.runner = engine.in_openvino(self.module, self.x, self.arguments, dtype)
        # A needless cast would still make a complex buffer real.
        if self.runner is self.module and not training and dtype != torch.float32:
            if dtype == torch.int8:
                raise InputError(f"int8 applies to no layer of {case.subject.name}. Choose another --dtype")
            self.module, self.x = self.module.to(dtype), self.x.to(dtype)
        if rival.way == "compiled":  # freezing packs the weights
            self.runner = torch.compile(self.module, dynamic=False, options={"freezing": not training})
        self.x.requires_grad_(training and case.subject.is_layer)
        self.grad_y: Tensor | None = None

    def forward(self) -> Tensor:
        is_mixed = self.training and self.dtype != torch.float32
        with torch.autocast(self.x.device.type, self.dtype) if is_mixed else nullcontext():
            return self.runner(self.x, *self.arguments)

    def run(self, calls: int = 1) -> None:
        leaves = [leaf for leaf in (self.x, *self.module.parameters()) if leaf.requires_grad]
        with self.rival.context(), torch.set_grad_enabled(self.training):
            for _ in range(calls):
                y = self.forward()
                if self.training:
                    if self.grad_y is None:
                        self.grad_y = torch.randn_like(y)
                    torch.autograd.grad(y, leaves, self.grad_y, allow_unused=True)
                del y

    def peak_megabytes(self) -> float | None:
        """Weights and input included. Another engine's memory is not seen."""
        if self.rival.way == "openvino":
            return None
        resident = sum(tensor.nbytes for tensor in (self.x, *self.module.parameters()))
        return (resident + meters.peak_bytes(self.run, self.x.device)) / 1e6

    def kept_ratio(self) -> float | None:
        """The activations that a lone layer keeps for its backward pass, over its input's size."""
        if not self.x.requires_grad:
            return None
        with self.rival.context():
            kept = meters.kept_bytes(self.forward, self.module.parameters())
        return kept / (self.x.numel() * self.dtype.itemsize)


@dataclass
class Measurement:
    milliseconds: float  # the median turn
    peak_megabytes: float | None
    kept_ratio: float | None
    parameters: int = 0
    macs: int | None = None  # of one image's forward pass


class Result(NamedTuple):
    case: Case
    floor_milliseconds: float | None
    rivals: dict[str, Measurement]  # without those that would not fit the limits


def take_turns(entrants: dict[str, Workload], seconds_each: float) -> dict[str, float]:
    """Each one's median seconds for a call. In turns, a change in the machine's speed touches them all."""
    turns: dict[str, list[float]] = {name: [] for name in entrants}
    calls, spent = dict.fromkeys(entrants, 1), dict.fromkeys(entrants, 0.0)
    has_engine = any(workload.rival.way == "openvino" for workload in entrants.values())
    while waiting := [name for name in turns if len(turns[name]) < MIN_ROUNDS or spent[name] < seconds_each]:
        for name in waiting:
            time.sleep(REST_SECONDS * has_engine)
            _, elapsed = timed(functools.partial(entrants[name].run, calls[name]), entrants[name].x.device)
            turns[name].append(elapsed / calls[name])
            spent[name] += elapsed
            calls[name] = math.ceil(TURN_SECONDS / min(turns[name]))
    return {name: statistics.median(times) for name, times in turns.items()}


class Runner:
    """Give it cases from small to large: it judges from the earlier ones whether a rival will fit."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seconds: float, limit: float) -> None:
        self.device, self.dtype = device, dtype
        self.seconds_per_rival, self.seconds_per_call = seconds, limit
        # This is also the warm-up: new threads can share one core for their first second or two.
        floats = dtype if dtype.is_floating_point else torch.float32
        self.product_rate = meters.product_rate(device, floats, min(10 * seconds, 3))
        if device.type == "cpu" and dtype != torch.float32:  # the kernel widens, and a CPU may emulate halves
            self.product_rate = max(self.product_rate, meters.product_rate(device, torch.float32, seconds))
        self.results: list[Result] = []
        self.met_landmarks = False  # past the size below which it is exact
        self.megabytes = meters.usable_bytes(device) / 1e6

    def measure(self, case: Case, names: list[str]) -> Result:
        torch.manual_seed(0)
        if any(name.endswith("-compiled") for name in names):
            torch.compiler.reset()  # past its recompile limit, a compiled rival would silently run eagerly
        entrants: dict[str, Workload] = {}
        macs = {}
        for name in names:
            rival = find_rival(name)
            macs[name] = case.macs(rival)
            held = sum(workload.x.nbytes for workload in entrants.values()) / 1e6
            if not self._fits(case, name, macs[name], self.megabytes - held):
                continue
            try:
                workload = Workload(case, rival, self.device, self.dtype)
                with record_landmarks() as record:
                    workload.run()  # compiles, and warms up
                self.met_landmarks |= bool(record.calls)
                entrants[name] = workload
            except torch.OutOfMemoryError:
                continue
            except InputError:
                raise
            except (RuntimeError, ValueError, AssertionError) as error:  # such as batch norm on one value
                raise InputError(f"{case.subject.name} with {name} fails ({case}): {error}") from None
        floor = case.product_macs()
        result = Result(case, floor and 1e3 * floor / self.product_rate, {})
        for name, seconds in take_turns(entrants, self.seconds_per_rival).items():
            workload = entrants[name]
            parameters = sum(parameter.numel() for parameter in workload.module.parameters())
            memory = workload.peak_megabytes(), workload.kept_ratio()
            result.rivals[name] = Measurement(1e3 * seconds, *memory, parameters, macs[name])
        self.results.append(result)
        return result

    def _fits(self, case: Case, name: str, macs: int | None, megabytes: float) -> bool:
        """Whether some earlier case, scaled up, stays inside the limits. With none, the rival gets a try."""
        matrix_megabytes = 4e-6 * case.batch * case.subject.heads * case.tokens**2
        if name == "softmax-matrix" and 3 * matrix_megabytes > megabytes:  # it holds up to three
            return False
        verdicts = []
        for earlier, _, rivals in self.results:
            is_alike = name in rivals and (earlier.subject, earlier.mode) == (case.subject, case.mode)
            if is_alike and earlier.batch <= case.batch and earlier.tokens <= case.tokens:
                known, longer = rivals[name], case.tokens / earlier.tokens
                growth = longer * case.batch / earlier.batch
                costlier = max(macs / known.macs / longer, 1) if macs and known.macs else 1  # for each token
                seconds = known.milliseconds / 1e3 * growth * costlier
                size = (known.peak_megabytes or 0) * growth * (longer if name == "softmax-matrix" else 1)
                verdicts.append(seconds <= self.seconds_per_call and size <= megabytes)
        return not verdicts or any(verdicts)

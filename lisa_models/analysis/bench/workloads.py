"""What is timed, a subject under each rival attention, and the runner in which the rivals take turns."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lisa_models.analysis.bench import engine, meters
from lisa_models.analysis.bench.subjects import Layer, Subject, open_subject
from lisa_models.analysis.counts import Counts, count, count_model
from lisa_models.errors import InputError
from lisa_models.inference.optimize import optimize
from lisa_models.layers.registry import attention_class, attention_names
from lisa_models.loading.names import recorded_name
from lisa_models.ops import record_landmarks
from lisa_models.ops.dispatch import use_backend

AS_IS = "as-is"
USUAL_RIVALS = ("lisa", "lisa-portable", "flatten", "softmax", "softmax-matrix")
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
    if (base := family(name)) not in (AS_IS, *attention_names()):
        raise InputError(
            f"--rival {name!r} is not available; choose from {', '.join(attention_names())}, {AS_IS}, any of "
            f"them with -{', -'.join(WAYS)}; softmax-matrix or all. For your own, add --import MODULE"
        )
    if base != AS_IS:
        attention_class(base)  # an entry point's options are known only once it is loaded
    return Rival(None if base == AS_IS else base, name[len(base) + 1 :])


def family(rival: str) -> str:
    """Its name without the way in which it is run."""
    base, _, way = rival.rpartition("-")
    return base if way in WAYS or rival == "softmax-matrix" else rival


@dataclass(frozen=True)
class Case:
    """`subject` is a key of LAYERS, a model's name or a folder, and `size` is in pixels."""

    subject: str
    mode: str
    batch: int
    size: tuple[int, int]
    options: dict[str, Any] = field(default_factory=dict)
    picture: Path | None = None  # the input, for which a model has its trained weights

    @functools.cached_property
    def host(self) -> Subject:
        return open_subject(self.subject, self.options, self.picture)

    @property
    def label(self) -> str:
        """The subject, for results that may be shared. A folder keeps only its last name."""
        return recorded_name(self.subject)

    @property
    def tokens(self) -> int:
        """For a model, those of its first attention."""
        return self.host.tokens(self.size)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What follows the input in a call."""
        return (self.host.grid(self.size),) if self.host.is_layer else ()

    def build(self, rival: Rival, is_timed: bool = True) -> nn.Module:
        try:
            return (self.host.build_to_time if is_timed else self.host.build)(rival.attention, self.size)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.subject} with {rival.attention or AS_IS}: {error}") from None

    def is_optimized(self, rival: Rival, device: torch.device, dtype: torch.dtype) -> bool:
        is_inference = device.type == "cpu" and self.mode == "forward" and not self.host.is_layer
        return is_inference and dtype != torch.float16 and rival.way not in ("eager", "compiled", "openvino")

    def check(self, rival: Rival, device: torch.device, dtype: torch.dtype) -> None:
        """Refuses what cannot work. The model is built, but without weights."""
        self.counts(rival)
        if rival.way == "openvino":
            if self.mode != "forward" or device.type != "cpu":
                raise InputError("OpenVINO runs forward passes on a CPU. Give --mode forward --device cpu")
            if "landmark" in str(rival.attention or self.host.own_attention):
                raise InputError("OpenVINO's converter makes landmark attention exact. Give softmax-openvino")
            engine.import_openvino()
        elif dtype == torch.int8 and not self.is_optimized(rival, device, dtype):
            raise InputError(
                "int8 is for a whole model's forward pass on a CPU, and neither -eager nor -compiled. "
                "Give --subject MODEL --mode forward"
            )

    def counts(self, rival: Rival) -> Counts | None:
        """For one image. A layer that needs real data, as a kernel of its own may, cannot be counted."""
        try:
            with torch.device("meta"):
                module = self.build(rival, is_timed=False).eval()
            if not self.host.is_layer:
                return count_model(module)
            return count(module, (1, *self.host.input_shape(self.size)), *self.arguments)
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError):
            return None

    def matrix_megabytes(self) -> float:
        """One fp32 token-by-token matrix for each head."""
        return 4e-6 * self.batch * self.host.heads * self.tokens**2

    def product_macs(self) -> int | None:
        """Multiply-accumulates in a default LiSA layer's projections, gate, summaries and read-outs."""
        if not isinstance(self.host, Layer) or self.host.options:
            return None
        dim, heads = self.host.dim, self.host.heads
        d = dim // heads
        forward = self.batch * (self.tokens * (4 * dim * dim + 6 * dim * d) + heads * d**3)
        return forward if self.mode == "forward" else 3 * forward


class Workload:
    """One call is a forward pass, or a forward and a backward pass.

    A whole model's forward pass on a CPU is `optimize`d, unless its rival names another way. Otherwise half
    precision is used as people use it: cast weights for inference, and autocast for training.
    """

    def __init__(self, case: Case, rival: Rival, device: torch.device, dtype: torch.dtype) -> None:
        self.case, self.rival, self.device, self.arguments = case, rival, device, case.arguments
        training = case.mode == "train"
        self.autocast_dtype = dtype if training and dtype != torch.float32 else None
        with device:
            self.module = case.build(rival).train(training)
        self.runner: Callable[..., Tensor] = self.module
        if case.is_optimized(rival, device, dtype):
            self.runner = optimize(self.module, next(name for name in DTYPES if DTYPES[name] == dtype))
        elif rival.way == "openvino":
            shape = (case.batch, *case.host.input_shape(case.size))
            self.runner = engine.in_openvino(self.module, shape, self.arguments, dtype)
        self.stored = dtype if self.runner is self.module and not training else torch.float32
        if self.stored == torch.int8:
            raise InputError(f"{case.subject} has no layer that int8 applies to. Choose another --dtype")
        if self.stored != torch.float32:  # a needless cast would still make a complex buffer real
            self.module.to(self.stored)
        if rival.way == "compiled":  # freezing packs the weights
            self.runner = torch.compile(self.module, dynamic=False, options={"freezing": not training})
        self.grad_y: Tensor | None = None

    def new_input(self) -> Tensor:
        case = self.case
        x = case.host.new_input(case.batch, case.size).to(self.device)
        return x.to(self.stored).requires_grad_(case.mode == "train" and case.host.is_layer)

    def forward(self, x: Tensor) -> Tensor:
        arguments = (x, *self.arguments)
        if self.autocast_dtype is None:
            return self.runner(*arguments)
        with torch.autocast(self.device.type, self.autocast_dtype):
            return self.runner(*arguments)

    def run(self, x: Tensor, calls: int = 1) -> None:
        training = self.case.mode == "train"
        leaves = [leaf for leaf in (x, *self.module.parameters()) if leaf.requires_grad]
        with self.rival.context(), torch.set_grad_enabled(training):
            for _ in range(calls):
                y = self.forward(x)
                if training:
                    if self.grad_y is None:
                        self.grad_y = torch.randn_like(y)
                    torch.autograd.grad(y, leaves, self.grad_y, allow_unused=True)
                del y


@dataclass
class Measurement:
    milliseconds: float  # the median turn
    peak_megabytes: float | None  # weights and input included; none for another engine
    kept_ratio: float | None  # activations kept for the backward pass, over the input's size
    parameters: int = 0
    macs: int | None = None  # of one image's forward pass


@dataclass
class Result:
    """A rival that would not fit the limits has no measurement."""

    case: Case
    floor_milliseconds: float | None
    rivals: dict[str, Measurement] = field(default_factory=dict)


def take_turns(entrants: dict[str, Workload], x: Tensor, seconds_each: float) -> dict[str, float]:
    """Each one's median seconds for a call. In turns, a change in the machine's speed touches them all."""
    turns: dict[str, list[float]] = {name: [] for name in entrants}
    calls, spent = dict.fromkeys(entrants, 1), dict.fromkeys(entrants, 0.0)
    inputs = {name: x.to(workload.stored) for name, workload in entrants.items()}
    has_engine = any(workload.rival.way == "openvino" for workload in entrants.values())
    while waiting := [
        name for name in entrants if len(turns[name]) < MIN_ROUNDS or spent[name] < seconds_each
    ]:
        for name in waiting:
            time.sleep(REST_SECONDS * has_engine)
            turn = functools.partial(entrants[name].run, inputs[name], calls[name])
            elapsed = meters.seconds(turn, x.device)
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
        rivals = {name: find_rival(name) for name in names}
        if any(rival.way == "compiled" for rival in rivals.values()):
            torch.compiler.reset()  # past its recompile limit, a compiled rival would silently run eagerly
        entrants, macs, x = {}, {}, None
        for name, rival in rivals.items():
            macs[name] = counts.macs if (counts := case.counts(rival)) else None
            if not self._fits(case, name, macs[name]):
                continue
            try:
                workload = Workload(case, rival, self.device, self.dtype)
                x = workload.new_input() if x is None else x
                with record_landmarks() as record:
                    workload.run(x.to(workload.stored))  # compiles, and warms up
                self.met_landmarks |= bool(record.calls) and case.picture is None
                entrants[name] = workload
            except torch.OutOfMemoryError:
                continue
            except InputError:
                raise
            except (RuntimeError, ValueError, AssertionError) as error:  # such as batch norm on one value
                where = f"{case.mode}, batch {case.batch}, {case.size[0]}x{case.size[1]}"
                raise InputError(f"{case.subject} with {name} fails ({where}): {error}") from None
        floor = case.product_macs()
        result = Result(case, None if floor is None else 1e3 * floor / self.product_rate)
        if x is not None:
            for name, seconds in take_turns(entrants, x, self.seconds_per_rival).items():
                parameters = sum(parameter.numel() for parameter in entrants[name].module.parameters())
                result.rivals[name] = Measurement(
                    1e3 * seconds, *self._memory(entrants[name], x), parameters, macs[name]
                )
        self.results.append(result)
        return result

    def _memory(self, workload: Workload, x: torch.Tensor) -> tuple[float | None, float | None]:
        if workload.rival.way == "openvino":
            return None, None
        parameters, x = list(workload.module.parameters()), x.to(workload.stored)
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
                    (known.milliseconds / 1e3 * time_growth, (known.peak_megabytes or 0) * memory_growth)
                )
        return not estimates or any(
            seconds <= self.seconds_per_call and size <= self.megabytes for seconds, size in estimates
        )

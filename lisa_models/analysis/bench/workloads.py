"""What is timed: a subject (a layer or a whole model) under each rival attention."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lisa_models.analysis.bench.subjects import Layer, Subject, open_subject
from lisa_models.analysis.counts import Counts, count, count_model
from lisa_models.errors import InputError
from lisa_models.layers.registry import attention_class, attention_names
from lisa_models.ops.dispatch import use_backend


class Rival(NamedTuple):
    attention: str | None  # None leaves the subject as it is
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    compiled: bool = False


AS_IS = "as-is"
# The usual ones. `find_rival` knows the rest.
RIVALS = {
    "lisa": Rival("lisa"),
    "lisa-compiled": Rival("lisa", compiled=True),
    "lisa-portable": Rival("lisa", lambda: use_backend("portable")),
    "flatten": Rival("flatten"),
    "flatten-compiled": Rival("flatten", compiled=True),
    "softmax": Rival("softmax"),
    "softmax-matrix": Rival("softmax", lambda: sdpa_kernel(SDPBackend.MATH)),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MODES = ("forward", "train")


def find_rival(name: str) -> Rival:
    if name in RIVALS:
        return RIVALS[name]
    if (base := family(name)) not in (AS_IS, *attention_names()):
        raise InputError(
            f"--rival {name!r} is not available; choose from {', '.join(attention_names())}, {AS_IS}, any of "
            "them with -compiled or -portable, softmax-matrix or all. For your own, add --import MODULE"
        )
    if base != AS_IS:
        attention_class(base)  # an entry point's options are known only once it is loaded
    context = RIVALS["lisa-portable"].context if name.endswith("-portable") else contextlib.nullcontext
    return Rival(None if base == AS_IS else base, context, compiled=name.endswith("-compiled"))


def family(rival: str) -> str:
    """Its name without the way in which it is run."""
    base, _, way = rival.rpartition("-")
    return base if way in ("compiled", "portable") or rival == "softmax-matrix" else rival


@dataclass(frozen=True)
class Case:
    """`subject` is a key of LAYERS, a model's name or a folder, and `size` is in pixels."""

    subject: str
    mode: str
    batch: int
    size: tuple[int, int]
    options: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def host(self) -> Subject:
        return open_subject(self.subject, self.options)

    @property
    def tokens(self) -> int:
        """For a model, those of its first attention."""
        return self.host.tokens(self.size)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What follows the input in a call."""
        return (self.host.grid(self.size),) if self.host.is_layer else ()

    def build(self, rival: Rival) -> nn.Module:
        try:
            return self.host.build(rival.attention, self.size)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.subject} with {rival.attention or AS_IS}: {error}") from None

    def counts(self, rival: Rival) -> Counts | None:
        """For one image. A layer that needs real data, as a kernel of its own may, cannot be counted."""
        try:
            with torch.device("meta"):
                module = self.build(rival).eval()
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

    Half precision is used as people use it: cast weights for inference, and autocast for training.
    """

    def __init__(self, case: Case, rival: Rival, device: torch.device, dtype: torch.dtype) -> None:
        self.case, self.rival, self.device, self.arguments = case, rival, device, case.arguments
        training = case.mode == "train"
        self.autocast_dtype = dtype if training and dtype != torch.float32 else None
        self.stored = torch.float32 if training else dtype
        with device:
            self.module = case.build(rival).train(training)
        if self.stored != torch.float32:  # a needless cast would still make a complex buffer real
            self.module.to(self.stored)
        self.runner = torch.compile(self.module, dynamic=False) if rival.compiled else self.module
        self.grad_y: Tensor | None = None

    def new_input(self) -> Tensor:
        case = self.case
        x = torch.randn(case.batch, *case.host.input_shape(case.size), device=self.device, dtype=self.stored)
        return x.requires_grad_(case.mode == "train" and case.host.is_layer)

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

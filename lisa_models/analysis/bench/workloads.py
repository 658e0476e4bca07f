"""What is timed: a subject (a layer or a whole model) under each rival attention."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lisa_models.layers.flatten import FLattenAttention
from lisa_models.layers.lisa import LiSAAttention
from lisa_models.layers.softmax import SoftmaxAttention
from lisa_models.ops.backends import use_backend


class LayerShape(NamedTuple):
    dim: int
    heads: int
    prefix: int
    stride: int  # pixels per token


class Rival(NamedTuple):
    attention: str
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    compiled: bool = False


LAYERS = {"deit-layer": LayerShape(192, 3, 1, 16), "pvt-layer": LayerShape(64, 2, 0, 4)}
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


@dataclass(frozen=True)
class Case:
    """`subject` is a key of LAYERS or a model's name, and `size` is in pixels."""

    subject: str
    mode: str
    batch: int
    size: tuple[int, int]

    @property
    def grid(self) -> tuple[int, int]:
        """For a model, the grid of its first attention."""
        stride = self._first_layer.stride
        return self.size[0] // stride, self.size[1] // stride

    @property
    def tokens(self) -> int:
        return self._first_layer.prefix + self.grid[0] * self.grid[1]

    @property
    def _first_layer(self) -> LayerShape:
        plain = self.subject.startswith(("deit-layer", "lisa_deit", "lisa_vit"))
        return LAYERS["deit-layer" if plain else "pvt-layer"]

    def matrix_megabytes(self) -> float:
        """One fp32 token-by-token matrix for each head. A pyramid's softmax hosts never form it."""
        if self.subject not in LAYERS and self._first_layer is not LAYERS["deit-layer"]:
            return 0
        return 4e-6 * self.batch * self._first_layer.heads * self.tokens**2

    def product_macs(self) -> int | None:
        """Multiply-accumulates in a LiSA layer's projections, gate, summaries and read-outs."""
        if self.subject not in LAYERS:
            return None
        dim, heads, _, _ = LAYERS[self.subject]
        d = dim // heads
        forward = self.batch * (self.tokens * (4 * dim * dim + 6 * dim * d) + heads * d**3)
        return forward if self.mode == "forward" else 3 * forward


class Workload:
    """One call is a forward pass, or a forward and a backward pass.

    Half precision is used as people use it: cast weights for inference, and autocast for training.
    """

    def __init__(self, case: Case, rival: Rival, device: torch.device, dtype: torch.dtype) -> None:
        self.case, self.rival, self.device = case, rival, device
        training = case.mode == "train"
        self.autocast_dtype = dtype if training and dtype != torch.float32 else None
        stored = torch.float32 if training else dtype
        with device:
            self.module = _build(case, rival.attention).to(stored).train(training)
        self.runner = torch.compile(self.module, dynamic=False) if rival.compiled else self.module
        self.grad_y: Tensor | None = None

    def new_input(self) -> Tensor:
        case, dtype = self.case, next(self.module.parameters()).dtype
        if case.subject not in LAYERS:
            return torch.randn(case.batch, 3, *case.size, device=self.device, dtype=dtype)
        shape = (case.batch, case.tokens, LAYERS[case.subject].dim)
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=case.mode == "train")

    def forward(self, x: Tensor) -> Tensor:
        arguments = (x, self.case.grid) if self.case.subject in LAYERS else (x,)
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
                    torch.autograd.grad(y, leaves, self.grad_y)
                del y


def _build(case: Case, attention: str) -> nn.Module:
    if case.subject not in LAYERS:
        return timm.create_model(case.subject, attention=attention, img_size=case.size)
    dim, heads, prefix, _ = LAYERS[case.subject]
    if attention == "softmax":
        return SoftmaxAttention(dim, heads)
    return (LiSAAttention if attention == "lisa" else FLattenAttention)(dim, heads, case.grid, prefix)

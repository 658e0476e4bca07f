"""A trained segmentor, or a detector's backbone and neck, as a plain module from pictures to tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from mmseg.models.utils import wrappers
from timm.layers import to_2tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lisa_models.layers.agent import cell_averages
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.mm.runs import Run, kind_of
from lisa_models.models.blocks import padding_to
from lisa_models.ops.torch_internals import is_exported

DEFAULT_SIZE = (512, 512)
USUAL_STRIDE = 32  # of a backbone that is not ours


def exportable(run: Run) -> "Exportable":
    return (Segmentor if run.toolbox == "mmseg" else DetectorFeatures)(run).eval()


class Exportable(nn.Module):
    """Takes normalised pictures, and pads them at the bottom and the right as the toolbox does in a test."""

    outputs: list[str]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.preprocessor = run, run.model.data_preprocessor
        self.load, steps = run.test_steps()
        self.steps = [step for step in steps if not kind_of(step).startswith(("LoadAnnotations", "Pack"))]
        backbone = run.model.backbone
        is_ours = isinstance(backbone, LiSABackbone)
        self.stride = backbone.model.feature_info[-1]["reduction"] if is_ours else USUAL_STRIDE
        self.smallest_side = 2 * self.stride  # since a neck may halve the coarsest map
        self.multiple = 1
        self.least: tuple[int, ...] = (0, 0)  # a config sets this or the multiple

    def facts(self, size: tuple[int, int] | None) -> dict[str, Any]:
        """The file's metadata. As in timm, the mean and std are for pixels from 0 to 1."""
        given = self.preprocessor
        mean, std = (getattr(given, name, torch.tensor(none)) for name, none in (("mean", 0), ("std", 1)))
        swaps = getattr(given, "channel_conversion", False) or getattr(given, "_channel_conversion", False)
        preprocessing = {
            "input_size": (3, *(size or getattr(given, "size", None) or DEFAULT_SIZE)),
            "mean": (mean.flatten().expand(3) / 255).tolist(),
            "std": (std.flatten().expand(3) / 255).tolist(),
        }
        if pixel_range := self.load.get("pixel_range"):
            preprocessing["pixel_range"] = pixel_range
        return {
            "architecture": self.run.config.model.backbone.get("model_name", type(self.run.model).__name__),
            "preprocessing": preprocessing,
            "channel_order": "RGB" if swaps else "BGR",  # pipelines load BGR
            "pipeline": self.steps,
            "class_names": self.run.classes,
            "palette": self.run.palette,
            "license": None,
        }

    def _padded(self, images: Tensor, value: float) -> Tensor:
        down, across = (
            torch.sym_max(least - side, 0) if least else padding_to(side, self.multiple)
            for side, least in zip(images.shape[2:], self.least, strict=True)
        )
        return F.pad(images, (0, across, 0, down), value=value)  # type: ignore[arg-type]  # it takes SymInt


class Segmentor(Exportable):
    """Gives logits at the picture's size, from one pass over the whole of it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.model, self.outputs = run.model, ["logits"]
        padding = getattr(self.preprocessor, "test_cfg", None) or {}
        # Where the pipeline resizes to a multiple, the model has never been given a partial patch.
        divisors = [step["size_divisor"] for step in (padding, *self.steps) if step.get("size_divisor")]
        self.multiple, self.least = max(divisors, default=1), tuple(padding.get("size") or self.least)

    def forward(self, images: Tensor) -> Tensor:
        padded = self._padded(images, self.preprocessor.pad_val)
        sides = padded.shape[2:]
        with _keeping_sizes_free():
            logits = self.model.encode_decode(padded, [{"img_shape": sides, "ori_shape": sides}])
        return logits.narrow(2, 0, images.shape[2]).narrow(3, 0, images.shape[3])

    def facts(self, size: tuple[int, int] | None) -> dict[str, Any]:
        facts = super().facts(size)
        if self.model.out_channels == 1:
            facts["threshold"] = self.model.decode_head.threshold
        if self.model.test_cfg.get("mode") == "slide":
            window, step = ("x".join(map(str, self.model.test_cfg[key])) for key in ("crop_size", "stride"))
            facts["left_out"] = (
                f"the sliding window ({window}, in steps of {step}). The file sees its whole input at once"
            )
        return facts


class DetectorFeatures(Exportable):
    """Gives the maps that the detector's heads read, the finest first."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.backbone, self.neck = run.model.backbone, getattr(run.model, "neck", None) or nn.Identity()
        self.multiple = getattr(self.preprocessor, "pad_size_divisor", 1)
        side = 8 * math.lcm(self.stride, self.multiple)  # so that every level divides it
        with torch.no_grad():
            self.strides = [side / level.shape[2] for level in self(torch.zeros(1, 3, side, side))]
        self.outputs = [f"level{index}" for index in range(len(self.strides))]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.neck(self.backbone(self._padded(images, self.preprocessor.pad_value))))

    def facts(self, size: tuple[int, int] | None) -> dict[str, Any]:
        inside = ("data_preprocessor", "backbone", "neck")
        rest = ", ".join(name for name, _ in self.run.model.named_children() if name not in inside)
        left_out = (
            f"all that follows the neck ({rest}). The file gives feature maps, and no boxes, scores or masks"
        )
        return super().facts(size) | {"strides": self.strides, "left_out": left_out}


@contextmanager
def _keeping_sizes_free() -> Iterator[None]:
    """mmseg's resizing calls `int` on sizes, and ONNX has no adaptive pooling: each would fix the size."""
    if not is_exported():
        yield
        return
    with patch.object(wrappers, "int", torch.sym_int, create=True), _PoolingByProducts():
        yield


class _PoolingByProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.adaptive_avg_pool2d:
            return function(*args, **(kwargs or {}))
        x, (rows, columns) = args[0], to_2tuple(args[1])
        return cell_averages(x.shape[2], rows, x) @ (x @ cell_averages(x.shape[3], columns, x).T)

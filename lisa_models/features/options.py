"""What the user asks of an extraction, checked before any model is opened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import torch

from lisa_models.errors import InputError
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.pictures.pixel_range import OPTION, checked_pixel_range

MAX_PATCHES = 2**17
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ATTENTIONS = ("landmark", "softmax")
_LANDMARK_OPTIONS = [option.name for option in fields(LandmarkOptions)]


@dataclass(frozen=True)
class Options:
    attention: str | None = None
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    layers: Sequence[int] = (-1,)
    dtype: str = "fp32"
    img_size: Sequence[int] | None = None  # height, width
    scale: float | None = None
    tile: int | None = None
    overlap: int | None = None
    max_patches: int = MAX_PATCHES
    pixel_range: Sequence[float] | None = None
    are_flags: bool = False  # whether they came from the command line

    def __post_init__(self) -> None:
        checked_pixel_range(self.pixel_range)
        self._require("attention", self.attention in (None, *ATTENTIONS), " or ".join(ATTENTIONS))
        self._require("dtype", self.dtype in DTYPES, f"one of {', '.join(DTYPES)}")
        self._require("layers", _are_whole(self.layers), "one or more whole numbers")
        self._require("max_patches", _are_whole([self.max_patches], 1), "a whole number above 0")
        if self.img_size is not None:
            is_pair = _are_whole(self.img_size, 1) and len(self.img_size) == 2
            self._require("img_size", is_pair, "a side, or a height and a width, in pixels")
        if self.scale is not None:
            is_positive = isinstance(self.scale, Real) and 0 < float(self.scale) < math.inf
            self._require("scale", is_positive, "a number above 0, such as 0.5")
            if self.img_size is not None:
                raise InputError(f"give {self.named('img_size')} or {self.named('scale')}, not both.")
        if self.tile is not None:
            self._require("tile", _are_whole([self.tile], 1), "a side in pixels")
        if self.overlap is not None:
            if self.tile is None:
                raise InputError(f"{self.named('overlap')} is for tiles. Give {self.named('tile')} too.")
            fits = _are_whole([self.overlap], 0) and 2 * self.overlap <= self.tile
            self._require("overlap", fits, f"0 to {self.tile // 2} pixels, which is half a tile")
        if gone := self.model_kwargs.keys() & {"landmarks", "window"}:
            raise InputError(
                f"landmark attention no longer has {gone.pop()}. Give {self.named('tolerance')}."
            )
        try:
            LandmarkOptions(**self.landmark_options)
        except (TypeError, ValueError) as error:
            raise InputError(f"{error}.") from None
        if self.landmark_options and self.attention == "softmax":
            raise InputError(
                f"{min(self.landmark_options)} is for landmark attention, and softmax takes none."
            )

    @property
    def landmark_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.model_kwargs.items() if name in _LANDMARK_OPTIONS}

    @property
    def constructor_options(self) -> dict[str, Any]:
        """For one of timm's models, whose publisher may leave some to the caller."""
        return {name: value for name, value in self.model_kwargs.items() if name not in _LANDMARK_OPTIONS}

    def refuse_constructor_options(self) -> None:
        if self.constructor_options:
            raise InputError(
                f"{self.named('model_kwargs')} takes tolerance and exact_below, and other options only with "
                f"the name of one of timm's own models. Leave out {', '.join(self.constructor_options)}."
            )

    def named(self, option: str, value: object = "") -> str:
        """As the user would write it."""
        return f"--{option.replace('_', '-')} {value}".strip() if self.are_flags else f"{option}={value}"

    @property
    def pixel_range_hint(self) -> str:
        return OPTION if self.are_flags else "pixel_range=({low}, {high})"

    def _require(self, option: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"{self.named(option)} takes {wanted}; not {getattr(self, option)!r}.")


def _are_whole(values: Any, least: float = -math.inf) -> bool:
    return (
        isinstance(values, Sequence)
        and len(values) > 0
        and all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= least for n in values)
    )

"""Everything that decides what a run learns. The defaults suit a few thousand images."""

import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from lisa_models.errors import InputError
from lisa_models.pictures.sizes import Size, compact
from lisa_models.runtime.settings import flag, refuse_changes

DEFAULT_MODEL = "lisa_pvt_tiny"
FINE_TUNING_LR = 2e-4
CONVERTED_LR = 2e-5  # the usual rate wipes out a converted DINOv2 within a few steps
WARMUP_SHARE = 0.1
LABEL_SMOOTHING = 0.1
MAX_GRADIENT_NORM = 1.0


class Augment(StrEnum):
    none = "none"
    light = "light"
    strong = "strong"


@dataclass(frozen=True)
class Recipe:
    """The fields are `lisa train`'s options. `None` leaves a choice to the model or to `init`."""

    data: str
    model: str | None = None
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    init: str | None = None
    img_size: Size | None = None
    epochs: int = 30
    batch_size: int = 64
    lr: float = 5e-4
    weight_decay: float = 0.05
    augment: str = Augment.light.value
    flip: bool = True
    val_share: float = 0.2
    seed: int = 0
    pixel_range: list[float] | None = None

    def __post_init__(self) -> None:
        if self.img_size:  # JSON gives a list
            object.__setattr__(self, "img_size", compact(self.img_size))
        # Comparisons are written so that NaN fails them.
        for name, valid, expected in (
            ("lr", 0 < self.lr < math.inf, "a positive number"),
            ("weight_decay", 0 <= self.weight_decay < math.inf, "zero or a positive number"),
            ("val_share", 0 < self.val_share < 1, "a number between 0 and 1"),
        ):
            if not valid:
                raise InputError(f"{flag(name)} is {getattr(self, name)}; give {expected}.")

    @classmethod
    def from_options(cls, options: dict[str, Any], init_is_converted: bool = False) -> "Recipe":
        init_lr = CONVERTED_LR if init_is_converted else FINE_TUNING_LR
        defaults: dict[str, Any] = {"lr": init_lr} if "init" in options else {"model": DEFAULT_MODEL}
        return cls(**defaults | options)

    def resumed_with(self, options: dict[str, Any]) -> "Recipe":
        """Options may be repeated or left out, and folders may have moved. Nothing else may change."""
        saved = asdict(self)
        options = options | {"model_kwargs": self.model_kwargs | options.get("model_kwargs", {})}
        movable = {"data", "init"} if self.init else {"data"}
        if not self.pixel_range and options.get("pixel_range") == [0, 65535]:  # how 16 bits were read without
            movable.add("pixel_range")
        settled = {name: value for name, value in options.items() if name not in movable}
        refuse_changes("this run", saved, settled, as_flags=True)
        return Recipe(**saved | options)

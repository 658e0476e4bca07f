"""What a conversion was asked to do."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lisa_models.errors import InputError

MAX_ADDED_SIZE = 2048
_MAY_CHANGE = ("minutes", "batch_size", "teacher", "images")  # the last two are held to their content instead


@dataclass(frozen=True)
class Plan:
    teacher: str
    images: str
    img_size: list[int] = field(default_factory=list)  # empty for the teacher's own
    minutes: float = 60.0
    attention: str = "lisa"
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    batch_size: int | None = None
    lr: float = 1e-4
    val_share: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("minutes", "lr"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"--{name} must be above 0, not {getattr(self, name)}.")
        if not 0 < self.val_share <= 0.5:
            raise InputError(f"--val-share must be above 0 and at most 0.5, not {self.val_share}.")

    def resumed_with(self, options: dict[str, Any]) -> "Plan":
        for name, value in options.items():
            if name not in _MAY_CHANGE and value != getattr(self, name):
                raise InputError(
                    f"this conversion began with --{name.replace('_', '-')} {getattr(self, name)}, "
                    f"not {value}. Leave that option out, or choose another --output."
                )
        return replace(self, **options)

    def size_cycle(self) -> list[int]:
        """The image side of each step in turn. A lone size gives a quarter of its steps to larger ones."""
        if len(self.img_size) > 1:
            return self.img_size
        size = self.img_size[0]
        return [size * k if size * k <= MAX_ADDED_SIZE else size for k in (1, 1, 2, 1, 1, 1, 3, 1)]


def check_sizes(sizes: list[int], patch: int) -> None:
    for size in sizes:
        if size % patch:
            below = size // patch * patch
            nearest = f"{below} or {below + patch}" if below else str(patch)
            raise InputError(
                f"the teacher's patch of {patch} does not divide --img-size {size}. Use {nearest}."
            )

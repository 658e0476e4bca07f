"""What a conversion was asked to do."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lisa_models.convert.method import FOR_PYRAMIDS, FOR_VITS, Method
from lisa_models.errors import InputError
from lisa_models.pictures.sizes import Size, by_area, compact, scaled, sides, size_text
from lisa_models.runtime.settings import refuse_changes

MAX_ADDED_SIZE = 2048
DENSE_SIZES = (512, (800, 1344))  # the usual crop of a segmentor, and the usual input of a detector
PYRAMID_CYCLE = 96
GENTLE_LR = 2e-5  # for a student that starts near its teacher, which the usual rate leaves worse off
# The last two are held to their content instead.
_MAY_CHANGE = ("minutes", "steps", "batch_size", "teacher", "images")
_OF_THE_MODEL = ("attention", "model_kwargs", "blocks")


@dataclass(frozen=True)
class Plan:
    teacher: str
    images: str | None = None
    img_size: list[Size] = field(default_factory=list)  # empty for the teacher's own
    minutes: float = 60.0
    steps: int | None = None  # in place of `minutes`
    attention: str = "lisa"
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    blocks: list[int] | None = None
    batch_size: int | None = None
    lr: float = 1e-4
    val_share: float = 0.05
    seed: int = 0
    pixel_range: list[float] | None = None
    own_scale: bool = False
    is_pyramid: bool = False  # the teacher decides it

    def __post_init__(self) -> None:
        object.__setattr__(self, "img_size", [compact(size) for size in self.img_size])  # JSON gives lists
        if not 0 <= self.minutes < math.inf:
            raise InputError(f"--minutes must be above 0, or 0 for no fitting; not {self.minutes}.")
        for name, least in (("steps", 1), ("batch_size", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least):
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")
        if not 0 < self.lr < math.inf:
            raise InputError(f"--lr must be above 0, not {self.lr}.")
        if not 0 < self.val_share <= 0.5:
            raise InputError(f"--val-share must be above 0 and at most 0.5, not {self.val_share}.")

    @property
    def has_budget(self) -> bool:
        return bool(self.steps or self.minutes)

    @property
    def method(self) -> Method:
        return FOR_PYRAMIDS if self.is_pyramid else FOR_VITS

    def resumed_with(self, options: dict[str, Any], has_begun: bool) -> "Plan":
        """Until fitting has begun, only the model is settled."""
        used, other = ("minutes", "steps") if self.steps is None else ("steps", "minutes")
        if has_begun and other in options:
            raise InputError(f"this conversion counts {used}. Give --{used}, not --{other}.")
        settled = options.keys() - _MAY_CHANGE if has_begun else options.keys() & _OF_THE_MODEL
        refuse_changes(
            "this conversion", vars(self), {name: options[name] for name in sorted(settled)}, as_flags=True
        )
        steps = None if "minutes" in options else self.steps
        return replace(replace(self, steps=steps), **options)

    def size_cycle(self) -> list[Size]:
        """The image size of each step in turn. A lone size shares its steps with larger ones."""
        if len(self.img_size) > 1:
            return self.img_size
        size = self.img_size[0]
        if self.is_pyramid:  # these steps cost more than the others, so they are few
            crop, whole = dense_sizes(size)
            return [{3: crop, 19: whole, 35: crop, 67: crop}.get(step, size) for step in range(PYRAMID_CYCLE)]
        return [
            scaled(size, k) if k * max(sides(size)) <= MAX_ADDED_SIZE else size
            for k in (1, 1, 2, 1, 1, 1, 3, 1)
        ]


def dense_sizes(own: Size) -> list[Size]:
    """Those at which a pyramid is used. They shrink with a model for pictures of under 224 pixels."""
    factor = min(1, max(sides(own)) / 224)
    return [compact([32 * math.ceil(factor * side / 32) for side in sides(size)]) for size in DENSE_SIZES]


def own_size(preprocessing: dict[str, Any], patch: int) -> Size:
    return compact([side // patch * patch for side in preprocessing["input_size"][1:]])


def check_sizes(sizes: list[Size], patch: int) -> None:
    for size in sizes:
        if any(side % patch for side in sides(size)):
            below = [max(side // patch, 1) * patch for side in sides(size)]
            above = [math.ceil(side / patch) * patch for side in sides(size)]
            raise InputError(
                f"the teacher's stride of {patch} does not divide --img-size {size_text(size)}. "
                f"Use {' or '.join(map(size_text, by_area([below, above])))}."
            )

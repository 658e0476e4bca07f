"""What a conversion was asked to do, and the numbers by which it fits a ViT or a pyramid."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lisa_models.errors import InputError
from lisa_models.pictures.sizes import MAX_ADDED_SIZE, Size, compact, dense_sizes, scaled, sides
from lisa_models.runtime.settings import refuse_changes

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


@dataclass(frozen=True)
class Method:
    """How a fit differs between a ViT and a pyramid. The defaults are a ViT's, chosen on DINOv2-S."""

    blockwise_share: float = 0.45  # of the budget
    through_mlp: bool = True  # whether the first stage judges a block by its output, or after its attention
    passes_per_step: float = 3  # what a step of the first stage costs, in forward passes through the block
    rotates: bool = True  # SOAP, or else plain Adam
    usual_width: int | None = None  # for which the rates are given: a block twice as wide takes half
    query_key_gain: float = 1  # how much faster queries and keys learn in the first stage than values do
    smallest_crop: float = 0.35  # of the area of the largest one with the input's shape
    patches_per_step: int = 1600  # on a CPU
    checked_batches: int = 4  # at each size
    adds_dense_sizes: bool = False  # to a lone size, in place of its multiples

    def size_cycle(self, sizes: list[Size]) -> list[Size]:
        """The image size of each step in turn. A lone size shares its steps with larger ones."""
        size, *others = sizes
        if others:
            return sizes
        if self.adds_dense_sizes:  # these steps cost more than the others, so they are few
            crop, whole = dense_sizes(size)
            return [{3: crop, 19: whole, 35: crop, 67: crop}.get(step, size) for step in range(PYRAMID_CYCLE)]
        return [
            scaled(size, k) if k * max(sides(size)) <= MAX_ADDED_SIZE else size
            for k in (1, 1, 2, 1, 1, 1, 3, 1)
        ]


FOR_VITS = Method()
# Chosen on Swin-T, where leaving out the MLP fits a block more closely, in under half the time.
FOR_PYRAMIDS = Method(
    blockwise_share=0.55,
    through_mlp=False,
    passes_per_step=1.2,
    rotates=False,
    usual_width=384,
    query_key_gain=3,
    smallest_crop=0.1,
    patches_per_step=400,
    checked_batches=8,
    adds_dense_sizes=True,
)

"""Input sizes, and how many pictures of a size go through a model at once."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from lisa_models.errors import InputError

Size = int | tuple[int, int]  # a square's side, or height and width

MAX_IMAGE_SIDE = 4096  # of a model's input
MAX_ADDED_SIZE = 2048  # of a size that the user did not name
DENSE_SIZES = (512, (800, 1344))  # the usual crop of a segmentor, and the usual input of a detector
MAX_BATCH_SIZE = 64
PIXELS_PER_BATCH = {"cpu": 2**19, "mps": 2**19, "cuda": 2**22}  # only a GPU gains from larger batches


def sides(size: int | Sequence[int]) -> tuple[int, int]:
    """Height and width."""
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def compact(size: int | Sequence[int]) -> Size:
    """The one form in which sizes are saved and compared: a square is its side."""
    height, width = sides(size)
    return height if height == width else (height, width)


def area(size: int | Sequence[int]) -> int:
    height, width = sides(size)
    return height * width


def scaled(size: int | Sequence[int], factor: int) -> Size:
    return compact([side * factor for side in sides(size)])


def by_area(sizes: Iterable[int | Sequence[int]]) -> list[Size]:
    """Each size once, the smallest first."""
    return sorted(set(map(compact, sizes)), key=lambda size: (area(size), sides(size)))


def patch_count(size: int | Sequence[int], patch: int) -> int:
    height, width = sides(size)
    return (height // patch) * (width // patch)


def size_text(size: int | Sequence[int], grouped: bool = False) -> str:
    """As `--img-size` takes it; or, if `grouped`, with a square's thousands set apart."""
    height, width = sides(size)
    return f"{height}x{width}" if height != width else f"{height:,}" if grouped else str(height)


def batch_size_for(size: int | Sequence[int], device_type: str) -> int:
    """For a pass without gradients."""
    return min(max(PIXELS_PER_BATCH[device_type] // area(size), 1), MAX_BATCH_SIZE)


def dense_sizes(own: Size) -> list[Size]:
    """Those at which a pyramid is used. They shrink with a model for pictures of under 224 pixels."""
    factor = min(1, max(sides(own)) / 224)
    return [compact([32 * math.ceil(factor * side / 32) for side in sides(size)]) for size in DENSE_SIZES]


def model_size(preprocessing: dict[str, Any], patch: int) -> Size:
    """The size that a model was made for, in whole patches."""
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

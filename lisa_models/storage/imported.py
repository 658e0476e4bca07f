"""A model from another library, described in our options and tensor names."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lisa_models.errors import InputError

OTHER_ROUTES = "`lisa compare NAME landmark IMAGES` and lisa_models.linearize(model) take more kinds of ViT."


class UnlikeOurViT(InputError):
    """The model may be sound, but only its own library can run it."""


@dataclass(frozen=True)
class Imported:
    options: dict[str, Any]  # for the family's class
    weights: dict[str, Tensor]
    preprocessing: dict[str, Any]
    class_names: list[str] | None
    licence: str | None = None
    multi_label: bool = False
    regression: bool = False
    family: str = "vit"  # as in our models' names
    trained_on: frozenset[str] = frozenset()


def mlp_ratio(width: int, hidden: int) -> float:
    """The ratio that gives `hidden`, although a block rounds its product down."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


def refuse_features(name: str, features: dict[str, object]) -> None:
    """Raise if the teacher has any of these features, each given under its name."""
    if found := [feature for feature, is_present in features.items() if is_present]:
        raise UnlikeOurViT(
            f"{name} uses {' and '.join(found)}, which a converted model cannot take over. "
            "Choose a plain ViT or Swin, such as facebook/dinov2-small or swin_tiny_patch4_window7_224. "
            + OTHER_ROUTES
        )

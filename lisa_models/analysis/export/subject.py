"""What is exported: a module from pictures to named tensors, and what its file must know of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.loading.encoder import patches_of, summary
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import padding_to
from lisa_models.models.folder import preprocessing_of
from lisa_models.storage.folder_config import PROBLEM_TYPES

Size = tuple[int, int]


@dataclass(frozen=True)
class Subject:
    module: nn.Module  # on the CPU, in eval mode
    outputs: dict[str, int]  # each one's name, and its axis of classes or channels
    stride: int  # of the coarsest map, in pixels
    smallest_side: int
    facts: dict[str, Any]  # the file's metadata, whose `preprocessing` has an `input_size`

    @property
    def channels(self) -> int:
        return self.facts["preprocessing"]["input_size"][0]

    @property
    def size(self) -> Size:
        _, height, width = self.facts["preprocessing"]["input_size"]
        return height, width


def subject_of(model: Any, size: Size | None = None, patches: bool = False) -> Subject:
    """One of our models, for its own output or for its patch map. `size` is the one to record and check."""
    if not isinstance(model, Backbone):
        raise InputError(f"a {type(model).__name__} is not one of our models; `lisa list` shows them")
    settings = model.pretrained_cfg
    stride, input_size = model.reductions[-1], (model.in_chans, *(size or model.img_size))
    facts = {
        "architecture": settings["architecture"],
        "preprocessing": preprocessing_of(model, settings) | {"input_size": input_size},
        "class_names": settings.get("label_names") if model.num_classes and not patches else None,
        "license": settings.get("license"),
    }
    if patches:
        outputs = {"patches": -1, "pooled": -1}
        return Subject(PatchMap(model).eval(), outputs, stride, 1, facts | {"strides": [stride]})
    facts |= {kind: True for kind in PROBLEM_TYPES if settings.get(kind)}
    outputs = {"logits" if model.num_classes else "features": -1}
    if not model.global_pool and model.output_fmt == "NCHW":
        outputs = dict.fromkeys(outputs, 1)
    return Subject(model, outputs, stride, model.smallest_side(), facts)


class PatchMap(nn.Module):
    """The last layer as `(batch, rows, columns, C)`, and one vector, both as `lisa features` gives them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        stride = self.model.reductions[-1]
        images = _mirrored(_mirrored(images, 3, stride), 2, stride)
        final = self.model.forward_features(images)
        grid = (images.shape[2] // stride, images.shape[3] // stride)
        return patches_of(self.model, final).unflatten(1, grid), summary(self.model, final)


def _mirrored(images: Tensor, axis: int, multiple: int) -> Tensor:
    """Lengthened to a multiple, as by NumPy's "symmetric" padding."""
    side = images.shape[axis]
    at = torch.arange(side + padding_to(side, multiple))
    at = at - at // (2 * side) * (2 * side)
    return images.index_select(axis, torch.minimum(at, 2 * side - 1 - at))

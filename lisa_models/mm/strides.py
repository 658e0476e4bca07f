"""Whether the neck and the heads are set for the widths and strides of the backbone's maps."""

from typing import Any

from lisa_models.errors import InputError
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.mm.pyramid import CELL_SIDES, SimpleFeaturePyramid


def check_widths(model: Any) -> None:
    """A config has them typed in, so they stay behind when `--cfg-options` names another backbone."""
    backbone, name = getattr(model, "backbone", None), "neck" if hasattr(model, "neck") else "decode_head"
    part: Any = getattr(model, name, None)
    used = getattr(part, "in_channels", None)
    if not (isinstance(backbone, LiSABackbone) and isinstance(used, list | tuple)):
        return
    given = [backbone.out_channels[index] for index in getattr(part, "in_index", ())] or backbone.out_channels
    if list(used) != given:
        raise InputError(
            f"model.{name}.in_channels is {list(used)}, and the backbone's maps are {given} wide. Use a "
            "config for this host, or name the model in the first block of template_own-*.py, which fits any"
        )


def check_strides(model: Any) -> None:
    """mmdet takes a config's strides on trust, and with wrong ones trains on features from elsewhere."""
    backbone, neck = getattr(model, "backbone", None), getattr(model, "neck", None)
    if not (isinstance(backbone, LiSABackbone) and isinstance(neck, SimpleFeaturePyramid)):
        return
    patch = backbone.model.feature_info[backbone.out_indices[-1]]["reduction"]
    true = [patch * side for side in CELL_SIDES]
    for name, part in model.named_modules():
        if hasattr(part, "prior_generator"):
            used = [stride for stride, _ in part.prior_generator.strides]
        else:
            used = list(getattr(part, "featmap_strides", ()))
        if used != true[: len(used)]:
            raise InputError(
                f"model.{name} has the strides {used}, and a patch of {patch} gives {true[: len(used)]}. "
                "Set those, or name the ViT in the first block of template_pretrained-vit.py, which does"
            )

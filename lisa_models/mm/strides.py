"""Whether a detector's heads place the simple pyramid's cells where they lie in the picture."""

from typing import Any

from lisa_models.errors import InputError
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.mm.pyramid import CELL_SIDES, SimpleFeaturePyramid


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

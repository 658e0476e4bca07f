"""LiSA for mmsegmentation and mmdetection. Name this module in a config's `custom_imports`.

The import registers the backbone, datasets, picture reader and input checks, and repairs upstream's faults.
"""

try:
    import mmcv.ops  # noqa: F401
    import mmdet.datasets  # noqa: F401
    import mmseg.datasets  # noqa: F401
except (ImportError, AssertionError) as error:  # mmseg and mmdet assert on mmcv's version
    raise ImportError(
        f"lisa_models.mm needs mmengine, mmcv with its compiled ops, mmsegmentation and mmdet ({error}). "
        "`lisa mm install` sets them up, and `lisa doctor` says what is wrong"
    ) from error

from lisa_models.mm import checks, compat, pictures, pyramid, runs, scoring, scripts  # noqa: F401
from lisa_models.mm.backbone import LiSABackbone, describe_backbone, describe_vit
from lisa_models.mm.scripts import augmented

__all__ = ["LiSABackbone", "augmented", "describe_backbone", "describe_vit"]

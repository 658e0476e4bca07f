"""Training crops that keep a picture's own scale. mmseg's RandomResize needs a size to scale it to."""

import math

import mmseg.registry
import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.datasets.transforms import RandomCrop, Resize

from lisa_models.errors import InputError


@mmseg.registry.TRANSFORMS.register_module()
class RandomScaledCrop(BaseTransform):
    """A crop of at most `crop_size`, from the picture enlarged by a factor within `ratio_range`.

    It crops first, so that a large picture is never resized whole.
    """

    def __init__(
        self, crop_size: tuple[int, int], ratio_range: tuple[float, float], cat_max_ratio: float = 0.75
    ) -> None:
        if not 0 < ratio_range[0] <= ratio_range[1] or min(crop_size) < 1:
            raise InputError(f"the scale and the crop must be above 0, not {ratio_range} and {crop_size}")
        self.crop_size, self.ratio_range, self.cat_max_ratio = crop_size, ratio_range, cat_max_ratio

    def transform(self, results: dict) -> dict:
        ratio = math.exp(np.random.uniform(*np.log(self.ratio_range)))
        source = tuple(max(1, round(side / ratio)) for side in self.crop_size)
        results = RandomCrop(source, self.cat_max_ratio)(results)
        height, width = (
            max(1, round(side * found / asked))
            for side, found, asked in zip(self.crop_size, results["img_shape"], source, strict=True)
        )
        # OpenCV's nearest neighbour would shift the mask by half a pixel against its picture.
        return Resize(scale=(width, height), backend="pillow")(results)

"""Pictures of over 8 bits pass through a pipeline in float32, from 0 to 255. Two usual steps take only 8."""

import functools
from collections.abc import Callable
from typing import Any

import mmcv
import numpy as np
from mmcv.image import geometric
from mmseg.datasets.transforms import PhotoMetricDistortion

from lisa_models.pictures.picture import DeepImage


def apply() -> None:
    mmcv.imresize = geometric.imresize = _resizing_floats(geometric.imresize)
    for name, for_floats in {"convert": _convert, "saturation": _saturation, "hue": _hue}.items():
        setattr(PhotoMetricDistortion, name, _by_type(getattr(PhotoMetricDistortion, name), for_floats))


def _resizing_floats(imresize: Callable) -> Callable:
    @functools.wraps(imresize)
    def resize(
        img: np.ndarray,
        size: tuple[int, int],
        return_scale: bool = False,
        interpolation: str = "bilinear",
        out: np.ndarray | None = None,
        backend: str | None = None,
    ) -> Any:
        if backend != "pillow" or img.dtype != np.float32 or img.ndim != 3:
            return imresize(img, size, return_scale, interpolation, out, backend)
        resized = DeepImage(img).resize(size, geometric.pillow_interp_codes[interpolation]).values
        return (resized, size[0] / img.shape[1], size[1] / img.shape[0]) if return_scale else resized

    return resize


def _by_type(for_bytes: Callable, for_floats: Any) -> Callable:
    @functools.wraps(for_bytes)
    def step(self: Any, img: np.ndarray, *arguments: Any, **options: Any) -> np.ndarray:
        return (for_floats if img.dtype == np.float32 else for_bytes)(self, img, *arguments, **options)

    return step


def _convert(_: Any, img: np.ndarray, alpha: float = 1, beta: float = 0) -> np.ndarray:
    return np.clip(img * alpha + beta, 0, 255)


def _saturation(self: Any, img: np.ndarray) -> np.ndarray:
    if not np.random.randint(2):
        return img
    hsv = mmcv.bgr2hsv(img)  # OpenCV gives floats a saturation up to 1, and a hue in whole degrees
    hsv[..., 1] = np.minimum(hsv[..., 1] * np.random.uniform(self.saturation_lower, self.saturation_upper), 1)
    return mmcv.hsv2bgr(hsv)


def _hue(self: Any, img: np.ndarray) -> np.ndarray:
    if not np.random.randint(2):
        return img
    hsv = mmcv.bgr2hsv(img)
    hsv[..., 0] = (hsv[..., 0] + 2 * np.random.randint(-self.hue_delta, self.hue_delta)) % 360
    return mmcv.hsv2bgr(hsv)

"""A training picture's random changes, and its way to a tensor."""

from typing import Any

from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from lisa_models.pictures.framing import for_timm
from lisa_models.pictures.picture import AnyImage, DeepImage, to_tensor
from lisa_models.training.recipe import Augment

AUGMENTATIONS: dict[str, dict[str, Any]] = {
    Augment.light: {"scale": (0.5, 1.0)},
    Augment.strong: {"scale": (0.25, 1.0), "auto_augment": "rand-m7-mstd0.5-inc1", "re_prob": 0.25},
}


class Augmentation:
    """timm's training transform. Random crops are about `crop_aspect` times as wide as high."""

    def __init__(self, preprocessing: dict[str, Any], augment: str, flip: bool, crop_aspect: float) -> None:
        settings = for_timm(preprocessing) | AUGMENTATIONS[augment]
        settings |= {"ratio": (3 / 4 * crop_aspect, 4 / 3 * crop_aspect), "hflip": 0.5 * flip}
        settings |= {"is_training": True, "color_jitter": 0.0, "separate": True}
        self._channels = preprocessing["input_size"][0]
        self._crop, self._distort, self._normalise = create_transform(**settings)
        # The smallest crop of a square image of this side still fills the input.
        self.short_side = round(max(preprocessing["input_size"][1:]) / settings["scale"][0] ** 0.5)
        # A deep picture goes as a tensor, which has fewer filters and which timm's RandAugment refuses.
        if settings.get("interpolation", "bilinear") != "bilinear":
            settings["interpolation"] = "bicubic"
        self._deep_crop = create_transform(**settings)[0]
        self._deep_distort = v2.Identity()
        if "auto_augment" in settings:  # timm makes each of its two changes half the time, at 7 of 10
            self._deep_distort = v2.RandAugment(1, 7, 11, InterpolationMode.BILINEAR, list(settings["mean"]))

    def __call__(self, image: AnyImage) -> Tensor:
        if isinstance(image, DeepImage):
            crop = self._deep_crop(to_tensor(image, self._channels)).clamp(0, 1)
            return self._normalise(self._deep_distort(crop))
        return self._normalise(to_tensor(self._distort(self._crop(image)), self._channels))

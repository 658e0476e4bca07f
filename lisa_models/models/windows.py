"""Cutting a channels-last image into windows, for Swin and for BiFormer's regions."""

from torch import Tensor


def to_windows(x: Tensor, window: tuple[int, int]) -> Tensor:
    """`(batch, H, W, C)` to `(batch, windows, tokens, C)`. The window must divide the image."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // window[0], window[0], width // window[1], window[1], channels)
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def from_windows(x: Tensor, window: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """The inverse of `to_windows`, for an image of `size`."""
    x = x.reshape(-1, size[0] // window[0], size[1] // window[1], window[0], window[1], x.shape[-1])
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)

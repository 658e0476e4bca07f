"""From a file's colours to sRGB, over white."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# The colour space that a profile names in its header, and the Pillow mode that it describes.
PROFILE_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}


def to_rgb(image: Image.Image) -> Image.Image:
    """Of a picture of at most 8 bits."""
    profile, alpha = image.info.get("icc_profile"), None
    space = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.mode == "La":  # Pillow's only way out of it
        image = image.convert("LA")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    transform = transform_to_srgb(profile, space)
    colours = transform.apply(image.convert(space)) if transform else image.convert("RGB")
    if alpha is None:
        return colours
    colours.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours).convert("RGB")


def deep_to_srgb(shares: np.ndarray, profile: bytes | None) -> np.ndarray:
    """`(H, W, 1 or 3)` in float32, from 0 to 1."""
    is_grey = shares.shape[-1] == 1
    if not profile or not transform_to_srgb(profile, "L" if is_grey else "RGB"):
        return shares
    import imagecodecs  # Pillow's LittleCMS takes 8 bits only

    return imagecodecs.cms_transform(
        np.ascontiguousarray(shares[..., 0] if is_grey else shares),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace="gray" if is_grey else "rgb",
        outcolorspace="rgb",
    ).clip(0, 1)


@lru_cache(32)
def transform_to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """`None` for sRGB itself, and for a profile that viewers pass over: damaged, or for another mode."""
    if not isinstance(profile, bytes) or PROFILE_MODES.get(profile[16:20]) != mode:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # sRGB has many profiles, which differ by rounding. Its pictures keep the pixels that timm would read.
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    cube = Image.fromarray(np.stack(np.meshgrid(steps, steps, steps), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(cube), int) - np.asarray(cube.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None

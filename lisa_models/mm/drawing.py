"""Colours for classes, and masks and boxes over their picture. Upstream's drawing is slow on large ones."""

from collections.abc import Sequence

import cv2
import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont
from pycocotools.mask import decode, toBbox

OPACITY = 0.5
LINES_PER_PICTURE = 40  # of text, down a square picture

Colour = tuple[int, int, int]


def distinct_colours(count: int) -> list[Colour]:
    """Each is the farthest, in CIELAB, from those before it, so a longer list starts with a shorter one."""
    levels = np.linspace(0, 255, 9).round()
    candidates = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    lab = cv2.cvtColor(candidates[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    is_visible = (lab[:, 0] > 25) & (lab[:, 0] < 92)  # near black or white, a tint shows as none
    candidates, lab = candidates[is_visible], lab[is_visible]
    chosen = [int(np.abs(candidates - 128).sum(1).argmin())]  # grey, as the first is often the background
    distances = np.full(len(lab), np.inf)
    while len(chosen) < min(count, len(lab)):
        distances = np.minimum(distances, np.linalg.norm(lab - lab[chosen[-1]], axis=1))
        chosen.append(int(distances.argmax()))
    return [
        (red, green, blue) for red, green, blue in candidates[np.resize(chosen, count)].astype(int).tolist()
    ]


def mask_image(labels: np.ndarray, palette: Sequence[Colour]) -> Image.Image:
    """Its values are the labels, and a viewer shows them in their colours."""
    mask = Image.fromarray(labels)
    mask.putpalette([channel for colour in palette for channel in colour])
    return mask


def draw_mask(picture: Image.Image, mask: Image.Image, key: Sequence[tuple[str, Colour]]) -> Image.Image:
    """With the classes' names beneath it."""
    font = _font(picture)
    line, places, (left, top) = round(1.5 * font.size), [], (0, picture.height)
    for name, _ in key:
        width = round(font.getlength(_one_line(name)) + font.size)
        if left and left + width > picture.width:
            left, top = 0, top + line
        places.append((left, top))
        left += width
    sheet = Image.new("RGB", (picture.width, top + line), "white")
    sheet.paste(Image.blend(picture, mask.convert("RGB"), OPACITY))
    for (name, colour), place in zip(key, places, strict=True):
        _tag(sheet, place, name, colour, font)
    return sheet


def draw_objects(picture: Image.Image, objects: Sequence[dict], palette: Sequence[Colour]) -> Image.Image:
    """`objects` are those of `Predictor.detect`."""
    sheet, font = picture.copy(), _font(picture)
    for found in objects:
        if mask := found.get("mask"):
            x, y, width, height = map(int, toBbox(mask))
            cover = decode(mask)[y : y + height, x : x + width] * np.uint8(255 * OPACITY)
            sheet.paste(palette[found["label"]], (x, y), Image.fromarray(cover))
    for found in reversed(objects):  # the likeliest ends on top
        box, colour, text = found["box"], palette[found["label"]], f"{found['class']} {found['score']:.0%}"
        ImageDraw.Draw(sheet).rectangle(box, outline=colour, width=max(2, round(font.size / 6)))
        left = max(0, min(box[0], sheet.width - font.getlength(_one_line(text)) - font.size))
        _tag(sheet, (left, max(0, box[1] - 1.5 * font.size)), text, colour, font)
    return sheet


def _font(picture: Image.Image) -> ImageFont.FreeTypeFont:
    size = (picture.width * picture.height) ** 0.5 / LINES_PER_PICTURE
    return ImageFont.truetype(findfont("DejaVu Sans"), max(10, round(size)))


def _tag(
    sheet: Image.Image, corner: tuple[float, float], text: str, colour: Colour, font: ImageFont.FreeTypeFont
) -> None:
    (left, top), text, draw = corner, _one_line(text), ImageDraw.Draw(sheet)
    draw.rectangle((left, top, left + font.getlength(text) + font.size, top + 1.5 * font.size), fill=colour)
    is_light = np.dot(colour, (0.299, 0.587, 0.114)) > 140
    middle = (left + font.size / 2, top + 0.75 * font.size)
    draw.text(middle, text, "black" if is_light else "white", font, anchor="lm")


def _one_line(text: str) -> str:
    return " ".join(text.split())

"""Makes 20 pictures on which a patch's best matches lie far away, for `lisa compare`.

python -m tools.hard_pictures PHOTOGRAPHS OUTPUT
"""

import argparse
import itertools
import random
import string
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

SIDE = 896


def motif(photos: list[Image.Image], variant: int, draw: random.Random) -> Image.Image:
    across = (2, 4, 5, 8)[variant]
    return _sheet([draw.choice(photos)] * across**2, across)


def contact_sheet(photos: list[Image.Image], variant: int, draw: random.Random) -> Image.Image:
    across = (2, 3, 5, 8)[variant]
    return _sheet([_part(draw.choice(photos), draw) for _ in range(across**2)], across)


def strip(photos: list[Image.Image], variant: int, draw: random.Random) -> Image.Image:
    """Overlapping views of one photograph, side by side."""
    photo, views = draw.choice(photos), (4, 16)[variant % 2]
    side, picture = int(SIDE / views**0.5), Image.new("RGB", (int(SIDE * views**0.5), int(SIDE / views**0.5)))
    for view in range(views):
        picture.paste(
            ImageOps.fit(photo, (side, side), centering=(view / (views - 1), 0.5)), (view * side, 0)
        )
    return picture if variant < 2 else picture.transpose(Image.Transpose.ROTATE_90)


def text(photos: list[Image.Image], variant: int, draw: random.Random) -> Image.Image:
    size, page = (12, 18, 28, 48)[variant], Image.new("RGB", (SIDE, SIDE), "white")
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(60)]
    for top in range(size, SIDE - 2 * size, 3 * size // 2):
        line = " ".join(draw.choices(words, k=40))
        ImageDraw.Draw(page).text((size, top), line, "black", ImageFont.load_default(size))
    return page


def cells(photos: list[Image.Image], variant: int, draw: random.Random) -> Image.Image:
    slide = Image.new("RGB", (SIDE, SIDE), (6, 6, 10))
    for _ in range((3, 10, 30, 100)[variant]):
        x, y, colour = draw.randrange(SIDE), draw.randrange(SIDE), (40, draw.randint(120, 255), 90)
        ImageDraw.Draw(slide).ellipse((x, y, x + draw.randint(10, 30), y + draw.randint(10, 30)), colour)
    return slide.filter(ImageFilter.GaussianBlur(2))


def _part(photo: Image.Image, draw: random.Random) -> Image.Image:
    side = int(min(photo.size) * draw.uniform(0.4, 1))
    left, top = (draw.randint(0, length - side) for length in photo.size)
    return photo.crop((left, top, left + side, top + side))


def _sheet(parts: list[Image.Image], across: int) -> Image.Image:
    sheet, side = Image.new("RGB", (SIDE, SIDE)), SIDE // across
    for part, (row, column) in zip(parts, itertools.product(range(across), repeat=2), strict=True):
        sheet.paste(ImageOps.fit(part, (side, side)), (column * side, row * side))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder of JPEG files")
    parser.add_argument("output", type=Path, help="a new folder")
    arguments = parser.parse_args()
    photos = [Image.open(path).convert("RGB") for path in sorted(arguments.photographs.glob("*.jpg"))]
    if not photos or arguments.output.exists():
        parser.error("give a folder that holds .jpg files, and an output folder that does not exist yet")
    arguments.output.mkdir(parents=True)
    draw = random.Random(0)
    for make, variant in itertools.product((motif, strip, contact_sheet, text, cells), range(4)):
        make(photos, variant, draw).save(arguments.output / f"{make.__name__}-{variant + 1}.png")


if __name__ == "__main__":
    main()

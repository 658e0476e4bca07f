"""Small datasets that a tiny model learns within a few steps."""

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (120, 120, 120)}
CLASSES = ("blue", "green", "red")


def write_classes(folder, count, classes=CLASSES, seed=0):
    generator = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.normal(COLOURS.get(name, COLOURS["grey"]), 30, (20, 26, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def write_noise(folder, count, seed, classes="abcd"):
    """No model can pass chance on those that it has not seen."""
    generator = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{seed}-{number}.png")
    return folder


def write_splits(folder, classes=CLASSES):
    write_classes(folder / "train", 8, classes, seed=0)
    write_classes(folder / "val", 3, classes, seed=1)
    return folder

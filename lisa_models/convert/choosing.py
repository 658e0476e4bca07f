"""Which pictures are used: finding them, counting those that cannot be read, and holding some out."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lisa_models.convert.loader import Loader, Picture
from lisa_models.errors import InputError
from lisa_models.pictures.finding import Say, find_images
from lisa_models.pictures.opening import upright_size
from lisa_models.pictures.sizes import Size, sides, size_text
from lisa_models.pictures.survey import survey
from lisa_models.runtime.progress import Reporter

MIN_IMAGES = 16
MIN_HELD_OUT, MAX_HELD_OUT = 4, 256
MAX_FAILURES_NAMED = 20
CHECKED_BYTES = 2**24  # a few seconds' decoding. The rest of a larger folder is checked as it is drawn


def find_pictures(root: Path, say: Say) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Name a folder that holds pictures.")
    paths = find_images(root, say)
    if not paths:
        raise InputError(f"{root} holds no images. Name a folder that holds some.")
    return paths


class Skipped:
    """The pictures that could not be read. The first few are named, and all are counted by their reason."""

    def __init__(self, reporter: Reporter) -> None:
        self.errors: dict[Path, str] = {}
        self._say, self._counted = reporter.say, 0

    def add(self, path: Path, error: str) -> None:
        if path not in self.errors and len(self.errors) < MAX_FAILURES_NAMED:
            self._say(f"Skipped: {error}")
        self.errors[path] = error

    def say_count(self) -> None:
        if len(self.errors) > self._counted:
            self._counted = len(self.errors)
            reasons = Counter(error.rpartition(f"{path}: ")[2] for path, error in self.errors.items())
            lines = [f"  {count:,}: {reason}" for reason, count in reasons.most_common(MAX_FAILURES_NAMED)]
            self._say("\n".join([f"Pictures left out, as they cannot be read: {self._counted:,}", *lines]))


class Chooser:
    def __init__(self, loader: Loader, reporter: Reporter) -> None:
        self.loader, self.reporter, self.skipped = loader, reporter, Skipped(reporter)

    def sample(self, paths: Sequence[Path], count: int, seed: int = 0, check_bytes: int = 0) -> list[Picture]:
        """Up to `count` readable pictures, in a seeded order. Others are checked too, up to `check_bytes`."""
        sample: list[Picture] = []
        order = np.random.default_rng(seed).permutation(len(paths)).tolist()
        with self.reporter.bar("Reading pictures", min(count, len(paths))) as show:
            for path in (paths[index] for index in order):
                if len(sample) >= count and check_bytes <= 0:
                    break
                try:
                    self.loader.read(Picture(path), short_side=32)
                    sample.append(Picture(path))
                    check_bytes -= max(path.stat().st_size, 4096)
                except InputError as error:
                    self.skipped.add(path, str(error))
                show(min(len(sample), count))
        return sample[:count]

    def choose(self, root: Path, paths: Sequence[Path], count: int, seed: int = 0) -> list[Picture]:
        """A sample of the pictures in `root`, after a word on those that are unreadable or nearly blank."""
        survey(paths, self.loader.pixel_range, self.reporter.say)
        sample = self.sample(paths, count, seed, CHECKED_BYTES)
        self.skipped.say_count()
        if not sample:
            raise InputError(
                f"{root} holds no readable images. For one: {next(iter(self.skipped.errors.values()))}"
            )
        return sample

    def hold_out(
        self, root: Path, paths: Sequence[Path], share: float, seed: int, size: Size
    ) -> tuple[list[Picture], list[Picture]]:
        """The pictures to fit on, and those held out. Too few are cut into parts of at least `size`."""
        count = _held_out_count(len(paths), share)
        sample = self.choose(root, paths, max(2 * count, MIN_IMAGES), seed)
        pictures = [Picture(path) for path in paths if path not in self.skipped.errors]
        if len(sample) < MIN_IMAGES:
            pictures = self._cut(root, pictures, size)
            sample = [pictures[index] for index in np.random.default_rng(seed).permutation(len(pictures))]
            count = _held_out_count(len(pictures), share)
        held_out = sample[: min(count, len(sample) // 2)]
        excluded = set(held_out)
        return [picture for picture in pictures if picture not in excluded], held_out

    def _cut(self, root: Path, pictures: list[Picture], size: Size) -> list[Picture]:
        """The largest parts of which there are enough."""
        shapes = {picture.path: upright_size(picture.path) for picture in pictures}
        height, width = sides(size)
        heights = {
            side
            for across, down in shapes.values()
            for k in range(1, MIN_IMAGES + 1)
            for side in (across // k * height // width, down // k)
        }
        for side in sorted({height, *(side for side in heights if side > height)}, reverse=True):
            least = (side * width // height, side)
            parts = [Picture(path, box) for path, shape in shapes.items() for box in _boxes(shape, least)]
            if len(parts) >= MIN_IMAGES:
                self.reporter.say(f"The pictures are few, so they are cut into {len(parts)} parts.")
                return parts
        raise InputError(
            f"{root} holds {len(pictures)} readable images, and a conversion needs at least {MIN_IMAGES}, or "
            f"fewer that have room for {MIN_IMAGES} crops of {size_text(size, grouped=True)} pixels. "
            "A few thousand work well."
        )


def _held_out_count(pictures: int, share: float) -> int:
    return min(max(round(share * pictures), MIN_HELD_OUT), MAX_HELD_OUT)


def _boxes(shape: tuple[int, int], least: tuple[int, int]) -> list[tuple[int, int, int, int]]:
    """Equal parts with at least that width and height, or else the whole."""
    width, height = shape
    columns, rows = width // least[0], height // least[1]
    if not (columns and rows):
        columns = rows = 1
    return [
        (width * x // columns, height * y // rows, width * (x + 1) // columns, height * (y + 1) // rows)
        for y, x in itertools.product(range(rows), range(columns))
    ]

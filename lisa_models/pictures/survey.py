"""A look at a sample of a data set, for what would reach the model as less than the files hold."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.pictures import tiff
from lisa_models.pictures.deep import deep_pixels
from lisa_models.pictures.opening import open_image, turned_size
from lisa_models.pictures.pixel_range import OPTION, number, range_to_suggest, spelled
from lisa_models.pictures.reading import is_huge, to_rgb

SAMPLE = 48  # files for each extension
HUGE_SAMPLE = (1024, 1024)  # pixels of a huge picture
STRAY_SHARE = 0.001  # of a picture's values at either end: a hot pixel must not hide a dark picture
MARKED_SHARE = 0.1  # at the very end of a deep range, where sensors put what they could not measure
NARROW = 1 / 4  # of the way from black to white, as 14 bits are in 16
BLANK = 1 / 16
MANY = 1 / 4  # of the pictures
EIGHT_BITS = (0, 255)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Glance:
    path: Path
    size: tuple[int, int]  # width and height, once upright
    declared: tuple[int, int] | None
    quantiles: tuple[float, ...]  # the least value, the least but for strays, the median, and so up
    pages: int
    lost_channels: int

    @property
    def span(self) -> float:
        return self.quantiles[3] - self.quantiles[1]


def survey(
    paths: Sequence[str | Path],
    pixel_range: Sequence[float] | None,
    say: Callable[[str], None],
    option: str = OPTION,
) -> None:
    """Warn of pictures that come out nearly blank, or lose a part. Unreadable files are passed over."""
    warn_of(list(glance_at_sample(paths)), pixel_range, say, option)


def survey_alongside(
    results: Iterable[Item], paths: Sequence[str | Path], conclude: Callable[[list[Glance]], None]
) -> Iterator[Item]:
    """Yield a result for each path, with one glance after each, so that none waits for the whole sample."""
    remaining, glances = iter(results), []
    pending = glance_at_sample(paths)
    for result in remaining:
        yield result
        if not (glance := next(pending, None)):
            break
        glances.append(glance)
    conclude(glances)
    yield from remaining


def warn_of(
    glances: Sequence[Glance],
    pixel_range: Sequence[float] | None,
    say: Callable[[str], None],
    option: str = OPTION,
) -> None:
    by_depth: dict[tuple[int, int] | None, list[Glance]] = {}
    for glance in glances:
        by_depth.setdefault(glance.declared, []).append(glance)
    for declared, group in by_depth.items():
        given = None if declared == EIGHT_BITS else pixel_range
        if warning := _judge(group, given, option):
            say(f"Warning: {warning}")
    if pixel_range and list(by_depth) == [EIGHT_BITS]:
        say(f"{spelled(option, pixel_range)} applies to deeper pictures only, and those checked have 8 bits.")
    if stacks := [glance.path for glance in glances if glance.pages > 1]:
        say(
            f"Warning: {len(stacks)} of the {len(glances)} files checked, such as {stacks[0]}, hold several "
            "pages or frames. Only the first is read: save any others that matter as files of their own."
        )
    if spectra := [glance.path for glance in glances if glance.lost_channels]:
        say(
            f"Warning: {len(spectra)} of the {len(glances)} files checked, such as {spectra[0]}, hold "
            "channels beyond grey or RGB, which are not read. Save those that matter as red, green and blue."
        )


def _judge(group: list[Glance], given: Sequence[float] | None, option: str) -> str | None:
    """Pictures of one depth."""
    declared = group[0].declared
    least, low, _, high, most = _together(group)
    found = f"values run from {number(least)} to {number(most)}"
    # Strays count unless they would take most of the range.
    ends = (least, most) if most - least <= 2 * (high - low) or high == low else (low, high)
    advice = f"Give {spelled(option, range_to_suggest(*ends))}, or the range of your camera."
    if not (used := given or declared):
        return f"the pictures' {found}, and their files do not say which are black and white. {advice}"
    black, white = used
    read_as = f"{number(black)} to {number(white)} is read as black to white"
    if declared != EIGHT_BITS and least < most:
        if min(high, white) - max(low, black) <= NARROW * (white - black) and ends != (black, white):
            shade = _shade(low, high, used)
            return f"the pictures come out nearly {shade}: their {found}, and {read_as}. {advice}"
        if sum(glance.quantiles[2] > white for glance in group) > len(group) / 2:
            return f"the pictures come out mostly white: their {found}, and {read_as}. {advice}"
    blank = [glance for glance in group if glance.span <= BLANK * (white - black)]
    least, low, _, high, most = _together(blank or group)
    if len(blank) >= MANY * len(group) and (shade := _shade(low, high, used)) != "flat":
        return (
            f"{len(blank)} of the {len(group)} pictures checked, such as {blank[0].path}, come out nearly "
            f"{shade}: their values run from {number(least)} to {number(most)}, and {read_as}. "
            "If they should show more, save them again on that scale, with no transparency."
        )
    return None


def _shade(low: float, high: float, used: Sequence[float]) -> str:
    black, white = used
    margin = NARROW * (white - black)
    return "black" if high <= black + margin else "white" if low >= white - margin else "flat"


def _together(group: list[Glance]) -> tuple[float, ...]:
    least, low, median, high, most = zip(*(glance.quantiles for glance in group), strict=True)
    return min(least), min(low), float(np.median(median)), max(high), max(most)


def glance_at_sample(paths: Sequence[str | Path]) -> Iterator[Glance]:
    """By extension, so that a few TIFFs among many JPEGs are seen."""
    by_extension: dict[str, list[str | Path]] = {}
    for path in paths:
        by_extension.setdefault(str(path).rpartition(".")[2].lower(), []).append(path)
    for group in by_extension.values():
        for path in random.Random(0).sample(group, min(SAMPLE, len(group))):
            with suppress(InputError):
                if Path(path).is_file():  # a pipe can be read only once
                    yield _glance(Path(path))


def _glance(path: Path) -> Glance:
    with open_image(path) as stored:
        lost_channels = tiff.other_channels(stored) if stored.format == "TIFF" else 0
        if deep := deep_pixels(stored):
            size, values, declared = deep.size, deep.measured(), deep.declared
        else:
            size = turned_size(stored)
            stored.draft(None, (256, 256))
            if is_huge(stored):
                stored = stored.resize(HUGE_SAMPLE, Image.Resampling.NEAREST)
            values, declared = np.asarray(to_rgb(stored)).ravel(), EIGHT_BITS
        some = values[:: values.size // 2**18 | 1]
        for end in declared if deep and declared else ():
            rest = some[some != end]
            if rest.size >= (1 - MARKED_SHARE) * some.size and np.ptp(rest):  # a drawing has only the ends
                some = rest
        middle = np.quantile(some, [STRAY_SHARE, 0.5, 1 - STRAY_SHARE], method="nearest").tolist()
        quantiles = (values.min().item(), *middle, values.max().item())
    return Glance(path, size, declared, quantiles, count_pages(path), lost_channels)


def count_pages(path: str | Path) -> int:
    with suppress(InputError), open_image(path) as stored:
        if stored.format == "TIFF":
            return len(tiff.pages(stored))
        if stored.format not in ("MPO", "PSD"):  # a phone's previews, and the layers of the picture
            return getattr(stored, "n_frames", 1)
    return 1

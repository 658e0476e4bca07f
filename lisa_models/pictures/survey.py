"""A look at a data set, for what would reach the model as less than the files hold."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.pictures.finding import Say, counted, listed
from lisa_models.pictures.opening import open_image, orientation, page_count, raster_of
from lisa_models.pictures.picture import to_rgb, turned_size
from lisa_models.pictures.pixel_range import (
    DARK,
    FLAT,
    OPTION,
    Extent,
    advice,
    needs_range,
    number,
    spelled,
    why_range_is_needed,
)
from lisa_models.pictures.raster import EIGHT_BITS
from lisa_models.pictures.reading import is_huge
from lisa_models.pictures.tiff import Tiff

SAMPLE = 48  # files for each extension
SAMPLE_SIDE = 1024  # of a huge picture
STRAY_SHARE = 0.001  # of an 8-bit picture's values at either end
MANY = 1 / 4  # of the pictures
SINGLE_PICTURES = (".jpg", ".jpeg")  # most of a large data set, whose headers need not be read
STACK = (
    "several pages or frames, of which only the first is read. Save those that matter as files of their own"
)
SPECTRUM = "more bands than the three that are read. Save those that matter as red, green and blue"

Item = TypeVar("Item")


@dataclass(frozen=True)
class PictureStats:
    path: Path
    size: tuple[int, int]  # width and height, once upright
    declared: tuple[int, int] | None
    extent: Extent | None
    median: float
    skips_alpha: bool


def survey(
    paths: Sequence[str | Path],
    pixel_range: Sequence[float] | None,
    say: Say,
    option: str = OPTION,
    *,
    is_saved: bool = False,
) -> None:
    """Refuse pictures that need a range or another one, and name those that lose a part or look blank.

    `is_saved` says that the range came with a model, and not from the user. Unreadable files are passed over.
    """
    sample = list(_sample(paths))
    if pixel_range:
        _check_range(sample, pixel_range, say, option, is_saved)
    elif refusal := _missing_range(sample, option):
        raise InputError(refusal)
    _name_partly_read({path: _unread_parts(path) for path in paths}, say)
    _name_blank(sample, say)


def survey_alongside(
    results: Iterable[Item],
    paths: Sequence[str | Path],
    pixel_range: Sequence[float] | None,
    say: Say,
    *,
    is_saved: bool = False,
    note: Callable[[list[PictureStats]], str | None] = lambda sample: None,
) -> Iterator[Item]:
    """Yield a result for each path, and `survey` in between, so that none waits for the whole sample.

    Only a range is checked first. Without one, each file that needs it is refused as it is read.
    """
    waiting, unread = _sample(paths), {}
    sample = list(waiting) if pixel_range else []
    if pixel_range:
        _check_range(sample, pixel_range, say, OPTION, is_saved)
    for result, path in zip(results, paths, strict=True):
        yield result
        unread[path] = _unread_parts(path)
        sample += islice(waiting, 1)
    if not pixel_range and len(sample) > 1 and (refusal := _missing_range(sample, OPTION)):
        say(f"error: {refusal}")  # with one range for them all
    _name_partly_read(unread, say)
    _name_blank(sample, say)
    if message := note(sample):
        say(message)


def _sample(paths: Sequence[str | Path]) -> Iterator[PictureStats]:
    """By extension, so that a few TIFFs among many JPEGs are seen."""
    by_extension: dict[str, list[str | Path]] = {}
    for path in paths:
        by_extension.setdefault(str(path).rpartition(".")[2].lower(), []).append(path)
    for group in by_extension.values():
        for path in random.Random(0).sample(group, min(SAMPLE, len(group))):
            with suppress(InputError):
                if Path(path).is_file():  # a pipe can be read only once
                    yield _measure(Path(path))


def _unread_parts(path: str | Path) -> list[str]:
    if not str(path).lower().endswith(SINGLE_PICTURES) and Path(path).is_file():
        with suppress(InputError), open_image(path) as stored:
            has_more_bands = isinstance(stored, Tiff) and stored.unread_bands > 0
            return [STACK] * (page_count(stored) > 1) + [SPECTRUM] * has_more_bands
    return []


def _name_partly_read(unread: dict[str | Path, list[str]], say: Say) -> None:
    for part in (STACK, SPECTRUM):
        if names := [str(path) for path, parts in unread.items() if part in parts]:
            which = "Every file" if len(names) == len(unread) > 1 else listed(names, len(names))
            say(f"Warning: found {counted(len(names), 'file')} with {part}. {which}.")


def _by_depth(sample: Sequence[PictureStats]) -> dict[tuple[int, int] | None, list[PictureStats]]:
    groups: dict[tuple[int, int] | None, list[PictureStats]] = {}
    for one in sample:
        groups.setdefault(one.declared, []).append(one)
    return groups


def _missing_range(sample: Sequence[PictureStats], option: str) -> str | None:
    for declared, group in _by_depth(sample).items():
        if refused := [one for one in group if needs_range(declared, one.extent)]:
            others = f" and {len(refused) - 1} more of the {len(sample)} checked" if refused[1:] else ""
            cause = why_range_is_needed(declared, _together(refused), option, _together(group))
            return f"cannot read {refused[0].path}{others}: {cause}"
    return None


def _check_range(
    sample: list[PictureStats], pixel_range: Sequence[float], say: Say, option: str, is_saved: bool
) -> None:
    """Clipped pictures are always refused. Faint ones lose nothing, so the user may vouch for them."""
    deep = [group for declared, group in _by_depth(sample).items() if declared != EIGHT_BITS]
    (black, white), same = pixel_range, spelled(option, pixel_range)
    if sample and not deep and not is_saved:
        say(f"{same} applies to deeper pictures only, and those checked have 8 bits.")
    for group in deep:
        if not (extent := _together(group)) or black <= extent.low == extent.high <= white:
            continue
        found = (
            f"their values run from {number(extent.low)} to {number(extent.high)}, and {number(black)} to "
            f"{number(white)} is read as black to white. "
            f"Give your camera's range, or {advice(extent, option)}"
        )
        is_white = sum(one.median > white for one in group) > len(group) / 2
        if is_white or extent.high <= black:
            raise InputError(f"the pictures come out {'mostly white' if is_white else 'black'}: {found}")
        if extent._replace(shared_high=extent.high).is_faint(pixel_range):
            faint = f"the pictures come out nearly {_shade(extent, pixel_range)}"
            if is_saved:
                found += f", or {same} if they should look so"
                raise InputError(f"{faint} under the model's range: {found}")
            say(f"Note: {faint}: {found}")


def _name_blank(sample: list[PictureStats], say: Say) -> None:
    """8-bit pictures that may be masks or wholly transparent, and those whose alpha is taken for data."""
    group = _by_depth(sample).get(EIGHT_BITS, [])
    blank = [one for one in group if one.extent and one.extent.high - one.extent.low <= FLAT * 255]
    extent = _together(blank)
    if extent and len(blank) >= MANY * len(group) and (shade := _shade(extent, EIGHT_BITS)) != "flat":
        say(
            f"Note: {len(blank)} of the {len(group)} pictures checked, such as {blank[0].path}, are nearly "
            f"{shade}: their values run from {number(extent.low)} to {number(extent.high)}, out of 255. "
            "If they should show more, save them again on that scale, with no transparency."
        )
    if spectra := [one.path for one in sample if one.skips_alpha]:
        say(
            f"Note: in {len(spectra)} of the {len(sample)} files checked, such as {spectra[0]}, the band "
            "tagged as alpha is seldom opaque. It is taken for data, such as infrared, and not read."
        )


def _shade(extent: Extent, pixel_range: Sequence[float]) -> str:
    black, white = pixel_range
    margin = DARK * (white - black)
    return "black" if extent.high <= black + margin else "white" if extent.low >= white - margin else "flat"


def _together(group: list[PictureStats]) -> Extent | None:
    if not (extents := [one.extent for one in group if one.extent]):
        return None
    lows, highs, shared_highs = zip(*extents, strict=True)
    return Extent(min(lows), max(highs), max(shared_highs))


def _measure(path: Path) -> PictureStats:
    with open_image(path) as stored:
        size = stored.size  # before any draft
        if raster := raster_of(stored):
            rows = slice(None, None, stored.width * stored.height // SAMPLE_SIDE**2 + 1)
            if raster.is_deep:
                some = raster.values[rows][raster.measured(rows)]
                median, extent = float(np.median(some)) if some.size else 0, raster.extent()
                return PictureStats(path, raster.size, raster.declared, extent, median, raster.skips_alpha)
            image = raster.rows(rows, raster.declared or EIGHT_BITS)
        else:
            stored.draft(None, (256, 256))
            small = stored.resize((SAMPLE_SIDE,) * 2, Image.Resampling.NEAREST) if is_huge(stored) else stored
            image = to_rgb(small)
        size = turned_size(size, orientation(stored))
        some = np.asarray(image).ravel()
    some = some[:: some.size // 2**18 | 1]
    low, median, high = np.quantile(some, [STRAY_SHARE, 0.5, 1 - STRAY_SHARE], method="nearest").tolist()
    skips_alpha = bool(raster and raster.skips_alpha)
    return PictureStats(path, size, EIGHT_BITS, Extent(low, high, high), median, skips_alpha)

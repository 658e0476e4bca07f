"""A look at a data set, for what would reach the model as less than the files hold."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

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
from lisa_models.pictures.raster import EIGHT_BITS, Raster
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
class Glance:
    path: Path
    size: tuple[int, int]  # width and height, once upright
    declared: tuple[int, int] | None
    extent: Extent | None
    median: float
    skips_alpha: bool


def survey(
    paths: Sequence[str | Path], pixel_range: Sequence[float] | None, say: Say, option: str = OPTION
) -> None:
    """Refuse pictures that need a range, with one for all, and name those that lose a part or look blank.

    Unreadable files are passed over.
    """
    glances = list(glance_at_sample(paths))
    if not pixel_range and (refusal := _missing_range(glances, option)):
        raise InputError(refusal)
    _name_partly_read({path: _unread_parts(path) for path in paths}, say)
    warn_of(glances, pixel_range, say, option)


def survey_alongside(
    results: Iterable[Item], paths: Sequence[str | Path], conclude: Callable[[list[Glance]], None], say: Say
) -> Iterator[Item]:
    """Yield a result for each path, with one glance after each, so that none waits for the whole sample."""
    sample, unread = glance_at_sample(paths), {}
    glances: list[Glance] | None = []
    for result, path in zip(results, paths, strict=True):
        yield result
        unread[path] = _unread_parts(path)
        if glances is not None:
            if glance := next(sample, None):
                glances.append(glance)
            else:
                conclude(glances)
                glances = None
    if glances is not None:
        conclude(glances)
    _name_partly_read(unread, say)


def warn_of(
    glances: Sequence[Glance], pixel_range: Sequence[float] | None, say: Say, option: str = OPTION
) -> None:
    groups = _by_depth(glances)
    if not pixel_range and len(glances) > 1 and (refusal := _missing_range(glances, option)):
        say(f"Warning: {refusal}")
    for declared, group in groups.items():
        if declared == EIGHT_BITS:
            warning = _blank(group)
        else:
            warning = _unsuited(group, pixel_range, option) if pixel_range else None
        if warning:
            say(f"Warning: {warning}")
    if pixel_range and list(groups) == [EIGHT_BITS]:
        say(f"{spelled(option, pixel_range)} applies to deeper pictures only, and those checked have 8 bits.")
    if spectra := [glance.path for glance in glances if glance.skips_alpha]:
        say(
            f"Note: in {len(spectra)} of the {len(glances)} files checked, such as {spectra[0]}, the band "
            "tagged as alpha is seldom opaque. It is taken for data, such as infrared, and not read."
        )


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


def _by_depth(glances: Sequence[Glance]) -> dict[tuple[int, int] | None, list[Glance]]:
    groups: dict[tuple[int, int] | None, list[Glance]] = {}
    for glance in glances:
        groups.setdefault(glance.declared, []).append(glance)
    return groups


def _missing_range(glances: Sequence[Glance], option: str) -> str | None:
    for declared, group in _by_depth(glances).items():
        if refused := [glance for glance in group if needs_range(declared, glance.extent)]:
            others = f" and {len(refused) - 1} more of the {len(glances)} checked" if refused[1:] else ""
            cause = why_range_is_needed(declared, _together(refused), option, _together(group))
            return f"cannot read {refused[0].path}{others}: {cause}"
    return None


def _unsuited(group: list[Glance], pixel_range: Sequence[float], option: str) -> str | None:
    """Deep pictures, under the range that the user or the model gave."""
    extent, (black, white) = _together(group), pixel_range
    if not extent or extent.low == extent.high:
        return None
    if sum(glance.median > white for glance in group) > len(group) / 2:
        look = "mostly white"
    elif extent._replace(shared_high=extent.high).is_faint(pixel_range):
        look = f"nearly {_shade(extent, pixel_range)}"
    else:
        return None
    return (
        f"the pictures come out {look}: their values run from {number(extent.low)} to {number(extent.high)}, "
        f"and {number(black)} to {number(white)} is read as black to white. "
        f"Give your camera's range, or {advice(extent, option)}"
    )


def _blank(group: list[Glance]) -> str | None:
    """8-bit pictures, which may be masks or wholly transparent."""
    blank = [one for one in group if one.extent and one.extent.high - one.extent.low <= FLAT * 255]
    extent = _together(blank)
    if not extent or len(blank) < MANY * len(group) or (shade := _shade(extent, EIGHT_BITS)) == "flat":
        return None
    return (
        f"{len(blank)} of the {len(group)} pictures checked, such as {blank[0].path}, come out nearly "
        f"{shade}: their values run from {number(extent.low)} to {number(extent.high)}, out of 255. "
        "If they should show more, save them again on that scale, with no transparency."
    )


def _shade(extent: Extent, pixel_range: Sequence[float]) -> str:
    black, white = pixel_range
    margin = DARK * (white - black)
    return "black" if extent.high <= black + margin else "white" if extent.low >= white - margin else "flat"


def _together(group: list[Glance]) -> Extent | None:
    if not (extents := [glance.extent for glance in group if glance.extent]):
        return None
    lows, highs, shared_highs = zip(*extents, strict=True)
    return Extent(min(lows), max(highs), max(shared_highs))


def _glance(path: Path) -> Glance:
    with open_image(path) as stored:
        full_size, raster = stored.size, raster_of(stored)
        if raster and raster.is_deep:
            rows = _some_rows(raster)
            some = raster.values[rows][raster.measured(rows)]
            median = float(np.median(some)) if some.size else 0
            return Glance(path, raster.size, raster.declared, raster.extent(), median, raster.skips_alpha)
        image = raster.rows(_some_rows(raster), raster.declared or EIGHT_BITS) if raster else _small(stored)
        some = np.asarray(image).ravel()
        some = some[:: some.size // 2**18 | 1]
        low, median, high = np.quantile(some, [STRAY_SHARE, 0.5, 1 - STRAY_SHARE], method="nearest").tolist()
        size = turned_size(full_size, orientation(stored))
    return Glance(
        path, size, EIGHT_BITS, Extent(low, high, high), median, bool(raster and raster.skips_alpha)
    )


def _some_rows(raster: Raster) -> slice:
    return slice(None, None, raster.size[0] * raster.size[1] // SAMPLE_SIDE**2 + 1)


def _small(stored: Any) -> Image.Image:
    stored.draft(None, (256, 256))
    is_large = is_huge(stored)
    return to_rgb(stored.resize((SAMPLE_SIDE, SAMPLE_SIDE), Image.Resampling.NEAREST) if is_large else stored)

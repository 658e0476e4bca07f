"""Pictures in a pipeline: the project's reader, steps that keep their depth and scale, and their check."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import mmcv
import mmseg.registry
import numpy as np
from mmcv.image import geometric
from mmcv.transforms import BaseTransform, LoadImageFromFile
from mmengine.dataset import BaseDataset
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.fileio import get_local_path
from mmengine.logging import print_log
from mmseg.datasets.transforms import PhotoMetricDistortion, RandomCrop, Resize

from lisa_models.errors import InputError
from lisa_models.mm.compat import replaces
from lisa_models.pictures import opening
from lisa_models.pictures import survey as brightness
from lisa_models.pictures.opening import open_image, orientation, raster_of
from lisa_models.pictures.picture import AnyImage, DeepImage, to_array
from lisa_models.pictures.pixel_range import checked_pixel_range
from lisa_models.pictures.reading import read_picture
from lisa_models.runtime.progress import Reporter

BACKEND = "lisa"
_MOST_CHECKED = 5000  # pictures of one dataset: all of COCO's or ADE20K's validation set
_THREADS = 8  # each holds a whole picture

_TEMPLATE_SETTING = "pixel_range = ({low}, {high})"
_LOADER_SETTING = f"LoadImageFromFile the arguments imdecode_backend={BACKEND!r}, {_TEMPLATE_SETTING}"

Finding = TypeVar("Finding")


@dataclass(frozen=True)
class _Reader:
    """Unpickling one imports this package, which is how a spawned worker comes to know the backend."""

    pixel_range: Sequence[float] | None
    option: str  # how a refusal asks for a range


def to_bgr(picture: AnyImage, to_float32: bool) -> np.ndarray:
    """As pipelines take it. A deep picture is in float32 in any case."""
    return np.array(to_array(picture)[..., ::-1], np.float32 if to_float32 else None, order="C")


@replaces(LoadImageFromFile, "__init__")
def _add_reader(set_up: Callable, step: Any, *args: Any, pixel_range: Any = None, **options: Any) -> None:
    """Let `LoadImageFromFile` take `imdecode_backend="lisa"`, and with it `pixel_range`.

    A transform of our own would not do: the inferencers look for this one by name, and refuse any other.
    """
    set_up(step, *args, **options)
    is_ours, in_colour = step.imdecode_backend == BACKEND, step.color_type == "color"
    if (is_ours or pixel_range is not None) and not (is_ours and in_colour):
        raise InputError(f"pixel_range needs imdecode_backend={BACKEND!r}, and that color_type='color'")
    option = _TEMPLATE_SETTING if is_ours else _LOADER_SETTING
    step.reader = _Reader(checked_pixel_range(pixel_range), option) if in_colour else None


@replaces(LoadImageFromFile, "transform")
def _load_with_reader(load: Callable, step: Any, results: dict) -> dict | None:
    """Under any other backend, the reader still takes the pictures that OpenCV would cut to 8 bits."""
    reader = getattr(step, "reader", None)
    if not reader or not (step.imdecode_backend == BACKEND or _is_deep(results["img_path"])):
        return load(step, results)
    with get_local_path(results["img_path"], step.backend_args) as path:
        picture = read_picture(path, pixel_range=reader.pixel_range, option=reader.option)
    image = results["img"] = to_bgr(picture, step.to_float32)
    results["img_shape"] = results["ori_shape"] = image.shape[:2]
    return results


def _is_deep(path: str | Path) -> bool:
    with suppress(InputError), open_image(path) as stored:  # OpenCV may know a file that we cannot open
        return bool((raster := raster_of(stored)) and raster.is_deep)
    return False


# A deep picture goes on in float32, from 0 to 255, and these usual steps take only 8 bits.
@replaces(mmcv, "imresize")
@replaces(geometric, "imresize")
def _resize(
    imresize: Callable,
    img: np.ndarray,
    size: tuple[int, int],
    return_scale: bool = False,
    interpolation: str = "bilinear",
    out: np.ndarray | None = None,
    backend: str | None = None,
) -> Any:
    if backend != "pillow" or img.dtype != np.float32 or img.ndim != 3:
        return imresize(img, size, return_scale, interpolation, out, backend)
    resized = DeepImage(img).resize(size, geometric.pillow_interp_codes[interpolation]).values
    return (resized, size[0] / img.shape[1], size[1] / img.shape[0]) if return_scale else resized


@replaces(PhotoMetricDistortion, "convert")
def _convert(original: Callable, step: Any, img: np.ndarray, alpha: float = 1, beta: float = 0) -> np.ndarray:
    if img.dtype != np.float32:
        return original(step, img, alpha, beta)
    return np.clip(img * alpha + beta, 0, 255)


@replaces(PhotoMetricDistortion, "saturation")
def _saturation(original: Callable, step: Any, img: np.ndarray) -> np.ndarray:
    if img.dtype != np.float32:
        return original(step, img)
    if not np.random.randint(2):
        return img
    hsv = mmcv.bgr2hsv(img)  # OpenCV gives floats a saturation up to 1, and a hue in whole degrees
    hsv[..., 1] = np.minimum(hsv[..., 1] * np.random.uniform(step.saturation_lower, step.saturation_upper), 1)
    return mmcv.hsv2bgr(hsv)


@replaces(PhotoMetricDistortion, "hue")
def _hue(original: Callable, step: Any, img: np.ndarray) -> np.ndarray:
    if img.dtype != np.float32:
        return original(step, img)
    if not np.random.randint(2):
        return img
    hsv = mmcv.bgr2hsv(img)
    hsv[..., 0] = (hsv[..., 0] + 2 * np.random.randint(-step.hue_delta, step.hue_delta)) % 360
    return mmcv.hsv2bgr(hsv)


@mmseg.registry.TRANSFORMS.register_module()
class RandomScaledCrop(BaseTransform):
    """A crop of at most `crop_size`, from the picture enlarged by a factor within `ratio_range`.

    It crops first, so that a large picture is never resized whole.
    """

    def __init__(
        self, crop_size: tuple[int, int], ratio_range: tuple[float, float], cat_max_ratio: float = 0.75
    ) -> None:
        if not 0 < ratio_range[0] <= ratio_range[1] or min(crop_size) < 1:
            raise InputError(f"the scale and the crop must be above 0, not {ratio_range} and {crop_size}")
        self.crop_size, self.ratio_range, self.cat_max_ratio = crop_size, ratio_range, cat_max_ratio

    def transform(self, results: dict) -> dict:
        ratio = math.exp(np.random.uniform(*np.log(self.ratio_range)))
        source = tuple(max(1, round(side / ratio)) for side in self.crop_size)
        results = RandomCrop(source, self.cat_max_ratio)(results)
        height, width = (
            max(1, round(side * found / asked))
            for side, found, asked in zip(self.crop_size, results["img_shape"], source, strict=True)
        )
        # OpenCV's nearest neighbour would shift the mask by half a pixel against its picture.
        return Resize(scale=(width, height), backend="pillow")(results)


def warn(message: str) -> None:
    print_log(message, "current", logging.WARNING)


def sampled(records: list[dict]) -> list[dict]:
    return records[:: len(records) // (_MOST_CHECKED + 1) + 1]


def survey(records: list, look: Callable[[Any], Finding], what: str) -> list[Finding]:
    """`look` at each record. Each rank takes a share, and all ranks return or raise together."""
    rank, ranks = get_dist_info()
    records = records[rank::ranks]
    findings, fault = [], None
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with Reporter(quiet=rank > 0) as reporter:
            findings = list(reporter.track(pool.map(look, records), f"Checking {what}", len(records)))
    except InputError as error:
        fault = str(error)
    finally:
        pool.shutdown(cancel_futures=True)
    shares = all_gather_object((findings, fault))
    for _, fault in shares:
        if fault:
            raise InputError(fault)
    return [finding for share, _ in shares for finding in share]


def upright_size(path: str | Path, expected: tuple[int, int] | None = None) -> tuple[int, int]:
    """From the header alone, unless that gives another size than the one `expected`."""
    size = opening.upright_size(path, from_header=True)
    return size if expected in (None, size) else opening.upright_size(path)


def check_pictures(dataset: BaseDataset) -> None:
    """Load pictures by the pipeline's own first step: each must decode, fit its mask and show something."""
    for part in _parts(dataset):
        load: Any = next(iter(part.pipeline.transforms), None)
        if type(load) is not LoadImageFromFile or load.backend_args:
            continue
        records = records_of(part)
        if reader := load.reader:
            brightness.survey([one["img_path"] for one in records], reader.pixel_range, warn, reader.option)
        found = survey(sampled(records), functools.partial(_misfit, load), "pictures")
        if misfits := list(filter(None, found)):
            raise InputError(f"{misfits[0]} ({len(misfits)} such). Resize or turn one to fit the other")


def records_of(dataset: BaseDataset) -> list[dict]:
    """Each once, even where a wrapper repeats it, and with only a count of its `objects`, to save memory."""
    records = (part.get_data_info(index) for part in _parts(dataset) for index in range(len(part)))
    return [{"objects": len(record.pop("instances", ())), **record} for record in records]


def _parts(dataset: BaseDataset) -> Iterator[Any]:
    """The datasets inside wrappers that repeat or join them."""
    if hasattr(dataset, "datasets") or hasattr(dataset, "dataset"):
        for inner in getattr(dataset, "datasets", None) or [dataset.dataset]:
            yield from _parts(inner)
    elif hasattr(dataset, "get_data_info") and len(dataset):
        yield dataset


def _misfit(load: LoadImageFromFile, record: dict) -> str | None:
    path, mask = record["img_path"], record.get("seg_map_path")
    try:
        loaded = load({"img_path": path})
    except InputError:
        raise
    except Exception as error:  # OpenCV and mmcv raise many types
        raise InputError(f"cannot read {path}: {error}") from None
    if not loaded or not mask:
        return None
    size = loaded["img"].shape[1::-1]
    mask_size = upright_size(mask, size)
    return None if mask_size == size else f"{path} loads as {size}, and its mask {mask} as {mask_size}"


def stored_header(path: str | Path) -> tuple[tuple[int, int], int]:
    """The size as stored, and the orientation."""
    with open_image(path) as stored:
        return stored.size, orientation(stored, from_header=True)

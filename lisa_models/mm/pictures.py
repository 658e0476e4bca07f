"""The project's picture reader inside mm* pipelines, and a look at what a pipeline makes of its pictures."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmengine.dataset import BaseDataset
from mmengine.fileio import get_local_path

from lisa_models.errors import InputError
from lisa_models.mm import deep_pixels
from lisa_models.mm.survey import survey, warn
from lisa_models.pictures import opening
from lisa_models.pictures import survey as brightness
from lisa_models.pictures.picture import AnyImage, to_array
from lisa_models.pictures.pixel_range import checked_pixel_range
from lisa_models.pictures.reading import read_picture

BACKEND = "lisa"
MOST_CHECKED = 5000  # pictures of one dataset: all of COCO's or ADE20K's validation set

_TEMPLATE_SETTING = "pixel_range = ({low}, {high})"
_LOADER_SETTING = f"LoadImageFromFile the arguments imdecode_backend={BACKEND!r}, {_TEMPLATE_SETTING}"


@dataclass(frozen=True)
class _Reader:
    """Unpickling one imports this package, which is how a spawned worker comes to know the backend."""

    pixel_range: Sequence[float] | None

    def __call__(self, path: str | Path) -> AnyImage:
        return read_picture(path, pixel_range=self.pixel_range, option=_TEMPLATE_SETTING)


def to_bgr(picture: AnyImage, to_float32: bool) -> np.ndarray:
    """As pipelines take it. A deep picture is in float32 in any case."""
    return np.array(to_array(picture)[..., ::-1], np.float32 if to_float32 else None, order="C")


def add_reader_backend() -> None:
    """Let `LoadImageFromFile` take `imdecode_backend="lisa"`, and with it `pixel_range`.

    A transform of our own would not do: the inferencers look for this one by name, and refuse any other.
    """
    set_up, load = LoadImageFromFile.__init__, LoadImageFromFile.transform

    @functools.wraps(set_up)
    def set_up_reader(self: Any, *arguments: Any, pixel_range: Any = None, **options: Any) -> None:
        set_up(self, *arguments, **options)
        if self.imdecode_backend == BACKEND and self.color_type == "color":
            self.reader = _Reader(checked_pixel_range(pixel_range))
        elif self.imdecode_backend == BACKEND or pixel_range is not None:
            raise InputError(f"pixel_range needs imdecode_backend={BACKEND!r}, and that color_type='color'")

    @functools.wraps(load)
    def load_with_reader(self: Any, results: dict) -> dict | None:
        if not hasattr(self, "reader"):
            return load(self, results)
        with get_local_path(results["img_path"], self.backend_args) as path:
            image = results["img"] = to_bgr(self.reader(path), self.to_float32)
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results

    LoadImageFromFile.__init__ = set_up_reader
    LoadImageFromFile.transform = load_with_reader
    deep_pixels.apply()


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
        if load.color_type == "color":
            paths = [part.get_data_info(index)["img_path"] for index in range(len(part))]
            if reader := getattr(load, "reader", None):
                brightness.survey(paths, reader.pixel_range, warn, _TEMPLATE_SETTING)
            else:
                brightness.survey(paths, None, warn, _LOADER_SETTING)
        indices = range(0, len(part), -(-len(part) // MOST_CHECKED))
        if misfits := list(filter(None, survey(part, indices, functools.partial(_misfit, load), "pictures"))):
            raise InputError(f"{misfits[0]} ({len(misfits)} such). Resize or turn one to fit the other")


def _parts(dataset: BaseDataset) -> Iterator[Any]:
    """The datasets inside wrappers that repeat or join them."""
    if hasattr(dataset, "datasets") or hasattr(dataset, "dataset"):
        for inner in getattr(dataset, "datasets", None) or [dataset.dataset]:
            yield from _parts(inner)
    elif hasattr(dataset, "pipeline") and len(dataset):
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

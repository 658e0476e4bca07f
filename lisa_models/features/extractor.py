"""One picture's way through a model: its size, its padding, its tiles, and the record of all three."""

import itertools
import json
import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.features.maps import Cuts, Mosaic, cut, open_network
from lisa_models.features.options import DTYPES, MAX_PATCHES, Options
from lisa_models.pictures.opening import MAX_PIXELS, open_image, upright
from lisa_models.pictures.picture import AnyImage, check_channels, to_array, to_rgb
from lisa_models.pictures.reading import read_picture
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Hardware, Precision, choose_hardware

FORMAT_VERSION = 1
SUGGESTED_TILE_PATCHES = 128  # along a side

Record = dict[str, Any]


class Extractor:
    def __init__(self, model: str, options: Options, hardware: Hardware, say: Callable[[str], None]) -> None:
        self.options = options
        self._network, self._preprocessing, description = open_network(model, options, say)
        self._network.encoder.to(hardware)
        check_channels(self._preprocessing["input_size"][0])
        self._stride = self._network.strides[-1]
        self._layers = self._checked_layers()
        self._tile, self._overlap = self._whole_tiles()
        self.pixel_range = options.pixel_range or self._preprocessing.get("pixel_range")
        self.settings: Record = _as_json(
            description
            | {"layers": self._layers, "dtype": options.dtype, "precision": hardware.scoring_precision}
            | {"img_size": options.img_size, "scale": options.scale}
            | {"tile": self._tile, "overlap": self._overlap, "pixel_range": self.pixel_range}
            | {name: self._preprocessing[name] for name in ("mean", "std", "interpolation")}
        )
        if options.img_size:
            self.check_size("each picture", *options.img_size)

    def check_size(self, name: str, height: int, width: int) -> int:
        """The number of patches in a picture of this size, unless it is past a limit."""
        named, patch, limit = self.options.named, self._network.patch_size, self.options.max_patches
        height, width = self._resized(height, width)
        if (self.options.scale or self.options.img_size) and height * width > MAX_PIXELS:
            raise InputError(
                f"{name} would be resized to over {MAX_PIXELS:,} pixels. "
                f"Give a smaller {named('scale' if self.options.scale else 'img_size')}."
            )
        down, across = self._cuts(height, width)
        if (count := down.length * across.length // patch**2) > limit:
            side = (
                max(1, min(SUGGESTED_TILE_PATCHES, math.isqrt(limit)) * patch // self._stride) * self._stride
            )
            raise InputError(
                f"{'a tile of ' if self._tile else ''}{name} makes {count:,} patches, "
                f"and the limit is {limit:,}. Cut tiles with {named('tile', side)}, or raise "
                f"{named('max_patches')} if you have the memory."
            )
        return count * len(down.starts) * len(across.starts)

    def check_file(self, path: Path) -> int:
        """`check_size`, from the header alone. No limit depends on which way up the picture is."""
        if path.exists() and not path.is_file():  # a pipe could be read only once
            raise InputError(f"cannot read {path}: it is not a regular file")
        with open_image(path) as stored:
            width, height = stored.size
        return self.check_size(str(path), height, width)

    def read(self, path: Path) -> AnyImage:
        return read_picture(path, pixel_range=self.pixel_range, option=self.options.pixel_range_hint)

    def steps(self, picture: AnyImage) -> int:
        """How often `extract` calls `after_layer`."""
        down, across = self._cuts(*self._resized(picture.height, picture.width))
        return len(down.starts) * len(across.starts) * len(self._network.strides)

    def extract(
        self, name: str, picture: AnyImage, after_layer: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, Tensor], Record]:
        """A file's tensors and its metadata, for an upright RGB picture."""
        height, width = self._resized(picture.height, picture.width)
        down, across = self._cuts(height, width)
        try:
            maps, pooled = self._run(self._fitted(picture, height, width), down, across, after_layer)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                remedy = f"Give a {'smaller ' if self._tile else ''}{self.options.named('tile')}"
                raise InputError(f"out of memory on {name}. {remedy}.") from None
            raise
        tensors, places = {"pooled": self._stored(name, pooled)}, {}
        for layer in self._layers:
            key = "patches" if layer == self._layers[-1] else f"patches.{layer}"
            stride = self._network.strides[layer]
            # A pyramid's finer maps have cells that hold only padding.
            seen = maps.pop(layer)[: math.ceil(height / stride), : math.ceil(width / stride)]
            tensors[key] = self._stored(name, seen)
            cell = [stride * picture.height / height, stride * picture.width / width]
            places[key] = {"layer": layer, "stride": stride, "cell_size": cell}
        record = {
            "format_version": FORMAT_VERSION,
            "picture_size": [picture.height, picture.width],
            "input_size": [height, width],
            "padding": [-height % self._stride, -width % self._stride],
            "tiles": {"size": [down.length, across.length], "tops": down.starts, "lefts": across.starts},
            "maps": places,
            "settings": self.settings,
        }
        return tensors, _as_json(record)

    def _run(
        self, picture: AnyImage, down: Cuts, across: Cuts, after_layer: Callable[[], None]
    ) -> tuple[dict[int, Tensor], Tensor]:
        mean, std = (torch.tensor(self._preprocessing[name]).float() for name in ("mean", "std"))
        mosaics = {layer: Mosaic(down, across, self._network.strides[layer]) for layer in self._layers}
        vectors = []
        for (row, top), (column, left) in itertools.product(enumerate(down.starts), enumerate(across.starts)):
            tile = self._tile_of(picture, top, left, down.length, across.length)
            tile = tile.div_(255).sub_(mean).div_(std).permute(2, 0, 1)
            maps, pooled = self._network(tile, self._layers, after_layer)
            vectors.append(pooled)
            for layer, mosaic in mosaics.items():
                mosaic.add(row, column, maps.pop(layer))
        return {layer: mosaic.map for layer, mosaic in mosaics.items()}, torch.stack(vectors).mean(0)

    def _fitted(self, picture: AnyImage, height: int, width: int) -> AnyImage:
        interpolation = Image.Resampling[self._preprocessing["interpolation"].upper()]
        return picture if (width, height) == picture.size else picture.resize((width, height), interpolation)

    def _tile_of(self, picture: AnyImage, top: int, left: int, height: int, width: int) -> Tensor:
        """`(H, W, channels)` from 0 to 255, mirrored at the bottom and the right to fill the last patches."""
        part = picture.crop((left, top, min(left + width, picture.width), min(top + height, picture.height)))
        pixels = to_array(part, self._preprocessing["input_size"][0])
        padding = (0, height - part.height), (0, width - part.width), (0, 0)
        return torch.from_numpy(np.pad(pixels, padding, "symmetric")).float()

    def _stored(self, name: str, features: Tensor) -> Tensor:
        dtype, named = DTYPES[self.options.dtype], self.options.named
        largest = max(abs(end.item()) for end in features.aminmax())
        if not math.isfinite(largest):
            in_half = self.settings["precision"] != "fp32"
            remedy = f"Set {named('precision')} to fp32" if in_half else "Check its weights"
            raise InputError(f"the model's features of {name} are not finite. {remedy}.")
        if largest > torch.finfo(dtype).max:
            raise InputError(
                f"the features of {name} reach {largest:.3g}, which overflows {self.options.dtype}. "
                f"Set {named('dtype')} to bf16 or fp32."
            )
        return features.to(dtype).contiguous()

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if self.options.img_size:
            return self.options.img_size[0], self.options.img_size[1]
        scale = min(self.options.scale or 1, MAX_PIXELS)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _cuts(self, height: int, width: int) -> tuple[Cuts, Cuts]:
        down, across = (
            cut(side + -side % self._stride, self._tile, self._overlap or 0, self._stride)
            for side in (height, width)
        )
        return down, across

    def _checked_layers(self) -> list[int]:
        count = len(self._network.strides)
        if outside := [layer for layer in self.options.layers if not -count <= layer < count]:
            raise InputError(
                f"{self.options.named('layers')} names layer {outside[0]}, "
                f"but the model's are 0 to {count - 1}."
            )
        return sorted({int(layer) % count for layer in self.options.layers})

    def _whole_tiles(self) -> tuple[int | None, int | None]:
        """A tile is rounded down to whole patches, and the overlap up, as far as half a tile."""
        tile, overlap, stride = self.options.tile, self.options.overlap, self._stride
        if tile is None:
            return None, None
        if tile < 2 * stride:
            raise InputError(
                f"{self.options.named('tile')} is in pixels, and takes at least {2 * stride} for this model; "
                f"not {tile}."
            )
        patches = tile // stride
        shared = math.ceil((tile / 8 if overlap is None else overlap) / stride)
        return patches * stride, min(shared, patches // 2) * stride


def _as_json(record: Record) -> Record:
    """As a file gives it back, so that the two compare equal. NumPy's numbers become Python's."""
    return json.loads(json.dumps(record, default=lambda number: number.item()))


def extract_features(
    model: str | os.PathLike,
    picture: str | os.PathLike | Image.Image,
    *,
    attention: str | None = None,
    model_kwargs: dict[str, Any] | None = None,
    layers: Sequence[int] = (-1,),
    dtype: str = "fp32",
    img_size: int | tuple[int, int] | None = None,
    scale: float | None = None,
    tile: int | None = None,
    overlap: int | None = None,
    max_patches: int = MAX_PATCHES,
    pixel_range: Sequence[float] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors that `lisa features` would write, `patches` and `pooled`, and their metadata.

    Args:
        model: a pretrained model's name, a Hugging Face name or a folder. Each call opens it anew.
        picture: a file, or a Pillow image of 8 bits.
        attention: `"landmark"` or `"softmax"`. By default a ViT's softmax becomes landmark attention.
        model_kwargs: landmark attention's options, and any that one of timm's own models must be built with.
        layers: blocks, or a pyramid's stages. The deepest is `patches`, and the others `patches.N`.
        dtype: of the result: `"fp32"`, `"fp16"` or `"bf16"`.
        img_size: resize to this side, or to this height and width. By default the picture keeps its size.
        scale: resize by this factor.
        tile: cut a larger picture into tiles of this side, in pixels, and blend their maps.
        overlap: the least that tiles share, in pixels; by default an eighth of a tile.
        max_patches: a picture or tile of more patches is refused.
        pixel_range: the values of black and white in a file of over 8 bits.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`; by default a CUDA GPU if there is one.
        precision: of the arithmetic; by default fp32 on a CPU, and mixed on a CUDA GPU.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is a name or a folder, not a {type(model).__name__}; save it in a folder")
    if not isinstance(picture, str | os.PathLike | Image.Image):
        raise TypeError(f"picture is a path or a Pillow image, not a {type(picture).__name__}")
    if precision not in list(Precision):
        raise InputError(f"precision= takes one of {', '.join(Precision)}; not {precision!r}.")
    options = Options(
        attention=attention,
        model_kwargs=model_kwargs or {},
        layers=layers,
        dtype=dtype,
        img_size=(img_size, img_size) if isinstance(img_size, int) else img_size,
        scale=scale,
        tile=tile,
        overlap=overlap,
        max_patches=max_patches,
        pixel_range=pixel_range,
    )
    hardware = choose_hardware(str(device), Precision(precision))
    extractor = Extractor(os.fspath(model), options, hardware, warnings.warn)
    if isinstance(picture, Image.Image):
        if pixel_range or picture.mode.startswith(("I", "F")):
            raise InputError(
                "pixels of over 8 bits, and pixel_range=, need the picture's file. Give its path."
            )
        extractor.check_size("the picture", picture.height, picture.width)
        return extractor.extract("the picture", to_rgb(upright(picture)))
    path = Path(picture)
    extractor.check_file(path)
    survey([path], extractor.pixel_range, warnings.warn, options.pixel_range_hint, is_saved=not pixel_range)
    return extractor.extract(str(path), extractor.read(path))

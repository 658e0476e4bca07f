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
from torch import Tensor, nn

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.features.maps import Cuts, Mosaic, Network, cut
from lisa_models.features.options import DTYPES, MAX_PATCHES, Options
from lisa_models.ops import record_landmarks
from lisa_models.pictures.opening import MAX_PIXELS, open_image, upright
from lisa_models.pictures.picture import AnyImage, DeepImage, check_channels, to_array, to_rgb
from lisa_models.pictures.pixel_range import to_shares
from lisa_models.pictures.reading import read_picture
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Hardware, Precision, choose_hardware

FORMAT_VERSION = 2  # which added `error` and `work`
SUGGESTED_TILE_PATCHES = 128  # along a side

Record = dict[str, Any]
Picture = str | os.PathLike | Image.Image | np.ndarray


class FeatureExtractor:
    """Opens a model once. Called on a picture, it returns the tensors that `lisa features` would write.

    Args:
        model: a pretrained model's name, a Hugging Face name or a folder; or a ViT from timm or
            transformers, or any model of ours. An object is copied, and stays as it is.
        attention: `"landmark"` or `"softmax"`. By default a ViT's softmax becomes landmark attention.
        tolerance: the error that landmark attention may make in each head (0.08).
        model_kwargs: its other options, and any that one of timm's own models must be built with.
        layers: blocks, or a pyramid's stages. The deepest is `patches`, and the others `patches.N`.
        dtype: of the result: `"fp32"`, `"fp16"` or `"bf16"`.
        img_size: resize to this side, or to this height and width. By default the picture keeps its size.
        scale: resize by this factor.
        tile: cut a larger picture into tiles of this side, in pixels, and blend their maps.
        overlap: the least that tiles share, in pixels; by default an eighth of a tile.
        max_patches: a picture or tile of more patches is refused.
        pixel_range: the values of black and white in a picture of over 8 bits.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`; by default a CUDA GPU if there is one.
        precision: of the arithmetic; by default as `optimize` chooses on a CPU, and mixed on a CUDA GPU.
    """

    def __init__(
        self,
        model: str | os.PathLike | nn.Module,
        *,
        attention: str | None = None,
        tolerance: float | None = None,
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
    ) -> None:
        if precision not in list(Precision):
            raise InputError(f"precision= takes one of {', '.join(Precision)}; not {precision!r}.")
        options = Options(
            attention=attention,
            model_kwargs=(model_kwargs or {}) | ({} if tolerance is None else {"tolerance": tolerance}),
            layers=layers,
            dtype=dtype,
            img_size=(img_size, img_size) if isinstance(img_size, int) else img_size,
            scale=scale,
            tile=tile,
            overlap=overlap,
            max_patches=max_patches,
            pixel_range=pixel_range,
        )
        source = model if isinstance(model, nn.Module) else os.fspath(model)
        hardware = choose_hardware(str(device), Precision(precision))
        self._extractor = Extractor(source, options, hardware, warnings.warn)

    def __call__(self, picture: Picture) -> tuple[dict[str, Tensor], Record]:
        """The tensors `patches` and `pooled`, on the CPU, and their metadata.

        Args:
            picture: a file, a Pillow image, or a NumPy array of shape `(H, W)`, `(H, W, 1)` or `(H, W, 3)`
                in RGB. Pixels of any other type than `uint8` need a `pixel_range`, unless a file states one.
        """
        extractor = self._extractor
        if isinstance(picture, str | os.PathLike):
            extractor.check_file(path := Path(picture))
            extractor.survey([path], warnings.warn)
            return extractor.extract(str(path), extractor.read(path))
        image = _from_memory(picture, extractor.pixel_range)
        extractor.check_size("the picture", image.height, image.width)
        return extractor.extract("the picture", image)


def extract_features(
    model: str | os.PathLike | nn.Module, picture: Picture, **options: Any
) -> tuple[dict[str, Tensor], Record]:
    """`FeatureExtractor(model, **options)(picture)`, for one picture: each call opens the model anew."""
    return FeatureExtractor(model, **options)(picture)


def _from_memory(picture: Image.Image | np.ndarray, pixel_range: Sequence[float] | None) -> AnyImage:
    if isinstance(picture, Image.Image):
        if not picture.mode.startswith(("I", "F")):
            return to_rgb(upright(picture))
        picture = np.asarray(upright(picture))
    if not isinstance(picture, np.ndarray):
        raise TypeError(
            f"a picture is a path, a Pillow image or a NumPy array, not a {type(picture).__name__}"
        )
    if picture.ndim < 2 or picture.shape[2:] not in ((), (1,), (3,)) or not picture.size:
        raise InputError(f"an array must have the shape (H, W), (H, W, 1) or (H, W, 3); not {picture.shape}.")
    values = np.atleast_3d(picture)
    if values.dtype == np.uint8:
        return Image.fromarray(np.broadcast_to(values, (*values.shape[:2], 3)))
    if not pixel_range:
        raise InputError(
            f"{values.dtype} pixels have no fixed black and white. Give them, as in pixel_range=(0, 1) "
            "or pixel_range=(0, 4095)."
        )
    return DeepImage(255 * to_shares(values, pixel_range))


class Extractor:
    """What `FeatureExtractor` and `lisa features` share."""

    def __init__(
        self, model: str | nn.Module, options: Options, hardware: Hardware, say: Callable[[str], None]
    ) -> None:
        self.options = options
        self._network = Network(model, options, hardware, say)
        self._preprocessing = self._network.preprocessing
        check_channels(self._preprocessing["input_size"][0])
        self._stride = self._network.strides[-1]
        self._layers = self._checked_layers()
        self._tile, self._overlap = self._whole_tiles()
        self.pixel_range = options.pixel_range or self._preprocessing.get("pixel_range")
        self.settings: Record = _as_json(
            self._network.description
            | {"layers": self._layers, "dtype": options.dtype, "precision": self._network.precision}
            | {"img_size": options.img_size, "scale": options.scale}
            | {"tile": self._tile, "overlap": self._overlap, "pixel_range": self.pixel_range}
            | {name: self._preprocessing[name] for name in ("mean", "std", "interpolation")}
        )
        if options.img_size:
            self.check_size("each picture", *options.img_size)

    def check_size(self, name: str, height: int, width: int) -> int:
        """The number of patches in a picture of this size, unless it is past a limit."""
        named, patch, limit = self.options.named, self._network.encoder.patch_size, self.options.max_patches
        height, width = self._resized(height, width)
        if (self.options.scale or self.options.img_size) and height * width > MAX_PIXELS:
            raise InputError(
                f"{name} would be resized to over {MAX_PIXELS:,} pixels. "
                f"Give a smaller {named('scale' if self.options.scale else 'img_size')}."
            )
        down, across = self._cuts(height, width)
        if (count := down.length * across.length // patch**2) > limit:
            largest = min(SUGGESTED_TILE_PATCHES, math.isqrt(limit)) * patch
            side = max(1, largest // self._stride) * self._stride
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

    def survey(self, paths: Sequence[Path], say: Callable[[str], None]) -> None:
        is_saved = not self.options.pixel_range
        survey(paths, self.pixel_range, say, self.options.pixel_range_hint, is_saved=is_saved)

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
        (down, across), resized = self._cuts(height, width), picture
        try:
            if (width, height) != picture.size:
                filter_name = self._preprocessing["interpolation"].upper()
                resized = picture.resize((width, height), Image.Resampling[filter_name])
            with record_landmarks() as measured:
                maps, pooled = self._run(resized, down, across, after_layer)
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
        is_landmark = "landmark" in self.settings["attention"]
        record = {
            "format_version": FORMAT_VERSION,
            "picture_size": [picture.height, picture.width],
            "input_size": [height, width],
            "padding": [-height % self._stride, -width % self._stride],
            "tiles": {"size": [down.length, across.length], "tops": down.starts, "lefts": across.starts},
            "maps": places,
            "error": measured.error if is_landmark else None,
            "work": measured.work if is_landmark else None,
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
        tile, overlap, stride = self._tile, self._overlap or 0, self._stride
        return cut(height, tile, overlap, stride), cut(width, tile, overlap, stride)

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

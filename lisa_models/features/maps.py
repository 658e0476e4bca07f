"""A ViT of any library, or one of our pyramids, as a function from pixels to maps."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.features.options import ATTENTIONS, Options
from lisa_models.layers.factory import ATTENTION_OPTIONS
from lisa_models.loading.encoder import Encoder, layers_of
from lisa_models.loading.names import recorded_name, resolve
from lisa_models.loading.opening import Opened, open_model
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import to_tokens
from lisa_models.models.folder import options_of
from lisa_models.models.lisa_deit import VisionTransformer
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.storage.transformers_format import UnlikeOurViT
from lisa_models.swap.linearize import linearize


class Network:
    """Its layers are a ViT's blocks or a pyramid's stages, and each has a stride in pixels."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._layers, self._prefix = layers_of(encoder.model)
        self.strides = getattr(encoder.model, "reductions", [encoder.patch_size] * len(self._layers))

    @property
    def patch_size(self) -> int:
        """For counting work."""
        return self.encoder.patch_size

    def __call__(
        self, pixels: Tensor, layers: Sequence[int], after_layer: Callable[[], None]
    ) -> tuple[dict[int, Tensor], Tensor]:
        """Each of `layers` as `(rows, columns, C)`, and the pooled vector, in fp32 on the CPU.

        `pixels` is `(channels, H, W)`, with sides that the last stride divides.
        """
        maps: dict[int, Tensor] = {}
        last = len(self._layers) - 1

        def grid(layer: int) -> tuple[int, int]:
            return pixels.shape[1] // self.strides[layer], pixels.shape[2] // self.strides[layer]

        def watch(layer: int, module: Any, inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if output.ndim == 3 and output.shape[1] != self._prefix + grid(layer)[0] * grid(layer)[1]:
                raise InputError(
                    f"the model's tokens are not one for each square of {self.strides[layer]} pixels, "
                    "so they make no map. Choose a ViT with square patches."
                )
            if layer in layers and layer != last:
                patches = output[:, self._prefix :] if output.ndim == 3 else to_tokens(output)
                maps[layer] = patches[0].float().cpu().unflatten(0, grid(layer))
            after_layer()

        with ExitStack() as hooks:
            for layer, module in enumerate(self._layers):
                hooks.enter_context(module.register_forward_hook(partial(watch, layer)))
            features = self.encoder(pixels[None].to(self.encoder.device))
        if last in layers:
            maps[last] = features.patches[0].cpu().unflatten(0, grid(last))
        return maps, features.summary[0].cpu().clone()  # a class token is a view of all the tokens


class OpenedModel(NamedTuple):
    network: Network
    preprocessing: dict[str, Any]
    description: dict[str, Any]  # for the files' metadata


def open_network(name: str, options: Options, say: Callable[[str], None]) -> OpenedModel:
    opened = _open(name, options, say)
    encoder, preprocessing = opened.encoder(), opened.preprocessing
    fingerprint = _fingerprint(encoder.model)
    if isinstance(encoder.model, Backbone):
        attention, settings = _set_own_attention(name, encoder.model, options)
    else:
        attention = options.attention or "landmark"
        linearize(encoder.model, attention, **options.landmark_options)
        settings = asdict(LandmarkOptions(**options.landmark_options)) if attention == "landmark" else {}
    description: dict[str, Any] = {
        "model": recorded_name(name),
        "model_sha256": fingerprint,
        "attention": attention,
    }
    description |= {"model_options": options.constructor_options} if options.constructor_options else {}
    return OpenedModel(Network(encoder), preprocessing, description | {"attention_options": settings})


def _open(name: str, options: Options, say: Callable[[str], None]) -> Opened:
    source = resolve(name)
    is_timms = source.kind in ("registered", "timm") and not source.is_ours
    if options.constructor_options and not is_timms:
        raise InputError(
            f"{options.named('model_kwargs')} takes landmarks, window and exact_below, and other options "
            f"only for timm's own models. Leave out {', '.join(options.constructor_options)}."
        )
    if not is_timms and source.kind != "timm":
        with suppress(UnlikeOurViT):  # transformers is optional, and our ViT equals most of its models
            return open_model(source, "teacher", say)
    return open_model(source, "native", say, **options.constructor_options)


def _set_own_attention(name: str, model: Any, options: Options) -> tuple[str, dict[str, Any]]:
    """One of our models keeps what it was saved with, unless that is a ViT's softmax or the user says so."""
    saved, settings = _attention_of(model)
    if isinstance(model, VisionTransformer) and saved in ATTENTIONS:
        wanted = options.attention or "landmark"
        if wanted != saved:
            linearize(model, wanted, **options.landmark_options)
        elif options.landmark_options:
            linearize(model, wanted, **settings | options.landmark_options)
    elif options.landmark_options or options.attention not in (None, saved):
        raise InputError(
            f"{name} runs only with the attention that it was saved with, {saved!r}. "
            f"Leave out {options.named('model_kwargs' if options.landmark_options else 'attention')}."
        )
    return _attention_of(model)


def _attention_of(model: Backbone) -> tuple[str, dict[str, Any]]:
    recorded = model.resolved_options()
    names = (*ATTENTION_OPTIONS, "blocks", "linear_stages")
    return recorded["attention"], {name: recorded[name] for name in names if recorded.get(name) is not None}


def _fingerprint(model: Any) -> str:
    """Of the weights and the options, so that it is the same wherever the model is kept."""
    options = model.config.to_dict() if hasattr(model, "config") else options_of(model)
    kept = {
        key: value for key, value in options.items() if key not in ("_name_or_path", "transformers_version")
    }
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Cuts(NamedTuple):
    """The tiles along one axis, in pixels. All are equally long, so that the model sees one size."""

    starts: list[int]
    length: int

    def shares(self, stride: int) -> list[Tensor]:
        """How much each tile counts in each of its cells. It fades out towards a neighbour, with no seam."""
        cells, starts = self.length // stride, [start // stride for start in self.starts]
        centres, total, weights = torch.arange(cells) + 0.5, torch.zeros(starts[-1] + cells), []
        for start in starts:
            weight = torch.minimum(centres, cells - centres)  # the distance to the tile's nearer end
            total[start : start + cells] += weight
            weights.append(weight)
        return [weight / total[start : start + cells] for start, weight in zip(starts, weights, strict=True)]


def cut(side: int, tile: int | None, overlap: int, stride: int) -> Cuts:
    """The fewest tiles that overlap by at least `overlap`, evenly spread. `stride` divides every length."""
    if tile is None or side <= tile:
        return Cuts([0], side)
    gaps, room = math.ceil((side - tile) / (tile - overlap)), (side - tile) // stride
    return Cuts([stride * (index * room // gaps) for index in range(gaps + 1)], tile)


class Mosaic:
    """One layer's map of the whole picture, to which the tiles are added."""

    def __init__(self, down: Cuts, across: Cuts, stride: int) -> None:
        self._down, self._across, self._stride = down, across, stride
        self._shares = down.shares(stride), across.shares(stride)
        self.map = torch.empty(0)

    def add(self, row: int, column: int, tile: Tensor) -> None:
        """`tile` is `(rows, columns, C)`."""
        if not self.map.numel():
            sides = ((cuts.starts[-1] + cuts.length) // self._stride for cuts in (self._down, self._across))
            self.map = tile.new_zeros(*sides, tile.shape[2])
        top, left = self._down.starts[row] // self._stride, self._across.starts[column] // self._stride
        share = torch.outer(self._shares[0][row], self._shares[1][column])
        self.map[top : top + tile.shape[0], left : left + tile.shape[1]].addcmul_(tile, share[..., None])

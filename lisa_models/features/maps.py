"""Any ViT, or one of our pyramids, as a function from pixels to maps; and the blending of tiles."""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.layers import Format, PatchEmbed
from timm.models import Eva
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.features.options import ATTENTIONS, Options
from lisa_models.inference.optimize import optimize_for
from lisa_models.layers.factory import ATTENTION_OPTIONS
from lisa_models.loading.encoder import Encoder, encoder_of, is_pyramid, layers_of, vision_tower
from lisa_models.loading.names import recorded_name, resolve
from lisa_models.loading.opening import Opened, open_model
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import to_tokens
from lisa_models.models.folder import options_of, preprocessing_of
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.runtime.hardware import Hardware
from lisa_models.storage.repository import Repository
from lisa_models.storage.transformers_format import UnlikeOurViT, read_preprocessing
from lisa_models.swap import trainable
from lisa_models.swap.linearize import linearize


class Network:
    """Its layers are a ViT's blocks or a pyramid's stages, and each has a stride in pixels."""

    def __init__(
        self, source: str | nn.Module, options: Options, hardware: Hardware, say: Callable[[str], None]
    ) -> None:
        if isinstance(source, nn.Module):
            name, (model, self.preprocessing) = type(source).__name__, _copy(source, options, say)
        else:
            opened = _open(source, options, say)
            name, model, self.preprocessing = recorded_name(source), opened.model, opened.preprocessing
        self.description: dict[str, Any] = {"model": name, "model_sha256": _fingerprint(model)}  # metadata
        if options.constructor_options:
            self.description["model_options"] = options.constructor_options
        attention, settings = _set_attention(name, model, options)
        self.description |= {"attention": attention, "attention_options": settings}
        (model,), self.precision = optimize_for(hardware, model)
        self.encoder = encoder_of(model)
        if is_pyramid(model):  # whose own encoder would keep every stage
            self.encoder = Encoder(model, self.encoder.patch_size)
        self.encoder.to(hardware).classifies = False
        self._layers, self._prefix = layers_of(model)
        self.strides = getattr(model, "reductions", [self.encoder.patch_size] * len(self._layers))

    def __call__(
        self, pixels: Tensor, layers: Sequence[int], after_layer: Callable[[], None]
    ) -> tuple[dict[int, Tensor], Tensor]:
        """Each of `layers` as `(rows, columns, C)`, and the pooled vector, in fp32 on the CPU.

        `pixels` is `(channels, H, W)`, with sides that the last stride divides.
        """
        maps: dict[int, Tensor] = {}
        last = len(self._layers) - 1
        grids = [(pixels.shape[1] // stride, pixels.shape[2] // stride) for stride in self.strides]

        def watch(layer: int, module: Any, inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if output.ndim == 3 and output.shape[1] != self._prefix + math.prod(grids[layer]):
                raise InputError(
                    f"the model's tokens are not one for each square of {self.strides[layer]} pixels, "
                    "so they make no map. Choose a ViT with square patches."
                )
            if layer in layers and layer != last:
                patches = output[:, self._prefix :] if output.ndim == 3 else to_tokens(output)
                maps[layer] = patches[0].float().cpu().unflatten(0, grids[layer])
            after_layer()

        with ExitStack() as hooks:
            for layer, module in enumerate(self._layers):
                hooks.enter_context(module.register_forward_hook(partial(watch, layer)))
            features = self.encoder(pixels[None].to(self.encoder.device))
        if last in layers:
            maps[last] = features.patches[0].cpu().unflatten(0, grids[last])
        return maps, features.summary[0].cpu().clone()  # a class token is a view of all the tokens


def _open(name: str, options: Options, say: Callable[[str], None]) -> Opened:
    source = resolve(name)
    if source.is_ours or source.kind not in ("registered", "timm"):
        options.refuse_constructor_options()
        if source.kind != "timm":
            with suppress(UnlikeOurViT):  # transformers is optional, and our ViT equals most of its models
                return open_model(source, "teacher", say)
    return open_model(source, "native", say, **options.constructor_options)


def _copy(given: Any, options: Options, say: Callable[[str], None]) -> tuple[Any, dict[str, Any]]:
    """A copy of the caller's model that takes any size, and its preprocessing."""
    options.refuse_constructor_options()
    layers_of(given)  # refuses what is no ViT
    is_timms = hasattr(given, "pretrained_cfg")
    model = copy.deepcopy(given if is_timms else vision_tower(given)[1]).float().cpu().eval()
    if not is_timms:
        model.config.mask_ratio, model.config.reshape_hidden_states = 0.0, False
        if not getattr(given, "name_or_path", None):
            raise InputError(
                f"this {type(given).__name__} was not loaded by from_pretrained, so its mean and std are "
                "unknown. Save it with its image processor, and name that folder."
            )
        config = {"vision_config": model.config.to_dict()}
        folder = Path(given.name_or_path)  # transformers asked the Hub unless this very path is a folder
        repository = Repository(folder if folder.is_dir() else given.name_or_path)
        preprocessing, assumed = read_preprocessing(repository, config)
        if assumed:
            say(assumed)
        return model, preprocessing
    if not getattr(model, "dynamic_img_size", True):
        if isinstance(given, Eva) or not isinstance(model.patch_embed, PatchEmbed):
            raise InputError("this model takes only one size. Create it with dynamic_img_size=True.")
        model.dynamic_img_size, embed = True, model.patch_embed  # as timm's constructor sets them
        embed.strict_img_size, embed.flatten, embed.output_fmt = False, False, Format.NHWC
    return model, preprocessing_of(model, model.pretrained_cfg)


def _set_attention(name: str, model: Any, options: Options) -> tuple[str, dict[str, Any]]:
    """A ViT gets landmark attention, or softmax on request. Any other attention was trained, and stays."""
    wanted, given = options.attention or "landmark", options.landmark_options
    attention, settings = _attention_of(model)
    if is_pyramid(model) or attention not in ATTENTIONS:
        if given or options.attention not in (None, attention):
            raise InputError(
                f"{name} runs only with the attention that it was saved with, {attention!r}. "
                f"Leave out {min(given, default=options.named('attention'))}."
            )
        return attention, settings
    if not isinstance(model, Backbone):
        linearize(model, wanted, **given)
        return wanted, asdict(LandmarkOptions(**given)) if wanted == "landmark" else {}
    if wanted != attention or given:
        linearize(model, wanted, **(settings if wanted == attention else {}) | given)
    return _attention_of(model)


def _attention_of(model: Any) -> tuple[str, dict[str, Any]]:
    swapped = (module.timm_call.options for module in model.modules() if trainable.is_installed(module))
    found = model.resolved_options() if isinstance(model, Backbone) else next(swapped, {})
    names = (*ATTENTION_OPTIONS, "blocks", "linear_stages")
    settings = {name: found[name] for name in names if found.get(name) is not None}
    return found.get("attention", "softmax"), settings


def _fingerprint(model: Any) -> str:
    """Of the weights and the options, so that it is the same wherever the model is kept."""
    options = model.config.to_dict() if hasattr(model, "config") else options_of(model)
    ignored = ("_name_or_path", "transformers_version")
    kept = {key: value for key, value in options.items() if key not in ignored}
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Cuts(NamedTuple):
    """The tiles along one axis, in pixels. All are equally long, so that the model sees one size."""

    starts: list[int]
    length: int

    def shares(self, stride: int) -> list[tuple[slice, Tensor]]:
        """Each tile's cells, and how much it counts in them. It fades out towards a neighbour."""
        cells = self.length // stride
        spans = [slice(start // stride, start // stride + cells) for start in self.starts]
        centres, total = torch.arange(cells) + 0.5, torch.zeros(spans[-1].stop)
        weight = torch.minimum(centres, cells - centres)  # the distance to the tile's nearer end
        for span in spans:
            total[span] += weight
        return [(span, weight / total[span]) for span in spans]


def cut(side: int, tile: int | None, overlap: int, stride: int) -> Cuts:
    """The fewest tiles of `tile` that share `overlap`, evenly spread. Both are multiples of `stride`."""
    side += -side % stride  # the padding
    if tile is None or side <= tile:
        return Cuts([0], side)
    gaps, room = math.ceil((side - tile) / (tile - overlap)), (side - tile) // stride
    return Cuts([stride * (index * room // gaps) for index in range(gaps + 1)], tile)


class Mosaic:
    """One layer's map of the whole picture, to which the tiles are added."""

    def __init__(self, down: Cuts, across: Cuts, stride: int) -> None:
        self._down, self._across = down.shares(stride), across.shares(stride)
        self.map = torch.empty(0)

    def add(self, row: int, column: int, tile: Tensor) -> None:
        """`tile` is `(rows, columns, C)`."""
        if not self.map.numel():
            self.map = tile.new_zeros(self._down[-1][0].stop, self._across[-1][0].stop, tile.shape[2])
        (rows, down), (columns, across) = self._down[row], self._across[column]
        self.map[rows, columns].addcmul_(tile, torch.outer(down, across)[..., None])

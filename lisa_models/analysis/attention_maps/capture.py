"""Running a model on one picture, and keeping its layers' factors for `attention_maps` and `lisa show`."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from timm.data import str_to_pil_interp
from torch import Tensor, nn

from lisa_models.analysis.attention_maps.maps import LayerMaps, check_point, layer_maps, local_share
from lisa_models.errors import InputError
from lisa_models.layers.factors import Factors, LandmarkFactors
from lisa_models.layers.registry import ATTENTIONS, attention_class
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import Block, to_windows
from lisa_models.models.folder import preprocessing_of, probabilities
from lisa_models.models.lisa_swin import WindowedBlock
from lisa_models.ops.landmark.planning import Plan
from lisa_models.ops.precision import full_precision, widened
from lisa_models.pictures.framing import normalised
from lisa_models.pictures.picture import AnyImage, DeepImage, for_display, to_rgb
from lisa_models.pictures.reading import read_shrinking_huge
from lisa_models.pictures.sizes import Size

MAX_PIXELS = 4096 * 8192
DEFAULT_HOPS = 8
PHOTO_SIDE = 1024


class Site(NamedTuple):
    name: str
    block: Block
    reduction: int
    prefix: int  # tokens ahead of the grid

    @torch.no_grad()
    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors | LandmarkFactors:
        layer: Any = self.block.attn
        found = layer.factors(x, grid)
        if not isinstance(found, LandmarkFactors):
            return found
        if isinstance(self.block, WindowedBlock):
            raise InputError("landmark attention in Swin's windows cannot be shown. Leave out window_size.")
        return _on_cpu(found)

    def sample(self) -> Factors | LandmarkFactors:
        """The factors of a single patch, which tell what does not depend on the picture."""
        weight = self.block.norm1.weight
        return self.factors(weight.new_zeros(1, self.prefix + 1, len(weight)), (1, 1))

    def windows(self, x: Tensor, grid: tuple[int, int]) -> Iterator[tuple[Tensor, Factors | LandmarkFactors]]:
        """Batches `(windows, tokens)` of the tokens that attend to each other, each with its factors."""
        tokens = torch.arange(x.shape[1])
        if not isinstance(self.block, WindowedBlock):
            yield tokens[None], self.factors(x, grid)
            return
        for rows, columns in itertools.product(self.block._runs(grid[0]), self.block._runs(grid[1])):
            part = tokens.view(1, *grid, 1).narrow(1, *rows[:2]).narrow(2, *columns[:2])
            window = (rows[2], columns[2])
            members = to_windows(part, window)[0, :, :, 0]
            yield members, self.factors(x[0, members], window)


@dataclass(frozen=True)
class Request:
    layers: list[int]  # empty for the default
    point: tuple[float, float] | None  # `None` is the class token
    head: int | None  # `None` is the mean
    hops: int | None
    img_size: Size | None  # one number is the short side
    full_size: tuple[int, int]  # in which the point is counted, though a huge photograph is read shrunk


@dataclass(frozen=True)
class View:
    title: str
    photo: Image.Image  # shrunk for display
    request: Request
    layers: dict[int, LayerMaps]
    layer: int  # the one to draw, or to open the page at
    alphas: dict[int, float]  # of every layer, whether it was kept or not

    def token(self, maps: LayerMaps) -> int:
        return 0 if self.request.point is None else maps.token_at(*self.request.point)

    def hop_count(self, maps: LayerMaps) -> int:
        return self.request.hops or min(len(maps.hop_weights), DEFAULT_HOPS)


def attention_maps(
    model: nn.Module,
    image: AnyImage | Tensor,
    *,
    layers: Iterable[int] | None = None,
    img_size: Size | None = None,
) -> dict[int, LayerMaps]:
    """The attention of `model` on one image, by layer. The model runs in eval mode and is left as it was.

    Args:
        image: a photograph, which is resized but not cropped; or the model's own input, `(C, H, W)`.
        layers: the blocks to keep, counted from 0. By default, all but those with softmax attention.
        img_size: the short side to which a photograph is resized, by default the model's; or `(H, W)`.
    """
    sites = find_sites(model, layers)
    if isinstance(image, AnyImage):
        pixels, size = _to_pixels(model, image, input_size(model, image.size, img_size)), image.size
    else:
        _check_tensor(model, image, img_size)
        pixels, size = image, (image.shape[2], image.shape[1])
    return _capture(model, pixels, size, sites, kept=sites)[0]


def look(model: Any, image: AnyImage, name: str, request: Request, kept: Sequence[int] = ()) -> View:
    """Check the request, then run the model. It keeps the layers in `kept`, or else the one to draw."""
    sites = find_sites(model, request.layers or None)
    # Not the last: its grid is a pyramid's coarsest, and a class token's head never reads its patches.
    layer = request.layers[0] if request.layers else list(sites)[len(sites) // 2]
    heads = sites[layer].sample().values.shape[1]
    if request.head is not None and request.head >= heads:
        raise InputError(f"layer {layer} has no head {request.head}. Give 0 to {heads - 1}.")
    if request.point is not None:
        check_point(*request.point, request.full_size)
    elif not (model.has_cls_token and sites[layer].prefix):
        raise InputError(f"layer {layer} has no class token. Give --point X,Y.")

    pixels = _to_pixels(model, image, input_size(model, request.full_size, request.img_size))
    layers, alphas, output = _capture(model, pixels, request.full_size, find_sites(model), kept or [layer])
    title = f"{name}, seen by {model.pretrained_cfg['architecture']}"
    if (attention_name := model.resolved_options()["attention"]) != "lisa":
        title += f" with {attention_name} attention"
    if output.shape == (model.num_classes,):
        probability, index = probabilities(model, output.float()).max(0)
        names = model.pretrained_cfg.get("label_names")
        title += f": {names[int(index)] if names else f'class {index}'} ({probability:.0%})"
    photo = for_display(image).copy()
    photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
    return View(title, photo, request, layers, layer, alphas)


@torch.no_grad()
def _capture(
    model: Any, pixels: Tensor, size: tuple[int, int], sites: dict[int, Site], kept: Container[int]
) -> tuple[dict[int, LayerMaps], dict[int, float], Tensor]:
    """The maps of the kept layers, every site's α, and the model's output. Points are counted in `size`."""
    pixels = pixels.to(next(model.parameters()))
    height, width = pixels.shape[1:]
    maps: dict[int, LayerMaps] = {}
    alphas: dict[int, float] = {}

    def keep(index: int, _norm: nn.Module, _inputs: tuple, x: Tensor) -> None:
        site = sites[index]
        grid = model._grid((height, width), site.reduction)
        if index in kept:
            extent = (width / site.reduction, height / site.reduction)
            maps[index] = layer_maps(site.name, site.windows(x, grid), grid, site.prefix, size, extent)
            alphas[index] = maps[index].alpha
        else:  # only landmark attention's α depends on the picture
            sample = site.sample()
            alphas[index] = local_share(sample if isinstance(sample, Factors) else site.factors(x, grid))

    with ExitStack() as stack, full_precision(pixels.device):
        for module in model.modules():  # one by one, because a part may be frozen in eval mode
            stack.callback(setattr, module, "training", module.training)
        for index, site in sites.items():
            stack.enter_context(site.block.norm1.register_forward_hook(partial(keep, index)))
        return maps, alphas, model.eval()(pixels[None])[0].cpu()


def find_sites(model: nn.Module, layers: Iterable[int] | None = None) -> dict[int, Site]:
    """The blocks whose attention has factors, or those in `layers`. All blocks are counted, from 0."""
    if not isinstance(model, Backbone):
        kind = type(model).__name__
        raise InputError(f"attention maps need a whole model from timm.create_model('lisa_...'), not {kind}")
    coarsest = model.feature_info[-1]["reduction"]  # in a pyramid, a class token joins the last stage
    everything = [
        Site(name, block, level["reduction"], model.num_prefix_tokens * (level["reduction"] == coarsest))
        for level in model.feature_info
        for name, block in model.get_submodule(level["module"]).named_modules(prefix=level["module"])
        if isinstance(block, Block)
    ]
    sites = {index: site for index, site in enumerate(everything) if hasattr(site.block.attn, "factors")}
    if not sites:
        showable = [name for name in ATTENTIONS if hasattr(attention_class(name), "factors")]
        if (attention := model.resolved_options()["attention"]) in showable:
            raise InputError(f"no layer of this model has {attention} attention. Give it linear_stages.")
        raise InputError(
            f"attention={attention!r} has no factored transition matrix to show. "
            f"Use a model whose attention is one of {', '.join(showable)}."
        )
    if not isinstance(layers, Iterable | None):
        raise InputError(f"layers must be a list, such as [{layers!r}]")
    chosen = list(sites if layers is None else layers)
    for index in chosen:
        if index not in sites:
            is_softmax = index in range(len(everything))
            cause = f"layer {index} keeps softmax attention" if is_softmax else f"there is no layer {index!r}"
            raise InputError(f"{cause}. Choose among layers {', '.join(map(str, sites))}.")
    return {index: site for index, site in sites.items() if index in chosen}


def read_photo(
    path: Path, model: Any, img_size: Size | None, pixel_range: Sequence[float] | None
) -> tuple[AnyImage, tuple[int, int]]:
    """The photograph and its full size. A huge one keeps enough for display, and twice the model's input."""

    def enough(full: tuple[int, int]) -> tuple[int, int]:
        height, width = input_size(model, full, img_size)
        zoom = max(PHOTO_SIDE / max(full), 2 * width / full[0], 2 * height / full[1])
        return max(1, round(full[0] * zoom)), max(1, round(full[1] * zoom))

    return read_shrinking_huge(path, enough, pixel_range=pixel_range)


def input_size(model: Any, photo_size: tuple[int, int], img_size: Size | None) -> tuple[int, int]:
    """Height and width, rounded to whole patches of the coarsest level. One number is the short side."""
    asked: Any = min(model.img_size) if img_size is None else img_size
    is_pair = isinstance(asked, tuple | list)
    if not (len(asked) == 2 and min(asked) >= 1 if is_pair else asked >= 1):
        raise InputError(f"img_size must be at least 1, as a short side or (height, width), got {asked!r}")
    sides = asked if is_pair else [side * (asked / min(photo_size)) for side in photo_size[::-1]]
    step = model.reductions[-1]
    height, width = (step * max(1, round(side / step)) for side in sides)
    if width * height > MAX_PIXELS:
        raise InputError(
            f"the input would be {width}x{height}, and the limit is {MAX_PIXELS:,} pixels. "
            "Crop the image, or give a smaller size."
        )
    return height, width


def _to_pixels(model: Any, image: AnyImage, size: tuple[int, int]) -> Tensor:
    """`(C, H, W)`, with the model's own interpolation and statistics."""
    if model.in_chans not in (1, 3):
        raise InputError(
            f"the model takes {model.in_chans} channels, which no photograph has. "
            "Call attention_maps with a tensor."
        )
    config = preprocessing_of(model, model.pretrained_cfg)
    if not isinstance(image, DeepImage):
        if image.mode.startswith(("I", "F")):
            raise InputError(
                "Pillow would clip pixels of over 8 bits. Give the model's input as a tensor, "
                "such as lisa_models.pictures.framing.read_input gives."
            )
        if image.mode != "RGB" or image.info.get("icc_profile"):  # or Pillow would copy it for nothing
            image = to_rgb(image)
    image = image.resize(size[::-1], str_to_pil_interp(config["interpolation"]))
    return normalised(config, image)


def _check_tensor(model: Any, image: object, img_size: Size | None) -> None:
    if not isinstance(image, Tensor):
        raise InputError(f"image must be a PIL image or a tensor, not {type(image).__name__}")
    if img_size is not None:
        raise InputError("img_size does not apply, because a tensor is used as it is; leave it out")
    smallest = model.smallest_side()
    has_shape = image.ndim == 3 and len(image) == model.in_chans and min(image.shape[1:]) >= smallest
    if not (has_shape and image.is_floating_point()):
        raise InputError(
            f"a tensor must be one normalised image, ({model.in_chans}, H, W) with sides of at least "
            f"{smallest}; got {image.dtype} of shape {list(image.shape)}"
        )


def _on_cpu(part: Any) -> Any:
    """With every tensor in it, and in at least fp32."""
    if isinstance(part, Tensor):
        return (widened(part) if part.is_floating_point() else part).detach().cpu()
    if isinstance(part, LandmarkFactors | Plan):
        return type(part)(*map(_on_cpu, part))
    return list(map(_on_cpu, part)) if isinstance(part, list) else part

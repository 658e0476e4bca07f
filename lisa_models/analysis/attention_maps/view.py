"""What `lisa show` was asked to show, and what its picture and its page have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lisa_models.analysis.attention_maps.capture import capture
from lisa_models.analysis.attention_maps.factors import sample_factors
from lisa_models.analysis.attention_maps.maps import LayerMaps, check_point
from lisa_models.analysis.attention_maps.pixels import input_size
from lisa_models.analysis.attention_maps.sites import find_sites
from lisa_models.errors import InputError
from lisa_models.models.folder import probabilities
from lisa_models.pictures.picture import AnyImage, for_display
from lisa_models.pictures.reading import read_shrinking_huge
from lisa_models.pictures.sizes import Size

COLOURS = "inferno"
OPACITY = 0.75  # of a map over the photograph
MIN_SPAN = 0.02  # of a colour scale, as a share of its top: any less would paint rounding errors
OUTLIERS = 0.01  # the share of patches above a scale's top, so that a few cannot leave the rest black
DEFAULT_HOPS = 8
PHOTO_SIDE = 1024


@dataclass(frozen=True)
class Request:
    layers: list[int]  # empty for the default
    point: tuple[float, float] | None  # `None` is the class token
    head: int | None  # `None` is the mean
    hops: int | None
    img_size: Size | None  # one number is the short side
    full_size: tuple[int, int] | None = None  # of a photograph that was shrunk as it was read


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


def read_photo(
    path: Path, model: Any, img_size: Size | None, pixel_range: Sequence[float] | None
) -> tuple[AnyImage, tuple[int, int]]:
    """The photograph and its full size. A huge one keeps enough for display, and twice the model's input."""

    def enough(full: tuple[int, int]) -> tuple[int, int]:
        height, width = input_size(model, full, img_size)
        zoom = max(PHOTO_SIDE / max(full), 2 * width / full[0], 2 * height / full[1])
        return max(1, round(full[0] * zoom)), max(1, round(full[1] * zoom))

    return read_shrinking_huge(path, enough, pixel_range=pixel_range)


def look(model: Any, image: AnyImage, name: str, request: Request, keep_all: bool) -> View:
    """Check the request, then run the model. Without `keep_all`, only the layer to be drawn is kept."""
    sites = find_sites(model, request.layers or None)
    # Not the last: its grid is a pyramid's coarsest, and a class token's head never reads its patches.
    layer = request.layers[0] if request.layers else list(sites)[len(sites) // 2]
    heads = sample_factors(sites[layer].block, sites[layer].prefix).values.shape[1]
    if request.head is not None and request.head >= heads:
        raise InputError(f"layer {layer} has no head {request.head}. Give 0 to {heads - 1}.")
    if request.point is not None:
        check_point(*request.point, request.full_size or image.size)
    elif not (model.has_cls_token and sites[layer].prefix):
        raise InputError(f"layer {layer} has no class token. Give --point X,Y.")

    kept = list(sites) if keep_all else [layer]
    layers, alphas, output = capture(
        model, image, kept, request.img_size, every_alpha=True, full_size=request.full_size
    )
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

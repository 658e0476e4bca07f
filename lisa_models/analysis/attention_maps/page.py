"""The page: the layers' factors and a script that multiplies them, in one file."""

import base64
import io
import json
from importlib.resources import files
from typing import Any

import matplotlib
from torch import Tensor

from lisa_models.analysis.attention_maps.capture import (
    COLOURS,
    MIN_SPAN,
    OPACITY,
    OUTLIERS,
    Request,
    View,
    find_sites,
    input_size,
)
from lisa_models.analysis.attention_maps.clustered import Clustered
from lisa_models.analysis.attention_maps.maps import (
    Columns,
    LandmarkMaps,
    LayerMaps,
    columns_per_token,
    sample_factors,
)
from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.ops.landmark.options import DAMPING, TILE
from lisa_models.pictures.picture import AnyImage

MAX_BYTES = 100_000_000
_HALF_TOP, _HALF_LEAST = 2.0**15, 2.0**-24


def check_page_size(model: Backbone, image: AnyImage, request: Request) -> None:
    if (size := estimated_bytes(model, image, request)) > MAX_BYTES:
        raise InputError(
            f"the page would take {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB. "
            "Give a smaller --img-size, or fewer layers with --layer, or leave out --html."
        )


def estimated_bytes(model: Backbone, image: AnyImage, request: Request) -> int:
    """The factors' share of the page, from shapes alone, so that a refusal comes before any work."""
    sites = find_sites(model, request.layers or None).values()
    height, width = input_size(model, request.full_size or image.size, request.img_size)
    total = 0
    for site in sites:
        tokens = (height // site.reduction) * (width // site.reduction) + model.num_prefix_tokens
        columns = columns_per_token(sample_factors(site.block, site.prefix))
        total += tokens * (2 * columns + 4)  # fp16, and the window's number
    return total * 4 // 3  # base64


def build_page(view: View) -> bytes:
    photo = io.BytesIO()
    view.photo.save(photo, format="JPEG", quality=85, comment=b"")
    data = {
        "title": view.title,
        "photo": "data:image/jpeg;base64," + base64.b64encode(photo.getvalue()).decode(),
        "imageSize": view.layers[view.layer]._image_size,
        "point": view.request.point,
        "layer": view.layer,
        "head": view.request.head,
        "alphas": view.alphas,
        "colours": matplotlib.colormaps[COLOURS](range(256), bytes=True)[:, :3].tolist(),
        "opacity": OPACITY,
        "minSpan": MIN_SPAN,
        "outliers": OUTLIERS,
        "layers": {index: _describe(maps, view) for index, maps in view.layers.items()},
    }
    # Without a "<", no name can close the element that holds the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template, *scripts = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "landmarks.js", "page.js")
    )
    return template.replace("/* script */", "".join(scripts)).replace("/* data */", text).encode()


def _describe(maps: LayerMaps, view: View) -> dict[str, Any]:
    return {
        "name": maps.name,
        "grid": maps.grid,
        "prefix": maps.num_prefix_tokens,
        "heads": maps.num_heads,
        "hops": view.hop_count(maps),
        "similarity": maps.similarity.T.tolist(),
        "mixedSimilarity": maps.mixed_similarity.tolist(),
        "windows": _encode(maps._windows, "<u4"),
        **(_clustered(maps._factors) if isinstance(maps, LandmarkMaps) else _factored(maps._factors)),
    }


def _factored(columns: Columns) -> dict[str, Any]:
    return {"factors": {name: _pack(part) for name, part in columns._asdict().items()}}


def _clustered(clustered: Clustered) -> dict[str, Any]:
    # Softmax ignores an offset that all keys share, and fp16 would spend its digits on it.
    keys = clustered.keys - clustered.keys.mean(1, keepdim=True)
    parts = {"queries": clustered.queries, "keys": keys, "hop_weights": clustered.hop_weights}
    return {
        "factors": {name: _pack(part) for name, part in parts.items()},
        "members": _encode(clustered.members, "<u2"),
        "landmarks": clustered.landmarks,
        "window": clustered.window,
        "tile": TILE,
        "damping": DAMPING,
        "gain": clustered.gain.tolist(),
    }


def _encode(values: Tensor, dtype: str) -> str:
    return base64.b64encode(values.numpy().astype(dtype).tobytes()).decode()


def _pack(part: Tensor) -> dict[str, Any]:
    """fp16, scaled to the top of its range, because R's entries shrink with the number of tokens."""
    scale = (part.abs().max().item() if part.numel() else 0) / _HALF_TOP or 1.0
    scaled = part.double() / scale
    # A key at the ReLU's floor would round to zero, which the page paints as out of sight.
    halves = scaled.sign() * scaled.abs().clamp_min(_HALF_LEAST)
    return {"columns": part.shape[-1], "scale": scale, "halves": _encode(halves, "<f2")}

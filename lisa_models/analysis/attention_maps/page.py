"""The page: the layers' factors and a script that multiplies them, in one file."""

import base64
import io
import json
from importlib.resources import files
from typing import Any

import matplotlib
from torch import Tensor

from lisa_models.analysis.attention_maps.capture import Request, View, find_sites, input_size
from lisa_models.analysis.attention_maps.figure import COLOURS, MIN_SPAN, OPACITY, OUTLIERS
from lisa_models.analysis.attention_maps.maps import LandmarkMaps, LayerMaps, take_apart
from lisa_models.errors import InputError
from lisa_models.layers.factors import LandmarkFactors
from lisa_models.models.backbone import Backbone
from lisa_models.ops.landmark.planning import Plan, exact_queries

USUAL_BYTES, MAX_BYTES = 12_000_000, 100_000_000
_HALF_TOP, _HALF_LEAST = 2.0**15, 2.0**-24


def layers_of_page(model: Backbone, request: Request) -> list[int]:
    """Those asked for, or evenly spaced ones that make a small page. Shapes alone decide, before any work."""
    height, width = input_size(model, request.full_size, request.img_size)
    sizes = {}
    for index, site in find_sites(model, request.layers or None).items():
        sample = site.sample()
        columns = sum(part[0, :, 0].numel() for part in take_apart(sample, site.prefix)[0])
        if isinstance(sample, LandmarkFactors):  # q, k, a group, a cluster, and any walk's L and R
            heads, _, head_width = sample.keys[0].shape
            columns += 2 * heads * (head_width + 1 + getattr(site.block.attn, "landmarks", 0))
        tokens = (height // site.reduction) * (width // site.reduction) + site.prefix
        sizes[index] = tokens * (2 * columns + 4) * 4 // 3  # fp16 and a window's number, in base64
    layers = every = list(sizes)
    for step in range(2, len(every) + 1):
        if not request.layers and sum(sizes[index] for index in layers) > USUAL_BYTES:
            layers = every[len(every) // 2 % step :: step]  # with the middle one, at which the page opens
    if (size := sum(sizes[index] for index in layers)) > MAX_BYTES:
        raise InputError(
            f"the page would take {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB. "
            "Give a smaller --img-size, or fewer layers with --layer, or leave out --html."
        )
    return layers


def build_page(view: View) -> bytes:
    photo = io.BytesIO()
    view.photo.save(photo, format="JPEG", quality=85, comment=b"")
    data = {
        "title": view.title,
        "photo": "data:image/jpeg;base64," + base64.b64encode(photo.getvalue()).decode(),
        "imageSize": view.request.full_size,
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
    template, script = ((files(__package__) / name).read_text("utf-8") for name in ("page.html", "page.js"))
    return template.replace("/* script */", script).replace("/* data */", text).encode()


def _describe(maps: LayerMaps, view: View) -> dict[str, Any]:
    parts, landmarks = maps._factors._asdict(), {}
    if isinstance(maps, LandmarkMaps):
        queries, keys = maps._one_hop.queries[0], maps._one_hop.keys[0]
        # Softmax ignores an offset that all keys share, and fp16 would spend its digits on it.
        parts |= {"queries": queries, "keys": keys - keys.mean(1, keepdim=True)}
        plans = [plan and _describe_plan(queries[h], plan) for h, plan in enumerate(maps._one_hop.plans)]
        landmarks = {"plans": plans, "gain": maps._one_hop.gain.tolist()}
    return {
        "name": maps.name,
        "grid": maps.grid,
        "prefix": maps.num_prefix_tokens,
        "heads": maps.num_heads,
        "hops": view.hop_count(maps),
        "similarity": maps.similarity.T.tolist(),
        "mixedSimilarity": maps.mixed_similarity.tolist(),
        "windows": _encode(maps._windows, "<u4"),
        "factors": {name: _pack(part) for name, part in parts.items()},
        **landmarks,
    }


def _describe_plan(q: Tensor, plan: Plan) -> dict[str, Any]:
    return {
        "exactKeys": plan.level.exact_keys,
        "exactQueries": exact_queries(q, plan).tolist(),
        "groups": _encode(plan.groups, "<u2"),
        "clusters": _encode(plan.clusters, "<u2"),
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

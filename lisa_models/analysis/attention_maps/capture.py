"""Running a model on one image, and keeping its layers' factors."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.analysis.attention_maps.clustered import Clustered
from lisa_models.analysis.attention_maps.factors import Columns, local_share, sample_factors, take_apart
from lisa_models.analysis.attention_maps.maps import LandmarkMaps, LayerMaps
from lisa_models.analysis.attention_maps.pixels import input_size, to_pixels
from lisa_models.analysis.attention_maps.sites import Site, find_sites
from lisa_models.errors import InputError
from lisa_models.layers.factors import LandmarkFactors
from lisa_models.models.lisa_swin import WindowedBlock
from lisa_models.models.windows import to_windows
from lisa_models.ops.precision import full_precision, widened
from lisa_models.pictures.picture import AnyImage
from lisa_models.pictures.sizes import Size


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
    return capture(model, image, layers, img_size)[0]


@torch.no_grad()
def capture(
    model: Any,
    image: AnyImage | Tensor,
    layers: Iterable[int] | None,
    img_size: Size | None,
    every_alpha: bool = False,
    full_size: tuple[int, int] | None = None,
) -> tuple[dict[int, LayerMaps], dict[int, float], Tensor]:
    """The maps, their α or that of every layer, and the model's output.

    Points are counted in `full_size`, which a photograph had before it was shrunk.
    """
    kept = find_sites(model, layers)
    sites = find_sites(model) if every_alpha else kept
    pixels = _checked_pixels(model, image, img_size, full_size).to(next(model.parameters()))
    height, width = pixels.shape[1:]
    size = (full_size or image.size) if isinstance(image, AnyImage) else (width, height)
    maps: dict[int, LayerMaps] = {}
    alphas: dict[int, float] = {}

    def keep(index: int, _norm: nn.Module, _inputs: tuple, x: Tensor) -> None:
        site = sites[index]
        extent = (width / site.reduction, height / site.reduction)
        grid = model._grid((height, width), site.reduction)
        if index in kept:
            maps[index] = _layer_maps(site, x[0], grid, size, extent)
        alphas[index] = maps[index].alpha if index in kept else _alpha_alone(site, x[0], grid)

    with ExitStack() as stack, full_precision(pixels.device):
        for module in model.modules():  # one by one, because a part may be frozen in eval mode
            stack.callback(setattr, module, "training", module.training)
        for index, site in sites.items():
            stack.enter_context(site.block.norm1.register_forward_hook(partial(keep, index)))
        return maps, alphas, model.eval()(pixels[None])[0].cpu()


def _checked_pixels(
    model: Any, image: AnyImage | Tensor, img_size: Size | None, full_size: tuple[int, int] | None
) -> Tensor:
    if isinstance(image, AnyImage):
        return to_pixels(model, image, input_size(model, full_size or image.size, img_size))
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
    return image


def _layer_maps(
    site: Site, x: Tensor, grid: tuple[int, int], size: tuple[int, int], extent: tuple[float, float]
) -> LayerMaps:
    is_clustered = isinstance(sample_factors(site.block, site.prefix), LandmarkFactors)
    alpha, factors, windows, sums = (_clustered if is_clustered else _factored)(site, x, grid)
    if not sums.isfinite().all():
        raise InputError(f"the attention in {site.name} is not finite. Check the weights and the input.")
    # ‖Σᵢ uᵢ‖² is the sum of all cosines, of which each patch's with itself is 1.
    patches, total = grid[0] * grid[1], sums.square().sum(-1)
    cosines = (total - patches) / (patches * (patches - 1)) if patches > 1 else torch.ones_like(total)
    kind = LandmarkMaps if is_clustered else LayerMaps
    return kind(
        site.name, grid, site.prefix, alpha, cosines[:-1], cosines[-1], factors, windows, size, extent
    )


def _factored(site: Site, x: Tensor, grid: tuple[int, int]) -> tuple[float, Any, Tensor, Tensor]:
    """α, what rows are made of, each token's window, and the sums of `take_apart`."""
    pieces, sums, members = [], [], []
    for tokens, window in _windows(site, len(x), grid):
        factors = site.factors(x[tokens], window)
        columns, direction_sums = take_apart(factors, site.prefix)
        pieces.append([part.transpose(0, 1).flatten(1, 2).cpu() for part in columns])
        sums.append(direction_sums.cpu())
        members += list(tokens)
    order = torch.cat(members).argsort()
    windows = torch.repeat_interleave(torch.tensor([len(tokens) for tokens in members]))[order]
    columns = Columns(*(torch.cat(parts, 1)[:, order] for parts in zip(*pieces, strict=True)))
    return local_share(factors), columns, windows, torch.stack(sums).sum(0)


def _clustered(site: Site, x: Tensor, grid: tuple[int, int]) -> tuple[float, Any, Tensor, Tensor]:
    if isinstance(site.block, WindowedBlock):
        raise InputError("landmark attention inside Swin's windows cannot be shown. Leave out window_size.")
    factors = site.factors(x[None], grid)
    clustered = Clustered(factors, grid)
    sums = clustered.direction_sums(widened(factors.values[0]).cpu(), widened(factors.mixed[0]).cpu())
    return clustered.mean_direct_share(), clustered, torch.zeros(len(x), dtype=torch.long), sums


def _alpha_alone(site: Site, x: Tensor, grid: tuple[int, int]) -> float:
    sample = sample_factors(site.block, site.prefix)
    if isinstance(sample, LandmarkFactors):  # where it depends on the picture
        return Clustered(site.factors(x[None], grid), grid).mean_direct_share()
    return local_share(sample)


def _windows(site: Site, count: int, grid: tuple[int, int]) -> Iterator[tuple[Tensor, tuple[int, int]]]:
    """Batches `(windows, tokens)` of the tokens that attend to each other, with the grid that they form."""
    tokens = torch.arange(count)
    if not isinstance(site.block, WindowedBlock):
        yield tokens[None], grid
        return
    image = tokens.view(1, *grid, 1)
    for rows, columns in itertools.product(site.block._runs(grid[0]), site.block._runs(grid[1])):
        window = (rows[2], columns[2])
        yield to_windows(image.narrow(1, *rows[:2]).narrow(2, *columns[:2]), window)[0, :, :, 0], window

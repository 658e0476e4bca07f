"""Resizing learned position tables."""

from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_function
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lisa_models.ops.capture import is_recorded, is_traced_or_exported, replaced_by
from lisa_models.ops.lisa.operands import Grid
from lisa_models.ops.precision import full_precision, widened
from lisa_models.ops.torch_internals import is_intercepted, is_transformed

MAX_REMEMBERED_BYTES = 16 * 2**20  # for each table, so that a deep model at a huge size does not hoard memory
_latest = WeakIdKeyDictionary()


def _resize_sparingly(table: Tensor, grid: Grid) -> Tensor:
    sides = tuple(grid)
    if table.shape[:-1] == sides:
        return table
    return remembered(table, sides, lambda source: resampled(source, sides, "bilinear"))


@register_notrace_function
@replaced_by(_resize_sparingly, when=lambda *_: not is_traced_or_exported())  # which would bake in a shortcut
def resize_table(table: Tensor, grid: Grid) -> Tensor:
    """A `(*sides, C)` table at another grid: linear on each axis, without aligned corners or antialiasing."""
    return resampled(table, grid, "bilinear")


def _resize_by_products(table: Tensor, grid: Grid, mode: str) -> Tensor:
    def weights(old: int, new: int) -> Tensor:
        identity = torch.eye(old, device=table.device)[None, None]
        return _interpolated(identity, (new, old), mode)[0, 0].to(table.dtype)

    rows, columns = weights(table.shape[0], grid[0]), weights(table.shape[1], grid[1])
    with full_precision(table.device):
        return torch.einsum("yh,hxc->yxc", rows, torch.einsum("xw,hwc->hxc", columns, table))


def _needs_products(table: Tensor, grid: Grid, mode: str) -> bool:
    """On a GPU, `interpolate`'s deterministic backward pass is slow if bilinear, and missing if bicubic."""
    if mode != "bilinear":
        return not table.is_cpu or is_recorded()
    is_deterministic = table.is_cuda and torch.are_deterministic_algorithms_enabled()
    return is_deterministic and len(grid) == 2 and not is_traced_or_exported()


@replaced_by(_resize_by_products, when=_needs_products)
def resampled(table: Tensor, grid: Grid, mode: str) -> Tensor:
    """`mode` is `"bilinear"`, for any number of sides, or `"bicubic"` or `"bicubic_antialias"`, for two."""
    if len(grid) != 2:
        kind = "linear" if len(grid) == 1 else "trilinear"
        return F.interpolate(table[None].movedim(-1, 1), size=grid, mode=kind).movedim(1, -1).squeeze(0)
    # Bicubic as transformers rounds it: twelve blocks can magnify a last bit past 1e-4.
    image = (table if mode == "bilinear" else widened(table))[None].permute(0, 3, 1, 2)
    return _interpolated(image, grid, mode).permute(0, 2, 3, 1).squeeze(0)


def _interpolated(image: Tensor, grid: Grid, mode: str) -> Tensor:
    kind = "bilinear" if mode == "bilinear" else "bicubic"
    return F.interpolate(
        image, size=grid, mode=kind, align_corners=False, antialias=mode == "bicubic_antialias"
    )


def resized_parameter(table: nn.Parameter, grid: Grid) -> nn.Parameter:
    """A `(*sides, C)` parameter at `grid`, with its dtype and its frozen state."""
    if table.shape[:-1] == tuple(grid):
        return table
    resized = resize_table(table.detach().float(), grid).to(table.dtype).contiguous()
    return nn.Parameter(resized, requires_grad=table.requires_grad)


def remembered(table: Tensor, size: Hashable, resize: Callable[[Tensor], Tensor]) -> Tensor:
    """`resize(table)`, or its last result if `size` and every number of the parameter are as they were then.

    The numbers are compared because an edit through `.data` leaves no other trace. A GPU would have to be
    waited for to do that, so it resizes each time.
    """
    if torch.compiler.is_compiling() or type(table) is not nn.Parameter or not table.is_cpu:
        return resize(table)
    owner = table.untyped_storage()  # a weak reference to the tensor itself would stop `swap_tensors`
    if (table.requires_grad and torch.is_grad_enabled()) or is_intercepted() or is_transformed():
        _latest.pop(owner, None)
        return resize(table)
    key = (size, table.dtype, torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))
    last_key, source, resized = _latest.get(owner, (None, None, None))
    if key == last_key and torch.equal(source, table):
        return resized
    _latest.pop(owner, None)
    resized = resize(table)
    if 4 * table.nbytes <= resized.nbytes <= MAX_REMEMBERED_BYTES:  # below that, comparing saves nothing
        _latest[owner] = key, table.detach().clone(), resized
    return resized


def stretch_table(table: Tensor, real: Tensor) -> Tensor:
    """`(batch, *grid, C)`: the table resized to each sample's extent in `real`, which is `(batch, *grid)`.

    A padded sample thus meets the table as it would alone.
    """
    stretched = widened(table).unsqueeze(0)
    for axis in range(1, real.ndim):
        occupied = real.unsqueeze(-1).transpose(1, axis).flatten(2).any(2).to(torch.int32)
        length, old = occupied.shape[1], stretched.shape[axis]
        first = occupied.argmax(1, keepdim=True)
        extent = (length - occupied.flip(1).argmax(1, keepdim=True) - first).to(stretched.dtype)
        centres = (torch.arange(length, device=real.device) - first).to(stretched.dtype) + 0.5
        shape = [1 for _ in range(stretched.ndim)]
        shape[0], shape[axis] = real.shape[0], length
        source = (centres * (old / extent) - 0.5).clamp(0, old - 1).view(shape)
        below = source.long()
        above = (below + 1).clamp_max(old - 1)
        stretched = torch.lerp(_take(stretched, axis, below), _take(stretched, axis, above), source - below)
    return stretched.to(table.dtype)


def _take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    shape = list(x.shape)
    shape[0] = index.shape[0]
    x = x.expand(shape)
    shape[axis] = index.shape[axis]
    return x.gather(axis, index.expand(shape))

"""The way into landmark attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.capture import replaced_by
from lisa_models.ops.dispatch import requested_backend
from lisa_models.ops.landmark import backends, clusters, placeholder, reference, tiled
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.lisa.operands import check_grid
from lisa_models.ops.precision import full_precision
from lisa_models.ops.torch_internals import is_exported


def landmark_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, int],
    num_prefix_tokens: int = 0,
    *,
    scale: float | None = None,
    landmarks: int | None = None,
    window: int | None = None,
    exact_below: int | None = None,
) -> Tensor:
    """Nearly `scaled_dot_product_attention(q, k, v, scale=scale)`, at linear cost.

    Args:
        q: queries, `(batch, h, n, d)`, with the prefix tokens first and then the grid, row by row.
        k: keys, of the same shape.
        v: values, of the same shape, as is the result.
        grid: its height and width.
        num_prefix_tokens: class and register tokens, which see and are seen exactly.
        scale: of the logits; 1/√d by default.
        landmarks: how many clusters stand for the keys outside a query's window.
        window: the side of the square of keys that each tile of 8×8 queries sees exactly.
        exact_below: a grid of fewer tokens takes exact softmax.
    """
    options = LandmarkOptions(landmarks, window, exact_below)
    if q.ndim != 4 or not q.shape == k.shape == v.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must have one shape, (batch, heads, tokens, width); got {shapes}")
    if num_prefix_tokens < 0:
        raise ValueError(f"num_prefix_tokens must be 0 or more, got {num_prefix_tokens}")
    check_grid(q.shape[2], grid, num_prefix_tokens)
    return attend_at_any_size(requested_backend(), q, k, v, grid, num_prefix_tokens, scale, options)


def attend_at_any_size(
    requested: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, int],
    num_prefix_tokens: int,
    scale: float | None,
    options: LandmarkOptions,
) -> Tensor:
    """Exact softmax on a small grid, and landmarks on a large one."""
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    if placeholder.is_wanted():
        case = placeholder.Case(q.shape[-1], num_prefix_tokens, factor, options)
        return placeholder.node(q, k, v, grid, case)
    if grid[0] * grid[1] < options.exact_below:
        return F.scaled_dot_product_attention(q, k, v, scale=scale)
    return attend_on(requested, q, k, v, grid, factor, options.landmarks, options.window)


def attend_on(
    requested: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, int],
    scale: float,
    landmarks: int,
    window: int,
) -> Tensor:
    """`attend`, in the precision that softmax would take and on the backend that suits the call."""
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(
            f"q, k and v must have one floating-point dtype; got {q.dtype}, {k.dtype}, {v.dtype}"
        )
    if q.shape[0] == 0:
        return q + k + v
    if is_exported() and (heads := q.shape[1]) > 1:  # or the exporter traces each head by itself, for minutes
        q, k, v = (x.flatten(0, 1).unsqueeze(1) for x in (q, k, v))
        return attend(q, k, v, grid, scale, landmarks, window).squeeze(1).unflatten(0, (-1, heads))
    with full_precision(q.device):
        return attend(q, k, v, grid, scale, landmarks, window, backends.choose(requested, q, k, v, window))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, int],
    scale: float,
    landmarks: int,
    window: int,
    backend: str = "portable",
) -> Tensor:
    prefix = q.shape[2] - grid[0] * grid[1]
    members = clusters.assign(k[:, :, prefix:], grid, landmarks, backend)
    y = _on_grid(q[:, :, prefix:], k, v, members, grid, scale, landmarks, window, backend)
    if prefix == 0:
        return y
    first = F.scaled_dot_product_attention(q[:, :, :prefix], k, v, scale=scale)
    return torch.cat([first.transpose(1, 2), y.transpose(1, 2)], 1).transpose(
        1, 2
    )  # as the projection reads it


@replaced_by(lambda *given: reference.attend(*given[:-1]), when=lambda *given: given[-1] == "reference")
def _on_grid(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    members: Tensor,
    grid: tuple[int, int],
    scale: float,
    landmarks: int,
    window: int,
    backend: str,
) -> Tensor:
    return tiled.attend(q, k, v, members, grid, scale, landmarks, window, backend)

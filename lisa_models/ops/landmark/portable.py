"""Landmark attention in plain PyTorch, linear in the number of tokens. It scripts, traces and exports.

Per-head tensors are `(batch, h, n, d)`. `members` is `(batch, h, H·W)`: each grid token's cluster.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lisa_models.ops.landmark.options import TILE
from lisa_models.ops.precision import widened


def cluster_sums(x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    """`(batch, h, landmarks, d)`, in at least fp32."""
    x = widened(x)
    sums = x.new_zeros(x.shape[0], x.shape[1], landmarks, x.shape[3])
    return sums.scatter_add(2, members.unsqueeze(-1).expand_as(x), x)


def cluster_sizes(members: Tensor, landmarks: int) -> Tensor:
    """`(batch, h, landmarks, 1)`."""
    return cluster_sums(torch.ones_like(members, dtype=torch.float32).unsqueeze(-1), members, landmarks)


def cluster_means(x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    """R x. An empty cluster's mean is zero."""
    return cluster_sums(x, members, landmarks) / cluster_sizes(members, landmarks).clamp_min(1)


def nearest(keys: Tensor, directions: Tensor, offsets: Tensor) -> Tensor:
    """For each key, the landmark with the largest `key · direction + offset`."""
    heads = zip(keys.unbind(1), directions.unbind(1), offsets.unbind(1))  # noqa: B905  for TorchScript
    best: list[Tensor] = []
    for key, direction, offset in heads:  # one head's scores at a time, to bound the memory
        best.append(torch.baddbmm(offset.transpose(1, 2), key, direction.transpose(1, 2)).argmax(-1))
    return torch.stack(best, 1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    members: Tensor,
    grid: tuple[int, int],
    scale: float,
    landmarks: int,
    window: int,
) -> Tensor:
    """The result for the grid's queries `q`. `k` and `v` begin with the prefix tokens."""
    heads: list[Tensor] = []
    qs, ks, vs, clusters = q.split(1, 1), k.split(1, 1), v.split(1, 1), members.split(1, 1)
    for head in range(len(qs)):  # a head's windows take many times its keys' memory
        inputs = (qs[head], ks[head], vs[head], clusters[head], grid, scale, landmarks, window)
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this test
            if _recomputing_pays(q, k, v):
                heads.append(checkpoint(_one_head, *inputs, use_reentrant=False, preserve_rng_state=False))
                continue
        heads.append(_one_head(*inputs))
    return torch.cat(heads, 1)


def _one_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    members: Tensor,
    grid: tuple[int, int],
    scale: float,
    landmarks: int,
    window: int,
    tile: int = TILE,  # TorchScript cannot read a global
) -> Tensor:
    """Fused attention, with the tiles in the place of heads."""
    height, width = grid
    prefix = k.shape[2] - q.shape[2]
    queries, _ = _squares(grid, tile, q.device)
    keys, inside = _squares(grid, window, q.device)  # (tiles, window²)

    in_window = members[:, 0, keys]
    counted = inside.to(torch.float32).expand_as(in_window)
    near = counted.new_zeros(q.shape[0], keys.shape[0], landmarks).scatter_add(2, in_window, counted)
    outside = cluster_sizes(members, landmarks).squeeze(-1) - near
    counts = torch.cat([counted, outside, counted.new_ones(q.shape[0], keys.shape[0], prefix)], 2)

    y = F.scaled_dot_product_attention(
        q[:, 0, queries],
        _seen_by_tiles(k, members, keys, prefix, landmarks),
        _seen_by_tiles(v, members, keys, prefix, landmarks),
        counts.to(widened(q[:, :, :0]).dtype).log().unsqueeze(2).to(q.dtype),
        scale=scale,
    )
    rows, columns = torch.arange(height, device=q.device)[:, None], torch.arange(width, device=q.device)
    return y.flatten(1, 2)[:, _tiled_place(rows, columns, grid).flatten()].unsqueeze(1)


def _seen_by_tiles(x: Tensor, members: Tensor, keys: Tensor, prefix: int, landmarks: int) -> Tensor:
    """`(batch, tiles, window² + landmarks + prefix, d)`."""
    on_grid = x[:, :, prefix:]
    shared = torch.cat([cluster_means(on_grid, members, landmarks).to(x.dtype), x[:, :, :prefix]], 2)
    return torch.cat([on_grid[:, 0, keys], shared.expand(-1, keys.shape[0], -1, -1)], 2)


def _squares(grid: tuple[int, int], side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens of each tile's `side` × `side` square, and whether each lies inside the grid."""
    height, width = grid
    rows, columns = _spans(height, side, device)[:, None, :, None], _spans(width, side, device)[None, :, None]
    tokens = rows.clamp(max=height - 1) * width + columns.clamp(max=width - 1)
    inside = (rows < height) & (columns < width)
    return tokens.flatten(2).flatten(0, 1), inside.flatten(2).flatten(0, 1)


def _spans(length: int, side: int, device: torch.device, tile: int = TILE) -> Tensor:
    """Along one axis: `side` places around each tile, moved inward at the border."""
    first = torch.arange((length + tile - 1) // tile, device=device) * tile - (side - tile) // 2
    return first.clamp(max=length - side).clamp(min=0)[:, None] + torch.arange(side, device=device)


def _tiled_place(rows: Tensor, columns: Tensor, grid: tuple[int, int], tile: int = TILE) -> Tensor:
    """Where a token lies among the tiles' queries. The last tile of a row or column was moved inward."""
    height, width = grid
    down, across = rows // tile, columns // tile
    row = rows - (down * tile).clamp(max=height - tile).clamp(min=0)
    column = columns - (across * tile).clamp(max=width - tile).clamp(min=0)
    return ((down * ((width + tile - 1) // tile) + across) * tile + row) * tile + column


def _recomputing_pays(*inputs: Tensor) -> bool:
    """Tracers and function transforms cannot recompute."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return any(x.requires_grad for x in inputs) and not torch._C._are_functorch_transforms_active()

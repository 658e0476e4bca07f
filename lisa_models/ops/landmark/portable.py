"""The three steps that the kernels fuse, in plain PyTorch. They script, trace and export."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.ops.capture import recomputed
from lisa_models.ops.landmark import layout
from lisa_models.ops.precision import widened


def sums(x: Tensor, members: Tensor, landmarks: int) -> Tensor:
    x = widened(x)
    total = x.new_zeros(x.shape[0], x.shape[1], landmarks, x.shape[3])
    return total.scatter_add(2, members.unsqueeze(-1).expand_as(x), x)


def nearest(keys: Tensor, directions: Tensor, offsets: Tensor) -> Tensor:
    """For each key, the landmark with the largest `key · direction + offset`."""
    best: list[Tensor] = []
    for head in range(keys.shape[1]):  # one head's scores at a time, to bound the memory
        best.append(torch.baddbmm(offsets[:, head].mT, keys[:, head], directions[:, head].mT).argmax(-1))
    return torch.stack(best, 1)


def softmax(
    inputs: list[Tensor], bias: Tensor, grid: tuple[int, int], landmarks: int, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """One softmax over each tile's window, and over the shared keys with the tile's `bias`.

    `inputs` are q, k and v on the grid, then the shared k and v, which begin with the landmarks. Returns the
    result, and the share of each softmax that falls on the landmarks.
    """
    # One more column of values, 1 on the landmarks, gives that share. Fused attention wants 8 at a time.
    width = inputs[0].shape[3]
    padded = [F.pad(x, (0, 8 - width % 8)) for x in inputs]
    is_landmark = torch.arange(bias.shape[3], device=bias.device) < landmarks
    marks = F.pad(is_landmark.unsqueeze(1).to(padded[4].dtype), (width, 7 - width % 8))
    split = [x.unbind(1) for x in padded[:4] + [padded[4] + marks]]  # noqa: RUF005  TorchScript cannot unpack
    heads: list[Tensor] = []
    for head in range(bias.shape[1]):  # a head's windows take many times its keys' memory
        q, k, v, shared_k, shared_v = [x[head] for x in split]
        heads.append(_one_head(q, k, v, shared_k, shared_v, bias[:, head], grid, window, scale))
    y = torch.stack(heads, 2).transpose(1, 2)
    return y[..., :width], y[..., width]


def unfused_softmax(
    inputs: list[Tensor], bias: Tensor, grid: tuple[int, int], landmarks: int, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """`softmax` for an export, which has no fused attention. No tile needs a copy of the shared keys."""
    q, k, v, shared_k, shared_v = inputs
    (queries, places), (keys, inside) = layout.tiles(grid, q.device), layout.windows(grid, window, q.device)
    q, k, v = layout.take(q * scale, 2, queries), layout.take(k, 2, keys), layout.take(v, 2, keys)
    near = q @ k.mT + inside.to(q.dtype).log().unsqueeze(1)
    far = (q.flatten(2, 3) @ shared_k.mT).unflatten(2, q.shape[2:4]) + bias.unsqueeze(3).to(q.dtype)
    near, far = torch.cat([near, far], 4).softmax(4).split([window**2, bias.shape[3]], 4)
    far, is_landmark = far.flatten(2, 3), torch.arange(bias.shape[3], device=q.device) < landmarks
    y, share = (near @ v).flatten(2, 3) + far @ shared_v, far @ is_landmark.to(q.dtype).unsqueeze(1)
    return y.index_select(2, places), share.index_select(2, places).squeeze(3)


@recomputed
def _one_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shared_k: Tensor,
    shared_v: Tensor,
    bias: Tensor,
    grid: tuple[int, int],
    window: int,
    scale: float,
) -> Tensor:
    """PyTorch's fused attention, with the tiles in the place of heads."""
    (queries, places), (keys, inside) = layout.tiles(grid, q.device), layout.windows(grid, window, q.device)
    k = torch.cat([k[:, keys], shared_k.unsqueeze(1).expand(-1, keys.shape[0], -1, -1)], 2)
    v = torch.cat([v[:, keys], shared_v.unsqueeze(1).expand(-1, keys.shape[0], -1, -1)], 2)
    mask = torch.cat([inside.to(bias.dtype).log().expand(q.shape[0], -1, -1), bias], 2)
    y = F.scaled_dot_product_attention(q[:, queries], k, v, mask.unsqueeze(2).to(q.dtype), scale=scale)
    return y.flatten(1, 2)[:, places]

"""Other ways to run an MLP and a block, which pass less often through memory."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.layers.unmodified import is_just
from lisa_models.models.blocks import Block
from lisa_models.ops.precision import cast
from lisa_models.ops.torch_internals import has_hooks, map_tensors, parts_of

HIDDEN_PER_THREAD = 2**19  # numbers in one piece of an MLP's hidden layer, which then stays in cache
FEWEST_ROWS = 256  # for each thread, or it would wait for the weights


def gelu_between(mlp: Any) -> str | None:
    """The `approximate` of its GELU, if the module is just `fc2(gelu(fc1(x)))`. It is tried, not read."""
    fc1, fc2 = getattr(mlp, "fc1", None), getattr(mlp, "fc2", None)
    if not (isinstance(fc1, nn.Linear) and isinstance(fc2, nn.Linear)):
        return None
    if "mlp" not in type(mlp).__name__.lower() or len(inspect.signature(mlp.forward).parameters) > 1:
        return None
    if not all(is_just(part, type(part)) for part in mlp.modules()):  # hooks must see every step
        return None
    x = torch.randn(1, 4, fc1.in_features, generator=torch.Generator().manual_seed(0))
    x = x / (x @ fc1.weight.T).std().clamp_min(1e-6)  # spread over the range in which activations differ
    with suppress(RuntimeError, IndexError, ValueError):  # it may want a map
        for kind in ("none", "tanh"):
            trials = (x, 30 * x)  # one library clips its GELU
            if all(_are_same(mlp(each), fc2(F.gelu(fc1(each), approximate=kind))) for each in trials):
                return kind
    return None


def fuse_mlp(mlp: Any, gelu: str) -> None:
    mlp.forward, mlp.fc1.gelu_after = partial(_mlp, mlp), gelu


def fuse_residuals(block: Any) -> None:
    block._residuals = partial(_residuals, block)


def run_in_bf16(block: Any) -> None:
    """Its attention runs as under autocast. The stream between the blocks stays in fp32."""
    block.forward = partial(_autocast, block.forward)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    if has_hooks(*parts_of(mlp)):  # they must see each step, and whole tensors
        return type(mlp).forward(mlp, x)
    return _in_pieces(lambda part: cast(_products(mlp, part), x.dtype), mlp.fc1.out_features, x)


def _products(mlp: Any, x: Tensor) -> Tensor:
    fc1 = mlp.fc1
    return mlp.fc2.product(fc1.product(x, fc1.gelu_after))


def _residuals(block: Any, x: Tensor, grid: tuple[int, int]) -> Tensor:
    if has_hooks(*parts_of(block)):
        return Block._residuals(block, x, grid)

    def after_attention(x: Tensor, attended: Tensor) -> Tensor:
        x = _add(x, attended, block.ls1)
        return cast(_add(x, _products(mlp, _normalised(x, block.norm2)), block.ls2), x.dtype)

    x, mlp = block.add_position(x, grid), block.mlp
    attended = block._attend(_normalised(x, block.norm1), grid)
    return _in_pieces(after_attention, mlp.fc1.out_features, x, attended)


def _normalised(x: Tensor, norm: Any) -> Tensor:
    if not is_just(norm, nn.LayerNorm):
        return norm(x)
    return torch.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _add(x: Tensor, y: Tensor, scale: Any) -> Tensor:
    return x + y if isinstance(scale, nn.Identity) else torch.addcmul(x, y, scale.gamma)


def _autocast(forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", torch.bfloat16):
        return map_tensors(lambda y: y.float() if y.dtype == torch.bfloat16 else y, forward(*args, **kwargs))


def _in_pieces(work: Callable[..., Tensor], hidden: int, *tensors: Tensor) -> Tensor:
    """`work(*tensors)`, which treats each token alone, for some tokens at a time."""
    rows = torch.get_num_threads() * max(FEWEST_ROWS, HIDDEN_PER_THREAD // hidden)
    leading = tensors[0].shape[:-1]
    if leading.numel() <= rows:
        return work(*tensors)
    flat, result = [x.flatten(0, -2) for x in tensors], None
    for start in range(0, leading.numel(), rows):
        piece = work(*(x[start : start + rows] for x in flat))
        result = piece.new_empty(leading.numel(), piece.shape[1]) if result is None else result
        result[start : start + rows] = piece
    assert result is not None
    return result.unflatten(0, leading)


def _are_same(found: Any, wanted: Tensor) -> bool:
    """The two kinds of GELU differ by 1e-4."""
    is_alike = isinstance(found, Tensor) and found.shape == wanted.shape
    return is_alike and bool((found - wanted).norm() <= 1e-5 * wanted.norm())

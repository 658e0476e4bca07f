"""`portable` for half precision on a GPU, where an fp32 copy of the tokens would double the bytes moved."""

import torch
from torch import Tensor

from lisa_models.ops.capture import recomputed
from lisa_models.ops.lisa import portable
from lisa_models.ops.lisa.features import add_key_positions, focus
from lisa_models.ops.lisa.operands import Settings, Weights
from lisa_models.ops.precision import widened


def attend(qkv: Tensor, weights: Weights, settings: Settings) -> Tensor:
    """As `portable.attend`, for a half-precision `qkv` and fp32 `weights`."""
    q, k, merged_v = qkv.chunk(3, dim=-1)
    # fp16 cannot hold R's own entries, which are near 1/n.
    root = qkv.shape[1] ** -0.5 if qkv.dtype == torch.float16 else None
    q, k, *factors = _operands(q, k, root, settings, *weights)
    v = portable.split_heads(merged_v, settings.num_heads)
    weights = Weights(None, None, None, *(_narrowed(name, weights, v) for name in Weights._fields[3:]))
    if factors:
        root_tensor = None if root is None else v.new_full((), root, dtype=torch.float32)
        y = portable.mix(q, k, v, factors[0], factors[1], weights, settings, root_tensor)
    else:
        y = portable.local_attention(q, k, v, settings)
    return portable.add_convolution(portable.merge_heads(y), merged_v, weights, settings)


@recomputed
def _operands(
    q: Tensor, k: Tensor, root: float | None, settings: Settings, *tensors: Tensor | None
) -> list[Tensor]:
    """φ(q) and φ(k) by head and, if there is a walk, L and R / `root`."""
    dtype, weights = q.dtype, Weights(*tensors)
    if dtype == torch.float16:  # φ's cubes pass its range, so this step alone is wide. Nothing of it is kept
        q, k = widened(q), widened(k)
    key_pos, key_pos_prefix, scale = (None if x is None else x.to(q.dtype) for x in weights[:3])
    k = add_key_positions(k, key_pos, key_pos_prefix)
    if scale is not None:
        q, k = (focus(x, scale, settings.focus_power, settings.elu) for x in (q, k))
    operands = [
        portable.split_heads(x, settings.num_heads) for x in (q, portable.real_only(k, settings.mask))
    ]
    if weights.alpha is not None or not settings.local_window:
        left, right = portable.stochastic_factors(operands[0], operands[1])
        operands += [left, right if root is None else right / root]
    return [x.to(dtype) for x in operands]


def _narrowed(name: str, weights: Weights, v: Tensor) -> Tensor | None:
    weight = getattr(weights, name)
    if weight is not None and name == "alpha":  # one for each token, so that its gradient is summed in fp32
        weight = weight.expand(*v.shape[:3], 1)
    return None if weight is None else weight.to(v.dtype)

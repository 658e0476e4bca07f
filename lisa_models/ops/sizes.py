"""The sizes of a fused call. Kernels trust them, so every tensor is checked against them here."""

from typing import NamedTuple

from torch import Tensor

from lisa_models.ops.operands import Weights, check_grid


class Sizes(NamedTuple):
    """A size of 0 turns its part off."""

    batch: int
    heads: int
    head_width: int
    height: int
    width: int
    prefix: int
    hops: int
    window: int
    conv_size: int
    conv_filters: int
    power: int

    @property
    def tokens(self) -> int:
        return self.prefix + self.height * self.width

    @property
    def channels(self) -> int:
        return self.heads * self.head_width

    @property
    def readouts(self) -> int:
        """The hops that read a summary: all but S⁰."""
        return max(self.hops - 1, 0)

    @property
    def has_core(self) -> bool:
        return self.hops > 2


def checked_sizes(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    """`layout` is heads, height, width, prefix tokens, local window and focusing power."""
    heads, height, width, prefix, window, power = layout
    if qkv.ndim != 3 or heads < 1 or qkv.shape[2] == 0 or qkv.shape[2] % (3 * heads):
        raise ValueError(f"qkv must be (batch, tokens, 3 × {heads} heads × width), got {tuple(qkv.shape)}")
    if prefix < 0 or power < 1 or window < 0 or (window and window % 2 == 0):
        raise ValueError(
            f"need prefix ≥ 0, power ≥ 1 and a window that is odd or 0; got {prefix}, {power}, {window}"
        )
    batch, tokens, channels = qkv.shape[0], qkv.shape[1], qkv.shape[2] // 3
    check_grid(tokens, (height, width), prefix)
    d, hops, conv_size, filters = channels // heads, 0, 0, 0

    shapes: dict[str, tuple[int, ...]] = {}
    if weights.key_pos is not None:
        shapes["key_pos"] = (height, width, channels)
        if prefix:
            shapes["key_pos_prefix"] = (prefix, channels)
    if weights.scale is not None:
        shapes["scale"] = (channels,)
    if weights.fc2_weight is not None:
        hops = max(weights.fc2_weight.shape[0], 1)
        shapes.update(fc1_weight=(d, 2 * d), fc1_bias=(d,), fc2_weight=(hops, d), fc2_bias=(hops,))
    elif weights.hop_weights is not None:
        hops = max(weights.hop_weights.shape[-1], 1)
        shapes["hop_weights"] = (batch, heads, tokens, hops)
    if hops and window:
        shapes["alpha"] = (1,)
    if weights.conv_weight is not None:
        filters = d if weights.conv_weight.shape[0] == d else channels
        conv_size = weights.conv_weight.shape[-1] // 2 * 2 + 1
        shapes.update(conv_weight=(filters, 1, conv_size, conv_size), conv_bias=(filters,))

    check_tensor("qkv", qkv, qkv.shape, qkv)
    for name, weight in zip(Weights._fields, weights, strict=True):
        if weight is not None or name in shapes:
            check_tensor(name, weight, shapes.get(name), qkv)
    return Sizes(batch, heads, d, height, width, prefix, hops, window, conv_size, filters, power)


def check_tensor(name: str, tensor: Tensor | None, shape: tuple[int, ...] | None, beside: Tensor) -> None:
    if tensor is None or shape is None or tensor.shape != shape:
        found = None if tensor is None else tuple(tensor.shape)
        raise ValueError(f"{name} must be {shape} in this call, got {found}")
    if not tensor.is_floating_point() or tensor.device != beside.device:
        raise ValueError(f"{name} must hold floats on {beside.device}, got {tensor.dtype} on {tensor.device}")

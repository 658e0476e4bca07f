"""The sizes of a fused call. Kernels trust them, so every tensor is checked against them here."""

from typing import NamedTuple

from torch import Tensor

from lisa_models.ops.lisa.operands import Weights, check_grid

REMEMBERED_CALLS = 1024  # checking takes as long as launching a kernel, and most calls repeat
_checked: dict[tuple, "Sizes"] = {}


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


def read_sizes(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    """`layout` is heads, height, width, prefix tokens, local window and focusing power. Checks nothing."""
    heads, height, width, prefix, window, power = layout
    batch, _, triple = qkv.shape
    d, hops, conv_size, filters = triple // (3 * heads), 0, 0, 0
    if weights.fc2_weight is not None:
        hops = max(weights.fc2_weight.shape[0], 1)
    elif weights.hop_weights is not None:
        hops = max(weights.hop_weights.shape[-1], 1)
    if weights.conv_weight is not None:
        shape = weights.conv_weight.shape
        filters, conv_size = d if shape[0] == d else heads * d, shape[-1] // 2 * 2 + 1
    return Sizes(batch, heads, d, height, width, prefix, hops, window, conv_size, filters, power)


def weight_shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `Weights`, were it there."""
    d, channels, hops = sizes.head_width, sizes.channels, sizes.hops
    return {
        "key_pos": (sizes.height, sizes.width, channels),
        "key_pos_prefix": (sizes.prefix, channels),
        "scale": (channels,),
        "fc1_weight": (d, 2 * d),
        "fc1_bias": (d,),
        "fc2_weight": (hops, d),
        "fc2_bias": (hops,),
        "hop_weights": (sizes.batch, sizes.heads, sizes.tokens, hops),
        "alpha": (1,),
        "conv_weight": (sizes.conv_filters, 1, sizes.conv_size, sizes.conv_size),
        "conv_bias": (sizes.conv_filters,),
        "alpha_logit": (1,),
    }


def checked_sizes(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    """`read_sizes`, once every tensor is known to fit them."""
    if type(qkv) is not Tensor:  # a fake tensor's sizes may be symbols, which have no hash
        return _check(qkv, weights, layout)
    call = (*layout, *[None if x is None else (x.shape, x.dtype, x.device) for x in (qkv, *weights)])
    sizes = _checked.get(call)
    if sizes is None:
        if len(_checked) >= REMEMBERED_CALLS:
            _checked.clear()
        sizes = _checked[call] = _check(qkv, weights, layout)
    return sizes


def _check(qkv: Tensor, weights: Weights, layout: list[int]) -> Sizes:
    heads, height, width, prefix, window, power = layout
    if qkv.ndim != 3 or heads < 1 or qkv.shape[2] == 0 or qkv.shape[2] % (3 * heads):
        raise ValueError(f"qkv must be (batch, tokens, 3 × {heads} heads × width), got {tuple(qkv.shape)}")
    if prefix < 0 or power < 1 or window < 0 or (window and window % 2 == 0):
        raise ValueError(
            f"need prefix ≥ 0, power ≥ 1 and a window that is odd or 0; got {prefix}, {power}, {window}"
        )
    check_grid(qkv.shape[1], (height, width), prefix)
    check_tensor("qkv", qkv, qkv.shape, qkv)
    sizes = read_sizes(qkv, weights, layout)
    gated, mixed = weights.fc2_weight is not None, bool(sizes.hops and window)
    needed = {
        "key_pos_prefix": weights.key_pos is not None and prefix > 0,
        **dict.fromkeys(("fc1_weight", "fc1_bias", "fc2_bias"), gated),
        "hop_weights": weights.hop_weights is not None and not gated,
        "alpha": mixed and weights.alpha_logit is None,
        "conv_bias": weights.conv_weight is not None,
        "alpha_logit": mixed and weights.alpha_logit is not None,
    }
    for (name, shape), weight in zip(weight_shapes(sizes).items(), weights, strict=True):
        if needed.get(name, weight is not None):
            check_tensor(name, weight, shape, qkv)
        elif weight is not None:
            raise ValueError(f"{name} must be None in this call")
    return sizes


def check_tensor(name: str, tensor: Tensor | None, shape: tuple[int, ...], beside: Tensor) -> None:
    if tensor is None or tensor.shape != shape:
        found = None if tensor is None else tuple(tensor.shape)
        raise ValueError(f"{name} must be {shape} in this call, got {found}")
    if not tensor.is_floating_point() or tensor.device != beside.device:
        raise ValueError(f"{name} must hold floats on {beside.device}, got {tensor.dtype} on {tensor.device}")

"""The parameters that LiSA inherits from FLatten: projections, key table, feature map and convolution."""

from typing import Any

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.from_softmax import silence_convolutions
from lisa_models.layers.position import resize_table, resized_parameter
from lisa_models.ops.features import add_key_positions, focused_features
from lisa_models.ops.operands import check_grid
from lisa_models.ops.portable import split_heads

MAX_FOCUS_POWER = 64


class FocusedLayer(nn.Module):
    """Owns those parameters; subclasses supply `forward`. An option that is off owns none."""

    # On DINOv2, this fits a block more closely than the paper's 3, or 1.
    options_from_softmax = (("focus_power", 2),)

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: int | tuple[int, int] | None = None,
        num_prefix_tokens: int = 0,
        *,
        feature_map: str | None = None,
        focus_power: float | None = None,
        dwc_kernel_size: int | None = None,
        use_key_pos: bool | None = None,
        lepe: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = options.whole_number("dim", dim, 0, minimum=1)
        self.num_heads = options.whole_number("num_heads", num_heads, 0, minimum=1)
        if dim % num_heads:
            raise ValueError(f"num_heads must divide dim={dim}, got {num_heads}")
        self.num_prefix_tokens = options.whole_number("num_prefix_tokens", num_prefix_tokens, 0, minimum=0)
        self.feature_map = options.choice("feature_map", feature_map, ("relu", "elu"))
        self.focus_power = options.number("focus_power", focus_power, 3, 1, MAX_FOCUS_POWER)
        kernel_size = options.odd_size("dwc_kernel_size", dwc_kernel_size, 5, may_be_zero=True)
        use_key_pos = options.flag("use_key_pos", use_key_pos, True)
        resolved: dict[str, Any] = {
            "feature_map": self.feature_map,
            "focus_power": self.focus_power,
            "dwc_kernel_size": kernel_size,
            "use_key_pos": use_key_pos,
        }
        self.options = resolved

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.qkv = nn.Linear(dim, 3 * dim, **place)
        self.proj = nn.Linear(dim, dim, **place)
        self.scale: nn.Parameter | None = nn.Parameter(torch.zeros(dim, **place))
        self.key_pos = nn.Parameter(torch.zeros(*_grid(grid_size), dim, **place)) if use_key_pos else None
        has_prefix_table = use_key_pos and self.num_prefix_tokens > 0
        self.key_pos_prefix = (
            nn.Parameter(torch.zeros(self.num_prefix_tokens, dim, **place)) if has_prefix_table else None
        )
        # `lepe`, BiFormer's name, has a filter per channel; `dwc` shares its filters among the heads.
        filters = dim if lepe else dim // num_heads
        conv = None
        if kernel_size:
            conv = nn.Conv2d(filters, filters, kernel_size, padding=kernel_size // 2, groups=filters, **place)
        self.dwc = None if lepe else conv
        self.lepe = conv if lepe else None

    def reset_parameters(self) -> None:
        """Zero the layer's own tensors. Its children reset theirs."""
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)

    def set_grid_size(self, grid_size: int | tuple[int, int]) -> None:
        """Resize the key table for good, which spares a resize in every forward pass at that size."""
        grid = _grid(grid_size)
        if self.key_pos is not None:
            self.key_pos = resized_parameter(self.key_pos, grid)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={value!r}" for name, value in {"num_heads": self.num_heads, **self.options}.items()
        )

    def _check_input(self, x: Tensor, grid: tuple[int, int]) -> None:
        if torch.jit.is_tracing():  # sizes are tensors there, and comparing them only raises warnings
            return
        if x.ndim != 3 or x.shape[-1] != self.dim:
            raise ValueError(f"the input must be (batch, tokens, {self.dim}), got {list(x.shape)}")
        check_grid(x.shape[1], grid, self.num_prefix_tokens)

    def _key_table(self, grid: tuple[int, int]) -> Tensor | None:
        table = self.key_pos
        return None if table is None else resize_table(table, grid)

    def _conv_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        if self.dwc is not None:
            return self.dwc.weight, self.dwc.bias
        if self.lepe is not None:
            return self.lepe.weight, self.lepe.bias
        return None, None

    @torch.no_grad()
    def start_from_softmax(self) -> None:
        silence_convolutions(self)
        for parameter in self.qkv.parameters():  # focusing sharpens the local softmax, so shorten q and k
            parameter[: 2 * self.dim] *= 0.5

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Softmax ignores an offset that all keys share, so the teacher's is arbitrary. A ReLU does not."""
        if self.qkv.bias is not None:
            self.qkv.bias.chunk(3)[1].copy_(-self.qkv.weight.chunk(3)[1] @ x.flatten(0, 1).mean(0))

    def _head_features(self, x: Tensor, grid: tuple[int, int]) -> list[Tensor]:
        """φ(q), φ(k) and v, split into heads."""
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        k = add_key_positions(k, self._key_table(grid), self.key_pos_prefix)
        scale = x.new_zeros(self.dim) if self.scale is None else self.scale
        q, k = (focused_features(part, scale, self.focus_power, self.feature_map == "elu") for part in (q, k))
        return [split_heads(part, self.num_heads) for part in (q, k, v)]


def _grid(grid_size: int | tuple[int, int] | None) -> tuple[int, int]:
    if grid_size is None or len(to_2tuple(grid_size)) != 2:
        raise ValueError(
            f"the key table needs grid_size=(height, width), got {grid_size!r}; or pass use_key_pos=False"
        )
    height, width = (options.whole_number("grid_size", side, 0, minimum=1) for side in to_2tuple(grid_size))
    return height, width

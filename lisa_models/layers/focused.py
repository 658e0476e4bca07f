"""The parameters that LiSA inherits from FLatten: projections, key table, feature map and convolution."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.base import AttentionLayer
from lisa_models.layers.position import resize_table, resized_parameter, stretch_table
from lisa_models.layers.unmodified import plain_convolution_tensors
from lisa_models.ops.lisa.operands import Grid, check_grid
from lisa_models.ops.lisa.portable import add_key_positions, as_images, as_tokens, focused_features, real_only

MAX_FOCUS_POWER = 64
QK_NORM_EPS = 1e-6  # as in timm's ViTs


class FocusedLayer(AttentionLayer):
    """Owns those parameters; subclasses supply `forward`. An option that is off owns none."""

    grid_size: list[int]  # empty if none was given

    # On DINOv2, this fits a block more closely than the paper's 3, or 1.
    options_from_softmax = (("focus_power", 2),)

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: int | Sequence[int] | None = None,
        num_prefix_tokens: int = 0,
        *,
        feature_map: str | None = None,
        focus_power: float | None = None,
        dwc_kernel_size: int | None = None,
        use_key_pos: bool | None = None,
        qkv_bias: bool | None = None,
        qk_norm: bool | None = None,
        proj_drop: float | None = None,
        lepe: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        self.feature_map = options.choice("feature_map", feature_map, ("relu", "elu"))
        self.focus_power = options.number("focus_power", focus_power, 3, 1, MAX_FOCUS_POWER)
        kernel_size = options.odd_size("dwc_kernel_size", dwc_kernel_size, 5, may_be_zero=True)
        use_key_pos = options.flag("use_key_pos", use_key_pos, True)
        qkv_bias, qk_norm = options.flag("qkv_bias", qkv_bias, True), options.flag("qk_norm", qk_norm, False)
        proj_drop = options.number("proj_drop", proj_drop, 0, 0, 1)
        if grid_size is None and use_key_pos:
            raise ValueError("the key table needs grid_size, such as (14, 14); or pass use_key_pos=False")
        self.grid_size = [] if grid_size is None else _sides(grid_size)
        self.grid_dimensions = len(self.grid_size) or 2
        self.options = {
            "feature_map": self.feature_map,
            "focus_power": self.focus_power,
            "dwc_kernel_size": kernel_size,
            "use_key_pos": use_key_pos,
        }
        # Listed only where they are set, so that other models' folders stay as the first release wrote them.
        later = (("qkv_bias", qkv_bias, True), ("qk_norm", qk_norm, False), ("proj_drop", proj_drop, 0))
        self.options |= {name: value for name, value, default in later if value != default}

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias, **place)
        self.q_norm = nn.LayerNorm(dim // num_heads, QK_NORM_EPS, **place) if qk_norm else None
        self.k_norm = nn.LayerNorm(dim // num_heads, QK_NORM_EPS, **place) if qk_norm else None
        self.proj = nn.Linear(dim, dim, **place)
        self.proj_drop = nn.Dropout(proj_drop) if proj_drop else None
        self.scale: nn.Parameter | None = nn.Parameter(torch.zeros(dim, **place))
        self.key_pos = nn.Parameter(torch.zeros(*self.grid_size, dim, **place)) if use_key_pos else None
        has_prefix_table = use_key_pos and self.num_prefix_tokens > 0
        self.key_pos_prefix = (
            nn.Parameter(torch.zeros(self.num_prefix_tokens, dim, **place)) if has_prefix_table else None
        )
        # `lepe`, BiFormer's name, has a filter per channel; `dwc` shares its filters among the heads.
        filters = dim if lepe else dim // num_heads
        conv = None
        if kernel_size:
            kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[self.grid_dimensions - 1]
            conv = kind(filters, filters, kernel_size, padding=kernel_size // 2, groups=filters, **place)
        self.dwc = None if lepe else conv
        self.lepe = conv if lepe else None

    def set_grid_size(self, grid_size: int | Sequence[int]) -> None:
        """Resize the key table for good, which spares a resize in every forward pass at that size."""
        grid = _sides(grid_size)
        if len(grid) != self.grid_dimensions:
            raise ValueError(f"this layer's grid_size has {self.grid_dimensions} side(s), got {grid_size!r}")
        self.grid_size = grid
        if self.key_pos is not None:
            self.key_pos = resized_parameter(self.key_pos, grid)

    def _checked_grid(self, x: Tensor, grid: Grid | None, mask: Tensor | None) -> Grid:
        """The grid of this call."""
        if grid is None:
            if len(self.grid_size) == 0:
                raise ValueError("this layer was built without grid_size, so each call must pass grid")
            grid = self.grid_size
        if torch.jit.is_tracing():  # sizes are tensors there, and comparing them only raises warnings
            return grid
        if x.ndim != 3 or x.shape[-1] != self.dim:
            raise ValueError(f"the input must be (batch, tokens, {self.dim}), got {list(x.shape)}")
        check_grid(x.shape[1], grid, self.num_prefix_tokens, self.grid_dimensions)
        if mask is not None:
            _check_mask(mask, x)
        return grid

    def _project(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """q, k and v side by side, with zeros for the padding."""
        qkv = self.qkv(real_only(x, mask))
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.unflatten(-1, (3, self.num_heads, self.dim // self.num_heads)).unbind(2)
            qkv = torch.stack([self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype), v], 2).flatten(2)
        return real_only(qkv, mask)

    def _output(self, y: Tensor, mask: Tensor | None) -> Tensor:
        y = self.proj(y)
        if self.proj_drop is not None:
            y = self.proj_drop(y)
        return real_only(y, mask)

    def _key_table(self, grid: Grid, mask: Tensor | None) -> Tensor | None:
        """`(rows, columns, C)` for a grid of any dimensions; with a mask, one for each sample."""
        table = self.key_pos
        if table is None:
            return None
        if mask is not None:
            tables = stretch_table(table, mask[:, self.num_prefix_tokens :].unflatten(1, grid))
            return tables.unsqueeze(1).flatten(1, -3)
        table = resize_table(table, grid)
        return table if len(grid) == 2 else table.unsqueeze(0).flatten(0, -3)

    def _conv_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        """The weight and bias, unless the convolution has to be called."""
        if not torch.jit.is_scripting():
            return plain_convolution_tensors(self.lepe if self.dwc is None else self.dwc) or (None, None)
        return None, None

    def _add_called_convolution(self, y: Tensor, v: Tensor, grid: Grid) -> Tensor:
        prefix, heads = self.num_prefix_tokens, self.num_heads
        if self.dwc is not None:
            return y + as_tokens(self.dwc(as_images(v, grid, prefix, heads)), prefix, heads)
        if self.lepe is not None:
            return y + as_tokens(self.lepe(as_images(v, grid, prefix)), prefix)
        return y

    @torch.no_grad()
    def start_from_softmax(self) -> None:
        super().start_from_softmax()
        for parameter in self.qkv.parameters():  # focusing sharpens the local softmax, so shorten q and k
            parameter[: 2 * self.dim] *= 0.5

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Softmax ignores an offset that all keys share, so the teacher's is arbitrary. A ReLU does not."""
        if self.qkv.bias is not None:
            self.qkv.bias.chunk(3)[1].copy_(-self.qkv.weight.chunk(3)[1] @ x.flatten(0, 1).mean(0))

    def _features(self, x: Tensor, grid: Grid, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """φ(q), φ(k) and v, each `(batch, n, C)`."""
        q, k, v = self._project(x, mask).chunk(3, dim=-1)
        k = add_key_positions(k, self._key_table(grid, mask), self.key_pos_prefix)
        scale = x.new_zeros(self.dim) if self.scale is None else self.scale
        power, elu = self.focus_power, self.feature_map == "elu"
        q, k = focused_features(q, scale, power, elu), focused_features(k, scale, power, elu)
        return q, real_only(k, mask), v

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, self.dim // self.num_heads)).transpose(1, 2)


def _sides(grid_size: int | Sequence[int]) -> list[int]:
    """One number stands for a square."""
    sides = list(grid_size) if isinstance(grid_size, Iterable) else [grid_size, grid_size]
    if not 1 <= len(sides) <= 3:
        raise ValueError(f"grid_size must have one, two or three sides, got {grid_size!r}")
    return [options.whole_number("grid_size", side, 0, minimum=1) for side in sides]


def _check_mask(mask: Tensor, x: Tensor) -> None:
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this exact test
        if not isinstance(mask, Tensor):
            raise ValueError(f"mask must be a tensor of booleans, got a {type(mask).__name__}")
    if mask.dtype != torch.bool:  # an additive mask has 0 for real tokens, so a cast could invert it
        raise ValueError(f"mask must hold booleans, true for real tokens; got {mask.dtype}")
    if mask.shape != x.shape[:2] or mask.device != x.device:
        raise ValueError(
            f"mask must be (batch, tokens) = {list(x.shape[:2])} on {x.device}, prefix tokens included; "
            f"got {list(mask.shape)} on {mask.device}"
        )

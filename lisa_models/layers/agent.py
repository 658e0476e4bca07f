"""Agent Attention (Han et al., ECCV 2024), and the same transition matrix under LiSA's walk."""

import math
from typing import Any

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn

from lisa_models.layers import options
from lisa_models.layers.base import AttentionLayer
from lisa_models.layers.factors import Factors, walk_factors
from lisa_models.layers.hops import HOP_OPTIONS, HopMixer
from lisa_models.layers.position import resize_table, resized_parameter
from lisa_models.ops.lisa.operands import check_grid
from lisa_models.ops.lisa.portable import as_images, as_tokens, merge_heads, split_heads

COARSE_SIDE = 7


class AgentBias(nn.Module):
    """A bias between each head's agents and each token: a coarse map, plus a row term and a column term."""

    def __init__(self, channels: int, grid: tuple[int, int], num_prefix_tokens: int) -> None:
        super().__init__()
        self.coarse = nn.Parameter(torch.empty(COARSE_SIDE, COARSE_SIDE, channels))
        self.rows = nn.Parameter(torch.empty(grid[0], 1, channels))
        self.columns = nn.Parameter(torch.empty(1, grid[1], channels))
        self.prefix = nn.Parameter(torch.empty(num_prefix_tokens, channels)) if num_prefix_tokens else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            trunc_normal_(parameter, std=0.02)

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        self.rows = resized_parameter(self.rows, (grid[0], 1))
        self.columns = resized_parameter(self.columns, (1, grid[1]))

    def forward(self, grid: tuple[int, int]) -> Tensor:
        """`(n, h · agents)`."""
        lines = resize_table(self.rows, (grid[0], 1)) + resize_table(self.columns, (1, grid[1]))
        bias = (resize_table(self.coarse, grid) + lines).flatten(0, 1)
        return bias if self.prefix is None else torch.cat([self.prefix, bias])


class AgentAttention(AttentionLayer):
    """Agents, which are pooled queries, read the tokens (R); then the tokens read the agents (L)."""

    option_names: tuple[str, ...] = ("num_agents",)

    def __init__(
        self,
        dim: int,
        num_heads: int,
        grid_size: tuple[int, int],
        num_prefix_tokens: int = 0,
        *,
        num_agents: int | None = None,
    ) -> None:
        super().__init__(dim, num_heads, num_prefix_tokens)
        agents = options.whole_number("num_agents", num_agents, 49, minimum=1)
        self.agents_per_side = math.isqrt(agents)
        if self.agents_per_side**2 != agents:
            raise ValueError(f"num_agents must be a square, such as 9, 16 or 49; got {agents}")
        self.options = {"num_agents": agents}
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.dwc = nn.Conv2d(dim, dim, 3, padding=1, groups=dim)
        self.key_bias: AgentBias | None = AgentBias(num_heads * agents, grid_size, num_prefix_tokens)
        self.query_bias: AgentBias | None = AgentBias(num_heads * agents, grid_size, num_prefix_tokens)

    def set_grid_size(self, grid: tuple[int, int]) -> None:
        for bias in (self.key_bias, self.query_bias):
            if bias is not None:
                bias.set_grid_size(grid)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        check_grid(x.shape[1], grid, self.num_prefix_tokens)
        qkv = self.qkv(x).chunk(3, dim=-1)
        q, k, v, left, right = self._operands(qkv, grid)
        y = merge_heads(self._propagate(q, k, v, left, right, grid))
        prefix = self.num_prefix_tokens
        return self.proj(y + as_tokens(self.dwc(as_images(qkv[2], grid, prefix)), prefix))

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        _, _, v, left, right = self._operands(self.qkv(x).chunk(3, dim=-1), grid)
        return Factors(left, right, v)

    def _operands(
        self, qkv: list[Tensor], grid: tuple[int, int]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """q, k and v by head, then L and R."""
        q, k = split_heads(qkv[0], self.num_heads), split_heads(qkv[1], self.num_heads)
        agents = self._pool(q, grid) * q.shape[-1] ** -0.5
        to_agents, from_agents = q @ agents.transpose(2, 3), agents @ k.transpose(2, 3)
        if self.key_bias is not None and self.query_bias is not None:
            to_agents = to_agents + split_heads(self.query_bias(grid)[None], self.num_heads)
            from_agents = from_agents + split_heads(self.key_bias(grid)[None], self.num_heads).transpose(2, 3)
        return q, k, split_heads(qkv[2], self.num_heads), to_agents.softmax(-1), from_agents.softmax(-1)

    def _propagate(
        self, q: Tensor, k: Tensor, v: Tensor, left: Tensor, right: Tensor, grid: tuple[int, int]
    ) -> Tensor:
        return left @ (right @ v)

    def _pool(self, q: Tensor, grid: tuple[int, int]) -> Tensor:
        """Adaptive average pooling as two products, which export at any size and are deterministic."""
        image = q[:, :, self.num_prefix_tokens :].unflatten(2, grid)
        narrow = cell_averages(grid[1], self.agents_per_side, q) @ image
        pooled = cell_averages(grid[0], self.agents_per_side, q) @ narrow.flatten(3)
        return pooled.unflatten(3, (self.agents_per_side, -1)).flatten(2, 3)


class LiSAAgentAttention(AgentAttention, HopMixer):
    """L and R are stochastic already, so need no normaliser. The gate and Yl read the raw q and k."""

    option_names = (*HOP_OPTIONS, "num_agents")

    def __init__(self, *layout: Any, num_agents: int | None = None, **hop_options: Any) -> None:
        super().__init__(*layout, num_agents=num_agents)
        self.options |= self.init_hops(self.dim // self.num_heads, **hop_options)
        if self.hops <= 1 and self.infinite_beta is None:
            self.key_bias = self.query_bias = None  # nothing reads L or R, and unused parameters stop DDP

    def start_from_softmax(self) -> None:
        super().start_from_softmax()
        self.favour_one_hop()

    def factors(self, x: Tensor, grid: tuple[int, int]) -> Factors:
        return walk_factors(self, *self._operands(self.qkv(x).chunk(3, dim=-1), grid), grid)

    def _propagate(
        self, q: Tensor, k: Tensor, v: Tensor, left: Tensor, right: Tensor, grid: tuple[int, int]
    ) -> Tensor:
        return self.mix(q, k, v, left, right, grid, self.num_prefix_tokens)


def cell_averages(length: int, cells: int, like: Tensor) -> Tensor:
    """`(cells, length)`: each cell averages the positions that overlap it."""
    cell = torch.arange(cells, device=like.device)[:, None]
    position = torch.arange(length, device=like.device)
    overlaps = ((position + 1) * cells > cell * length) & (position * cells < (cell + 1) * length)
    return (overlaps.to(like.dtype) / overlaps.sum(1, keepdim=True)).to(like.dtype)

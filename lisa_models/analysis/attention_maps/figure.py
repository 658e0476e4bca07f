"""The picture: one token's maps, the gate's weights, each layer's α, and over-smoothing."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from lisa_models.analysis.attention_maps.capture import View
from lisa_models.analysis.attention_maps.maps import LandmarkMaps
from lisa_models.pictures.picture import principal_colours

COLOURS = "inferno"
OPACITY = 0.75  # of a map over the photograph
MIN_SPAN = 0.02  # of a colour scale, as a share of its top: any less would paint rounding errors
OUTLIERS = 0.01  # the share of patches above a scale's top, so that a few cannot leave the rest black
BLUE, ORANGE, MARK = "#0072b2", "#e69f00", "#00e5ff"
PANEL_INCHES, PLOT_INCHES = 3.0, 2.8
CLOSE_UP = 4  # patches around the neighbourhood in the local branch's panel
FAINTEST = 0.1  # of an even spread, on a logarithmic scale

Panel = Callable[[Axes], None]


def draw_png(view: View) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A letter of a name that the font lacks is drawn as a box, which says as much as the warning.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw_figure(view).savefig(content, format="png", dpi=100)
    return content.getvalue()


def draw_figure(view: View) -> Figure:
    maps = view.layers[view.layer]
    panels = (_LandmarkSheet if isinstance(maps, LandmarkMaps) else _Sheet)(view).panels()
    count = len(panels)
    columns = 3 if count in (2, 3, 5, 6, 9) else 4 if count < 13 else 5
    lines = math.ceil(count / columns)
    aspect = min(max(view.photo.height / view.photo.width, 0.3), 1.5)
    heights = (lines * (PANEL_INCHES * aspect + 0.55), PLOT_INCHES)
    figure = Figure(figsize=(columns * (PANEL_INCHES + 0.8), sum(heights) + 0.7), layout="constrained")
    head = f"mean of {maps.num_heads} heads" if view.request.head is None else f"head {view.request.head}"
    where = f"layer {view.layer} ({maps.name}), {head}, {maps.grid[0]} × {maps.grid[1]} patches"
    title = textwrap.fill(view.title, 35 * columns, max_lines=2)
    figure.suptitle(f"{title}\n{where}; hops and mix in multiples of an even spread", parse_math=False)
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
    for index, draw in enumerate(panels, start=1):
        draw(top.add_subplot(lines, columns, index, xticks=[], yticks=[]))
    left, right = bottom.subplots(1, 2)
    _plot_alphas(left, view)
    _plot_smoothing(right, view)
    return figure


class _Sheet:
    """Draws the panels that lie over the photograph. Their coordinates are the grid's."""

    def __init__(self, view: View) -> None:
        self.view, self.maps = view, view.layers[view.layer]
        self.token = view.token(self.maps)
        self.rows = self.maps.rows(self.token, view.hop_count(self.maps))
        self.visible = self.maps._windows == self.maps._windows[self.token]
        patch = self.token - self.maps.num_prefix_tokens
        self.cell = divmod(patch, self.maps.grid[1]) if patch >= 0 else None
        self.placing: dict[str, Any] = {
            "extent": (0, self.maps.grid[1], self.maps.grid[0], 0),
            "aspect": (view.photo.height / self.maps.grid[0]) / (view.photo.width / self.maps.grid[1]),
        }

    def panels(self) -> list[Panel]:
        beta = self.maps.hop_weights[: len(self.rows.hops)]
        # Weights that are the same for every token need no map: the hops' titles give them.
        gates = [partial(self.draw_gate, t=t) for t in range(len(beta)) if beta[t].amin() != beta[t].amax()]
        hops = [partial(self.draw_hop, t=t) for t in range(len(self.rows.hops))]
        return [self.draw_photo, *self.branch_panels(), *hops, *gates]

    def branch_panels(self) -> list[Panel]:
        if self.rows.local is None:
            return [self.draw_mix]
        return [partial(self.draw_local, local=self.rows.local), self.draw_mix]

    def draw_gate(self, axes: Axes, t: int) -> None:
        self.draw_map(axes, self.maps.hop_weights[t], f"gate: each patch's weight for hop {t}", "viridis")

    def draw_photo(self, axes: Axes) -> None:
        axes.imshow(self.view.photo, **self.placing)
        point = self.view.request.point
        self._finish(axes, "the class token" if point is None else f"the patch at {point[0]:g},{point[1]:g}")
        if self.cell:  # a fine grid's patch is too small to find
            axes.plot(self.cell[1] + 0.5, self.cell[0] + 0.5, "o", ms=26, mfc="none", mec=MARK, mew=1.5)

    def draw_hop(self, axes: Axes, t: int) -> None:
        beta = self.maps.hop_weights[t : t + 1, :, self.token]
        weight = f"weight {self._head(beta[0]):.2f}" if len(beta) else "not used by the layer"
        title = f"hop {t}{' (itself)' if t == 0 else ''}: {weight}"
        self._draw_row(axes, self.rows.hops[t], title, self.visible)

    def draw_mix(self, axes: Axes) -> None:
        # The token and its neighbours outweigh the others many times over, and would leave them all black.
        distant = self.visible.clone()
        distant[self.token] = False
        if self.rows.local is not None and self.cell:
            reach, (row, column) = self.maps._reach, self.cell
            near = (slice(max(0, at - reach), at + reach + 1) for at in (row, column))
            self.maps.on_grid(distant)[tuple(near)] = False
        has_spread = self.maps.on_grid(self.rows.mixed * distant).any()
        self._draw_row(axes, self.rows.mixed, "the mix", distant if has_spread else self.visible)

    def draw_local(self, axes: Axes, local: Tensor) -> None:
        title = f"local branch: α = {self.maps.alpha:.2f}"
        if self.cell is None:
            self.draw_map(axes, local, f"{title}, on itself alone")
            return
        (row, column), (height, width) = self.cell, self.maps.grid
        reach = self.maps._reach + CLOSE_UP
        zoom = min(1, (2 * reach + 1) / min(height, width))
        self.draw_map(axes, local, title + (", close up" if zoom < 1 else ""))
        left = min(max(column + 0.5 - zoom * width / 2, 0), (1 - zoom) * width)
        top = min(max(row + 0.5 - zoom * height / 2, 0), (1 - zoom) * height)
        axes.set(xlim=(left, left + zoom * width), ylim=(top + zoom * height, top))

    def draw_map(
        self, axes: Axes, weights: Tensor, title: str, colours: str = COLOURS, scale_by: Tensor | None = None
    ) -> None:
        """`weights` is `(h, n)`. The colours span the tokens that `scale_by` marks, or else all."""
        values = self.maps.on_grid(self._head(weights))
        spanned = values if scale_by is None else values[self.maps.on_grid(scale_by)]
        outliers = int(OUTLIERS * spanned.count_nonzero().item())
        high = spanned.flatten().topk(outliers + 1).values[-1].item() or 1.0
        low = min(spanned.min().item(), (1 - MIN_SPAN) * high)
        self._paint(axes, values, title, colours, Normalize(low, high))

    def _paint(self, axes: Axes, values: Tensor, title: str, colours: str, scale: Any) -> None:
        axes.imshow(self.view.photo.convert("L"), cmap="gray", vmin=0, vmax=255, **self.placing)
        # A weight of exactly zero is out of the token's sight, and stays uncoloured.
        heat = torch.where(values > 0, values, math.nan).numpy()
        style: dict[str, Any] = {"norm": scale, "alpha": OPACITY, "interpolation": "nearest"}
        drawn = axes.imshow(heat, cmap=colours, **style, **self.placing)
        bar = axes.inset_axes((1.02, 0, 0.04, 1))
        axes.figure.colorbar(drawn, cax=bar, extend="max" if values.max() > scale.vmax else "neither")
        bar.tick_params(labelsize=8)
        self._finish(axes, title)

    def _draw_row(self, axes: Axes, row: Tensor, title: str, scale_by: Tensor) -> None:
        self._note_prefix(axes, row)
        self.draw_map(axes, row * self.visible.sum(), title, scale_by=scale_by)

    def _note_prefix(self, axes: Axes, row: Tensor) -> None:
        on_prefix = self._head(row)[: self.maps.num_prefix_tokens].sum()
        if on_prefix >= 0.005:
            axes.set_xlabel(f"{on_prefix:.0%} goes to prefix tokens", fontsize=8, labelpad=2)

    def _head(self, weights: Tensor) -> Tensor:
        return weights.mean(0) if self.view.request.head is None else weights[self.view.request.head]

    def _finish(self, axes: Axes, title: str) -> None:
        axes.set_title(title, fontsize=10)
        if self.cell:
            axes.add_patch(Rectangle((self.cell[1], self.cell[0]), 1, 1, fill=False, edgecolor=MARK))


class _LandmarkSheet(_Sheet):
    """The branches, their mix and exact softmax share one logarithmic scale, so that they can be compared."""

    maps: LandmarkMaps

    def branch_panels(self) -> list[Panel]:
        exact, (direct, through) = self.maps.exact_row(self.token), self.maps._branches(self.token)
        heads = range(self.maps.num_heads) if self.view.request.head is None else [self.view.request.head]
        planned = [head for head in heads if self.maps._one_hop.plans[head]]
        if self._head(through).any():
            alpha = self._head(direct).sum()
            rows = {
                f"its exact keys: α = {alpha:.2f}": direct,
                f"through the landmarks: {1 - alpha:.2f}": through,
                "the mix": self.rows.mixed,
                "exact softmax, for comparison": exact,
            }
        else:
            rows = {f"exact softmax, {'for this token' if planned else 'as landmarks would not pay'}": exact}
            rows |= {"the mix": self.rows.mixed} if self.maps._one_hop.gain.any() else {}
        high = max(self.maps.on_grid(self._head(exact)).max().item() * exact.shape[1], 2.0)
        shares = [partial(self.draw_share, row=row, title=title, high=high) for title, row in rows.items()]
        return [*shares, *(partial(self.draw_clusters, head=head) for head in planned[:1])]

    def draw_share(self, axes: Axes, row: Tensor, title: str, high: float) -> None:
        self._note_prefix(axes, row)
        values = self.maps.on_grid(self._head(row)) * row.shape[1]
        values = values.where(values >= 0, FAINTEST)  # the walk can take a weight below zero
        self._paint(axes, values, title, COLOURS, LogNorm(FAINTEST, high))

    def draw_clusters(self, axes: Axes, head: int) -> None:
        """Alike keys get alike colours: the three main directions of their clusters' mean keys."""
        members = self.maps.clusters[head].flatten()
        keys = self.maps._one_hop.keys[0, head, self.maps.num_prefix_tokens :]
        means = keys.scatter_reduce(0, members[:, None].expand_as(keys), keys, "mean", include_self=False)
        keys = F.pad(means[members], (0, 3))  # a head may be narrower than that
        colours = principal_colours(keys)(keys)
        axes.imshow(colours.unflatten(0, self.maps.grid).numpy(), interpolation="nearest", **self.placing)
        self._finish(axes, f"the {len(members.unique())} clusters of keys in head {head}")


def _plot_alphas(axes: Axes, view: View) -> None:
    colours = [ORANGE if index == view.layer else BLUE for index in view.alphas]
    bars = axes.bar(list(view.alphas), list(view.alphas.values()), color=colours)
    axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2, rotation=90 if len(colours) > 12 else 0)
    axes.set(xlabel="layer", ylabel="α", ylim=(0, 1.15))
    branch = "exact keys'" if isinstance(view.layers[view.layer], LandmarkMaps) else "local branch's"
    axes.set_title(f"The {branch} share in each layer", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _plot_smoothing(axes: Axes, view: View) -> None:
    maps, head = view.layers[view.layer], view.request.head
    chosen = slice(None) if head is None else slice(head, head + 1)
    axes.plot(maps.similarity.numpy(), color="0.8", linewidth=1)[0].set_label("each head")
    label = "mean of the heads" if head is None else f"head {head}"
    axes.plot(maps.similarity[:, chosen].mean(1).numpy(), ".-", color=BLUE, label=label)
    mixed = maps.mixed_similarity[chosen].mean().item()
    axes.axhline(mixed, color=ORANGE, linestyle="--", label="after the layer's mix")
    axes.set(xlabel="hops, t", ylabel="mean cosine between patches")
    axes.set_ylim(min(0, maps.similarity.min().item(), mixed) - 0.03, 1.05)
    axes.set_title(f"Over-smoothing: how alike the values $S^t v$ are in layer {view.layer}", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)

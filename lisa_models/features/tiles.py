"""Cutting a picture into overlapping tiles, and blending their maps into one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Cuts(NamedTuple):
    """The tiles along one axis, in pixels. All are equally long, so that the model sees one size."""

    starts: list[int]
    length: int

    def shares(self, stride: int) -> list[Tensor]:
        """How much each tile counts in each of its cells. It fades out towards a neighbour, with no seam."""
        cells, starts = self.length // stride, [start // stride for start in self.starts]
        centres, total, weights = torch.arange(cells) + 0.5, torch.zeros(starts[-1] + cells), []
        for start in starts:
            weight = torch.minimum(centres, cells - centres)  # the distance to the tile's nearer end
            total[start : start + cells] += weight
            weights.append(weight)
        return [weight / total[start : start + cells] for start, weight in zip(starts, weights, strict=True)]


def cut(side: int, tile: int | None, overlap: int, stride: int) -> Cuts:
    """The fewest tiles that overlap by at least `overlap`, evenly spread. `stride` divides every length."""
    if tile is None or side <= tile:
        return Cuts([0], side)
    gaps, room = math.ceil((side - tile) / (tile - overlap)), (side - tile) // stride
    return Cuts([stride * (index * room // gaps) for index in range(gaps + 1)], tile)


class Mosaic:
    """One layer's map of the whole picture, to which the tiles are added."""

    def __init__(self, down: Cuts, across: Cuts, stride: int) -> None:
        self._down, self._across, self._stride = down, across, stride
        self._shares = down.shares(stride), across.shares(stride)
        self.map = torch.empty(0)

    def add(self, row: int, column: int, tile: Tensor) -> None:
        """`tile` is `(rows, columns, C)`."""
        if not self.map.numel():
            sides = ((cuts.starts[-1] + cuts.length) // self._stride for cuts in (self._down, self._across))
            self.map = tile.new_zeros(*sides, tile.shape[2])
        top, left = self._down.starts[row] // self._stride, self._across.starts[column] // self._stride
        share = torch.outer(self._shares[0][row], self._shares[1][column])
        self.map[top : top + tile.shape[0], left : left + tile.shape[1]].addcmul_(tile, share[..., None])

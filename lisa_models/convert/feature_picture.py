"""Both models' patch features, side by side."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from lisa_models.pictures.sizes import Size, by_area, size_text
from lisa_models.runtime.files import atomic_write

ROWS = 3


class FeatureSheet:
    """A row for each of the first pictures that are compared, at the smallest and the largest of `sizes`."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        ordered = by_area(sizes)
        self._shown: dict[Size, list[tuple[Tensor, Tensor, Tensor]]] = {ordered[0]: [], ordered[-1]: []}

    def wants(self, size: Size) -> bool:
        return size in self._shown and len(self._shown[size]) < ROWS

    def add(self, size: Size, photo: Tensor, wanted: Tensor, got: Tensor) -> None:
        """`wanted` and `got` are the teacher's and the student's patches, `(H·W, C)`."""
        self._shown[size].append((photo, wanted.cpu(), got.cpu()))

    def save(self, path: Path) -> None:
        rows, columns = max(map(len, self._shown.values())), 1 + 2 * len(self._shown)
        figure = Figure(figsize=(2.1 * columns, 2.1 * rows + 0.8), layout="constrained")
        figure.suptitle("Patch features, coloured by the teacher's first three principal components")
        panels = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for place, (size, shown) in enumerate(self._shown.items()):
            for row, (photo, wanted, got) in zip(panels, shown, strict=False):
                row[0].imshow(photo.numpy())
                colours = principal_colours(wanted)  # one map for both, so that a difference is a real one
                rows = math.isqrt(len(got) * photo.shape[0] // photo.shape[1])
                for axes, features in zip(row[1 + 2 * place :], (wanted, got), strict=False):
                    grid = colours(features).unflatten(0, (rows, -1))
                    axes.imshow(grid.numpy(), interpolation="nearest")
                row[2 + 2 * place].set_xlabel(f"cosine {F.cosine_similarity(wanted, got).mean():.2f}")
            for offset, name in enumerate(("teacher", "student"), 1):
                panels[0, offset + 2 * place].set_title(f"{name}, {size_text(size)} px")
        with atomic_write(path) as file:
            figure.savefig(file, format="png", dpi=100)


def principal_colours(fitted: Tensor) -> Callable[[Tensor], Tensor]:
    """From features to RGB, 0 to 1, by the first three principal components of `fitted`, `(n, C)`."""
    centred = fitted - fitted.mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    low, high = (fitted @ axes).quantile(torch.tensor([0.02, 0.98]), dim=0)
    return lambda features: ((features @ axes - low) / (high - low).clamp_min(1e-12)).clamp(0, 1)

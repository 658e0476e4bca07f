"""Both models' patch features, side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from lisa_models.convert.likeness import final_tokens
from lisa_models.convert.pictures import plain_batches
from lisa_models.convert.teacher import Teacher
from lisa_models.training.hardware import Hardware
from lisa_models.training.plots import save_figure

ROWS = 3


def draw_features(
    teacher: Teacher,
    student: Any,
    paths: Sequence[Path],
    sizes: Sequence[int],
    hardware: Hardware,
    path: Path,
) -> None:
    """A row for each picture, at the smallest and the largest of `sizes`."""
    paths, sizes = paths[:ROWS], sorted({min(sizes), max(sizes)})
    columns, preprocessing = 1 + 2 * len(sizes), teacher.preprocessing
    figure = Figure(figsize=(2.1 * columns, 2.1 * len(paths) + 0.8), layout="constrained")
    figure.suptitle("Patch features, coloured by the teacher's first three principal components")
    panels = figure.subplots(len(paths), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for place, size in enumerate(sizes):
        for row, image in zip(panels, plain_batches(paths, preprocessing, size, 1, hardware), strict=True):
            photo = image[0].permute(1, 2, 0).cpu() * torch.tensor(preprocessing["std"])
            row[0].imshow((photo + torch.tensor(preprocessing["mean"])).clamp(0, 1).expand(-1, -1, 3))
            wanted, got = (
                final_tokens(model, image, hardware)[0, model.num_prefix_tokens :].cpu()
                for model in (teacher.model, student)
            )
            for axes, colours in zip(row[1 + 2 * place :], _colours(wanted, got), strict=False):
                axes.imshow(colours.unflatten(0, (size // student.patch_size, -1)), interpolation="nearest")
            row[2 + 2 * place].set_xlabel(f"cosine {F.cosine_similarity(wanted, got).mean():.2f}")
        for offset, name in enumerate(("teacher", "student"), 1):
            panels[0, offset + 2 * place].set_title(f"{name}, {size} px")
    save_figure(figure, path)


def _colours(wanted: Tensor, got: Tensor) -> list[Tensor]:
    """One map from features to colours serves both, so that a difference in colour is a real one."""
    centred = wanted - wanted.mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    low, high = (wanted @ axes).quantile(torch.tensor([0.02, 0.98]), dim=0)
    return [
        ((features @ axes - low) / (high - low).clamp_min(1e-12)).clamp(0, 1) for features in (wanted, got)
    ]

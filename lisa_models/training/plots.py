"""A run's pictures: its learning curves, and a sheet of predictions."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from lisa_models.runtime.files import atomic_write

BLUE, ORANGE, VERMILION = "#0072b2", "#e69f00", "#d55e00"  # distinct with any colour vision


def plot_curves(history: Sequence[dict[str, float]], title: str) -> bytes:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    losses, accuracy = figure.subplots(1, 2)
    epochs = [row["epoch"] for row in history]
    for axes, column, label, colour in (
        (losses, "train_loss", "training (smoothed labels)", ORANGE),
        (losses, "val_loss", "validation", BLUE),
        (accuracy, "val_top1", f"validation, {history[-1]['val_top1']:.1f}% at the end", BLUE),
    ):
        axes.plot(epochs, [row[column] for row in history], ".-", label=label, color=colour)
    for axes, quantity in ((losses, "cross-entropy"), (accuracy, "top-1 accuracy (%)")):
        axes.set(xlabel="epoch", ylabel=quantity)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return _png(figure)


def plot_predictions(
    images: Sequence[Image.Image], guesses: Sequence[tuple[str, float]], truths: Sequence[str], path: Path
) -> None:
    """Each image under its predicted class and that class's probability."""
    columns = 10
    rows = math.ceil(len(images) / columns)
    figure = Figure(figsize=(1.3 * columns, 1.7 * rows + 0.4), layout="constrained")
    right = sum(guess == truth for (guess, _), truth in zip(guesses, truths, strict=True))
    figure.suptitle(f"Predictions on held-out images: {right} of these {len(images)} are right")
    for index, (image, (guess, probability), truth) in enumerate(zip(images, guesses, truths, strict=True)):
        axes = figure.add_subplot(rows, columns, index + 1, xticks=[], yticks=[])
        axes.imshow(image)
        colour = "black" if guess == truth else VERMILION
        axes.set_title(f"{guess} {probability:.0%}", color=colour, fontsize=10, parse_math=False)
        if guess != truth:
            axes.set_xlabel(f"truly {truth}", color=colour, fontsize=10, parse_math=False)
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(_png(figure))


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()

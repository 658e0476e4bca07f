"""`lisa train --demo`: a small LiSA model on the Fashion-MNIST sample in `demo_data`."""

import random
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.pictures.finding import find_images
from lisa_models.pictures.reading import read_image
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.training.inference import SavedClassifier
from lisa_models.training.run_folder import TrainingFolder
from lisa_models.training.train import train

CREDIT = "Demo: a sample of Fashion-MNIST (Xiao, Rasul and Vollgraf; Zalando SE, MIT licence)"
DATA_FOLDER = "fashion-mnist"
SHEET_FILE = "predictions.png"
SHEET_IMAGES, SHEET_SHAPE = 40, (4, 10)
VERMILION = "#d55e00"  # distinct from black with any colour vision
DEMO_OPTIONS: dict[str, Any] = {
    "model": "lisa_vit_tiny",
    "model_kwargs": {"patch_size": 4, "embed_dim": 64, "depth": 4, "num_heads": 2, "global_pool": "avg"},
    "img_size": 28,
    "epochs": 10,
    "batch_size": 32,
    "lr": 2e-3,
    "augment": "none",
}


def train_demo(
    options: dict[str, Any], run: TrainingFolder, hardware: Hardware, reporter: Reporter
) -> dict[str, float]:
    """`train` on the sample, then draw a sheet of predictions."""
    reporter.say(CREDIT)
    data = run.path.resolve() / DATA_FOLDER
    saved = hardware.on_primary(run.load_settings)
    if saved and Path(saved.recipe.data).name != DATA_FOLDER:
        raise InputError(f"{run.path} holds a run on {saved.recipe.data}. To resume it, leave out --demo.")
    hardware.on_primary(lambda: unpack_sample(data))
    if not hardware.on_primary(run.holds_run):  # one that resumes has its own recipe
        options = demo_options(options)
    last = train(options | {"data": str(data)}, run, hardware, reporter)
    if hardware.is_primary and not (run.path / SHEET_FILE).exists():
        draw_sheet(run.path, SavedClassifier(run.path, hardware, reporter, batch_size=SHEET_IMAGES))
    return last


def demo_options(given: dict[str, Any]) -> dict[str, Any]:
    """The demo's recipe, under the options that the user gave. Another model keeps its own layout."""
    options = dict(DEMO_OPTIONS)
    if "model" in given or "init" in given:
        del options["model"], options["model_kwargs"]
        return options | given
    return options | given | {"model_kwargs": options["model_kwargs"] | given.get("model_kwargs", {})}


def unpack_sample(folder: Path) -> None:
    """Write the sample as class folders: the demo then runs like any dataset, and shows the layout."""
    with (files(__package__) / "demo_data/fashion-mnist.npz").open("rb") as packed, np.load(packed) as sample:
        for split in ("train", "val"):
            for name, images in zip(sample["class_names"], sample[split], strict=True):
                (folder / split / name).mkdir(parents=True, exist_ok=True)
                for number, pixels in enumerate(images):
                    path = folder / split / name / f"{number:03}.png"
                    if not path.exists():
                        with atomic_write(path, durable=False) as file:
                            Image.fromarray(pixels).save(file, "PNG")


def draw_sheet(run: Path, classifier: SavedClassifier) -> None:
    """Predictions of the saved model for a seeded choice of held-out images."""
    paths = random.Random(0).sample(find_images(run / DATA_FOLDER / "val"), SHEET_IMAGES)
    figure = Figure(figsize=(13, 7.2), layout="constrained")
    panels = figure.subplots(*SHEET_SHAPE, subplot_kw={"xticks": [], "yticks": []})
    wrong = 0
    for axes, path, logits in zip(panels.flat, paths, classifier.predict(paths), strict=True):
        if isinstance(logits, InputError):
            raise logits
        guess, probability = classifier.likeliest(logits, 1)[0]
        axes.imshow(read_image(path))
        axes.set_title(f"{guess} {probability:.0%}", fontsize=10, parse_math=False)
        if guess != (truth := path.parent.name):
            wrong += 1
            axes.title.set_color(VERMILION)
            axes.set_xlabel(f"truly {truth}", color=VERMILION, fontsize=10, parse_math=False)
    figure.suptitle(f"Predictions on held-out images: {len(paths) - wrong} of these {len(paths)} are right")
    with atomic_write(run / SHEET_FILE) as file:
        figure.savefig(file, format="png", dpi=100)

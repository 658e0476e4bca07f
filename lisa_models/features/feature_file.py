"""What is written for one picture: its features, and their principal components in colour."""

import json
from pathlib import Path

import safetensors.torch
from PIL import Image
from torch import Tensor

from lisa_models.convert.feature_picture import principal_colours
from lisa_models.features.extractor import Record
from lisa_models.pictures.finding import COMPONENTS_ENDING
from lisa_models.runtime.files import atomic_write

ENDING = ".safetensors"
METADATA_KEY = "lisa_features"  # one key holds it all, because safetensors writes several in a random order
FITTED_PATCHES = 2**17  # more would not change the colours


def components_path(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(ENDING) + COMPONENTS_ENDING)


def write_features(path: Path, tensors: dict[str, Tensor], record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(record)}))
        components_path(path).unlink(missing_ok=True)  # it would show the features that these replace


def read_record(path: Path) -> Record | None:
    """`None` for a file that is cut short, or that holds something else."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[METADATA_KEY])
    except (safetensors.SafetensorError, KeyError, ValueError):
        return None


def draw_components(path: Path) -> None:
    """Beside the features in `path`, at the size of their picture, so that one can be laid over the other."""
    with safetensors.safe_open(path, "pt") as file:
        record, patches = json.loads(file.metadata()[METADATA_KEY]), file.get_tensor("patches").float()
    every = patches.flatten(0, 1)
    colours = principal_colours(every[:: len(every) // FITTED_PATCHES + 1])(patches)
    cells = Image.fromarray(colours.mul(255).round().byte().numpy())
    (height, width), (down, across) = record["picture_size"], record["maps"]["patches"]["cell_size"]
    covered = (0, 0, min(width / across, cells.width), min(height / down, cells.height))
    with atomic_write(components_path(path)) as file:
        cells.resize((width, height), Image.Resampling.NEAREST, covered).save(file, "PNG")

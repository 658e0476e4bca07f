"""What a training run keeps in its output folder."""

from dataclasses import dataclass, field
from typing import Any

from lisa_models.runtime.files import CURVES_FILE, SETTINGS_FILE
from lisa_models.runtime.output_folder import RunFolder
from lisa_models.storage.repository import CONFIG_FILE, WEIGHTS_FILE
from lisa_models.training.recipe import Recipe

METRICS_FILE = "metrics.csv"


@dataclass(frozen=True)
class RunSettings:
    """What a run was started with: enough to go on with it, whatever has become of its `init`."""

    recipe: Recipe
    images: dict[str, str]  # a fingerprint of each split
    model: dict[str, Any]  # its name and options
    preprocessing: dict[str, Any]
    origin: dict[str, Any] = field(default_factory=dict)  # `init`'s licence, and any teacher
    # The defaults are what runs did before these were recorded.
    piece_size: int | None = None  # the most images in one pass, if not the whole batch
    crop_aspect: float = 1.0
    split: str = "position"  # or "content": what decides whether an image is held out


class TrainingFolder(RunFolder[RunSettings]):
    command = "lisa train"
    settings_file = SETTINGS_FILE
    result_files = (CONFIG_FILE, WEIGHTS_FILE, METRICS_FILE, CURVES_FILE)

    def _parse_settings(self, content: dict[str, Any]) -> RunSettings:
        return RunSettings(Recipe(**content.pop("recipe")), **content)

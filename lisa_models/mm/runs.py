"""Opening what mmseg or mmdet has trained. A checkpoint brings its config, which is read and never run."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import mmdet.models  # noqa: F401
import mmseg.models  # noqa: F401
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from lisa_models.errors import InputError
from lisa_models.mm.checkpoints import checkpoint_globals
from lisa_models.mm.colours import Colour, distinct_colours
from lisa_models.storage.mm_runs import checkpoint_of, read_settings
from lisa_models.storage.repository import FOLDER_PREFIX
from lisa_models.storage.weight_files import read_checkpoint

TOOLBOXES = ("mmseg", "mmdet")
_SETTINGS = ("default_scope", "model", "test_pipeline", "test_dataloader")


@dataclass(frozen=True)
class Run:
    checkpoint: Path
    toolbox: str
    model: Any  # the toolbox's own, on the CPU and in eval mode
    config: Config
    classes: list[str]
    palette: list[Colour]


def load_run(path: str | os.PathLike) -> Run:
    """`path` is a work directory, for its last checkpoint, or a checkpoint."""
    checkpoint = checkpoint_of(Path(path))
    with checkpoint_globals():
        content = read_checkpoint(checkpoint)
    meta = content.get("meta") if isinstance(content, dict) else None
    if not isinstance(meta, dict) or not meta.get("cfg") or "state_dict" not in content:
        raise InputError(
            f"{checkpoint} is not a checkpoint of mmseg or mmdet: it holds no config. "
            "Name the --work-dir of their train.py, or a saved model's folder"
        )
    config = _read_config(meta["cfg"], checkpoint)
    if config.get("default_scope") not in TOOLBOXES:
        raise InputError(f"{checkpoint} is from {config.get('default_scope')}, not from mmseg or mmdet")
    model = _build(config, checkpoint)
    _fill(model, content["state_dict"], checkpoint)
    dataset = meta.get("dataset_meta") or {}
    if not (classes := [str(name) for name in dataset.get("classes") or ()]):
        raise InputError(f"{checkpoint} names no classes. Train with a dataset whose metainfo has them")
    return Run(checkpoint, config.default_scope, model.eval(), config, classes, _palette(dataset, classes))


def _read_config(text: str, checkpoint: Path) -> Config:
    try:
        return Config(read_settings(text, _SETTINGS))
    except ValueError as error:
        raise InputError(
            f"the config in {checkpoint} holds more than plain values and registered types ({error}). "
            "If you trust it, open it with the toolbox's own inferencer"
        ) from None


def _build(config: Config, checkpoint: Path) -> Any:
    settings = copy.deepcopy(config.model)
    backbone = settings.get("backbone", {})
    if backbone.get("type") == "LiSABackbone":
        backbone["pretrained"] = False  # the first release's runs would fetch weights that are replaced
        name = str(backbone.get("model_name"))
        folder = Path(name.removeprefix(FOLDER_PREFIX)).expanduser()
        if name.startswith(FOLDER_PREFIX) and not folder.is_dir():
            raise InputError(
                f"{checkpoint} reads its backbone's options from {folder}, which is not here. "
                "Put that folder back, or run from the directory that it was trained in"
            )
    try:
        # mmseg warns of its losses, which only training uses.
        with DefaultScope.overwrite_default_scope(config.default_scope), catch_warnings(action="ignore"):
            return revert_sync_batchnorm(MODELS.build(settings))
    except (KeyError, InputError) as error:
        raise InputError(
            f"cannot build the model of {checkpoint}: {str(error).partition(' Please')[0]} "
            "If the config has custom_imports of your own, give each to --import"
        ) from None


def _fill(model: Any, state: dict[str, Any], checkpoint: Path) -> None:
    """mmengine's loader would only warn, and leave the rest random."""
    try:
        model.load_state_dict({name.removeprefix("module."): tensor for name, tensor in state.items()})
    except RuntimeError as error:
        fault = " ".join(str(error).split())[:300]
        raise InputError(f"the weights in {checkpoint} do not fit its config. Restore it. {fault}") from None


def _palette(dataset: dict[str, Any], classes: list[str]) -> list[Colour]:
    own = dataset.get("palette")
    if not isinstance(own, list | tuple) or len(own) < len(classes):
        return distinct_colours(len(classes))
    return [(int(colour[0]), int(colour[1]), int(colour[2])) for colour in own[: len(classes)]]

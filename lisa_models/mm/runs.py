"""A work directory: keeping it free of the place that it was trained in, and opening it again."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import mmengine.runner.runner
from mmengine import Config
from mmengine.model import BaseTTAModel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner
from torch import nn

from lisa_models.errors import InputError
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.mm.compat import checkpoint_globals, replaces
from lisa_models.mm.drawing import Colour, distinct_colours
from lisa_models.storage.mm_runs import checkpoint_of, last_checkpoint, read_settings, saved_name
from lisa_models.storage.repository import FOLDER_PREFIX, read_checkpoint

_SETTINGS = ("default_scope", "model", "test_pipeline", "test_dataloader")


@dataclass(frozen=True)
class Run:
    checkpoint: Path
    toolbox: str
    model: Any  # the toolbox's own, on the CPU and in eval mode
    config: Config
    classes: list[str]
    palette: list[Colour]

    def test_steps(self) -> tuple[dict, list[dict]]:
        """The test pipeline's step that loads a picture, and the later ones that need no annotations."""
        dataset = (self.config.get("test_dataloader") or {}).get("dataset") or {}
        while inner := dataset.get("dataset") or next(iter(dataset.get("datasets", ())), None):
            dataset = inner
        load, *steps = dataset.get("pipeline") or self.config.get("test_pipeline") or [{}]
        if kind_of(load) != "LoadImageFromFile" or load.get("color_type", "color") != "color":
            raise InputError(
                f"{self.checkpoint} has no test pipeline that starts by loading a colour picture. "
                "Use the toolbox's own inferencer"
            )
        return load, [step for step in steps if kind_of(step) != "LoadAnnotations"]


def kind_of(step: dict) -> str:
    """Its type, without any toolbox's prefix."""
    return step.get("type", "").rpartition(".")[2]


def load_run(path: str | os.PathLike) -> Run:
    """Open a checkpoint, or a work directory's last one. The config inside it is read and never run."""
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
    if config.get("default_scope") not in ("mmseg", "mmdet"):
        raise InputError(f"{checkpoint} is from {config.get('default_scope')}, not from mmseg or mmdet")
    model = _build(config, checkpoint)
    state = {name.removeprefix("module."): tensor for name, tensor in content["state_dict"].items()}
    try:
        model.load_state_dict(state)  # mmengine's loader would only warn, and leave the rest random
    except RuntimeError as error:
        fault = " ".join(str(error).split())[:300]
        raise InputError(f"the weights in {checkpoint} do not fit its config. Restore it. {fault}") from None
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
        name = backbone["model_name"] = saved_name(str(backbone.get("model_name")))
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


def _palette(dataset: dict[str, Any], classes: list[str]) -> list[Colour]:
    own = dataset.get("palette")
    if not isinstance(own, list | tuple) or len(own) < len(classes):
        return distinct_colours(len(classes))
    return [(int(colour[0]), int(colour[1]), int(colour[2])) for colour in own[: len(classes)]]


@replaces(Runner, "dump_config")
def _dump_standalone(dump_config: Callable, runner: Runner) -> None:
    """So that the run needs neither the folder nor the download of its backbone. Checkpoints copy it."""
    for name, backbone in _backbones(runner):
        settings: Any = runner.cfg
        for part in ("model", *name.split(".")):
            settings = settings.get(part) if hasattr(settings, "get") else None
        if isinstance(settings, dict) and "model_name" in settings:
            settings.update(backbone.standalone_settings())
    dump_config(runner)
    runner.visualizer.add_config(runner.cfg)  # the copy beside the logs, which was written earlier


@replaces(Runner, "_init_model_weights")
def _init_unless_resuming(init_weights: Callable, runner: Runner) -> None:
    if runner._resume and (runner._load_from or last_checkpoint(Path(runner.work_dir))):
        for _, backbone in _backbones(runner):
            backbone._is_init = True  # the checkpoint replaces every weight
    init_weights(runner)


@replaces(mmengine.runner.runner, "find_latest_checkpoint")
def _find_latest_here(find_latest: Callable, folder: str) -> str | None:
    found = last_checkpoint(Path(folder))
    return str(found) if found else find_latest(folder)


def bare_model(runner: Runner) -> nn.Module:
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def _backbones(runner: Runner) -> list[tuple[str, LiSABackbone]]:
    return [
        (name, part) for name, part in bare_model(runner).named_modules() if isinstance(part, LiSABackbone)
    ]

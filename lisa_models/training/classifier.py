"""Building the model that a recipe asks for."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch

from lisa_models.errors import InputError
from lisa_models.models.build import require_ours
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import amended_options, preprocessing_of, read_model_config
from lisa_models.training.class_folders import Say
from lisa_models.training.hardware import Hardware
from lisa_models.training.loading import Preprocessing
from lisa_models.training.recipe import Augment, Recipe

DECIDED_ELSEWHERE = {
    "num_classes": "the class folders decide it",
    "img_size": "use --img-size",
    "device": "use --device",
    "dtype": "use --precision",
    "pretrained": "use --init",
    "pretrained_cfg": "use --init",
    "pretrained_cfg_overlay": "use --init",
    "checkpoint_path": "use --init",
    "features_only": "training needs a classifier",
}
_SILENT = logging.Logger("silent", logging.CRITICAL)


def build_classifier(recipe: Recipe, class_names: Sequence[str], say: Say) -> tuple[Any, Preprocessing]:
    """A fresh model, or `recipe.init` fitted to these classes and this size, and its preprocessing."""
    if clashes := sorted(recipe.model_kwargs.keys() & DECIDED_ELSEWHERE):
        raise InputError(f"{clashes[0]} cannot be a model option here: {DECIDED_ELSEWHERE[clashes[0]]}.")
    saved = read_model_config(recipe.init) if recipe.init and Path(recipe.init).is_dir() else {}
    name = recipe.model or saved.get("architecture")
    if name is None:
        raise InputError(f"{recipe.init} is not a model folder. For a file of weights, also give --model.")
    inherited = saved.get("model_args", {}) if name == saved.get("architecture") else {}
    options = amended_options(name, inherited, recipe.model_kwargs)
    options |= {"num_classes": len(class_names)} | ({"img_size": recipe.img_size} if recipe.img_size else {})
    torch.manual_seed(recipe.seed)
    model = create_model(name, options)
    if recipe.init:
        say(str(load_weights(model, recipe.init, logger=_SILENT)))
        if saved.get("label_names") != list(class_names):  # a head of the right size may be for other classes
            model.reset_classifier(len(class_names))
            say(f"The head starts afresh, for the {len(class_names)} classes here.")
    preprocessing = preprocessing_of(model, saved.get("pretrained_cfg") or model.pretrained_cfg)
    if recipe.augment == Augment.none:
        preprocessing["crop_pct"] = 1.0  # the margin only makes up for the zoom of random crops
    elif preprocessing["crop_pct"] == 1.0:  # `init` was trained without them
        preprocessing["crop_pct"] = model.pretrained_cfg["crop_pct"]
    return model, preprocessing


def describe_classifier(model: Any, hardware: Hardware) -> str:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    layers = (module for module in model.modules() if hasattr(module, "explain_backend"))
    backend, reason = next(
        (layer.explain_backend(hardware.device) for layer in layers),
        ("plain PyTorch", "this attention has no kernels of ours"),
    )
    return (
        f"Model: {model.pretrained_cfg['architecture']} at {model.img_size[0]}x{model.img_size[1]}, "
        f"{parameters:,} parameters\nDevice: {hardware.describe()}\nBackend: {backend} ({reason})"
    )


@torch.no_grad()
def place_on_device(model: Any, preprocessing: Preprocessing, hardware: Hardware) -> None:
    """Move the model and try one image, so that what cannot work fails before any real work is done."""
    model.to(hardware.device).eval()
    try:
        with hardware.autocast():
            logits = model(torch.zeros(1, *preprocessing["input_size"], device=hardware.device))
    except RuntimeError as error:
        raise InputError(f"the model cannot run on {hardware.device}: {error}") from None
    if logits.shape != (1, model.num_classes or model.head_hidden_size):
        raise InputError(
            "the model gives features, not one score per class. It needs a head and a global_pool."
        )


def create_model(name: str, options: dict[str, Any]) -> Any:
    require_ours(name)
    try:
        return timm.create_model(name, **options)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None

"""Building the model that a recipe asks for."""

import logging
from collections.abc import Sequence
from typing import Any

import timm
import torch

from lisa_models.errors import InputError
from lisa_models.loading.names import recorded_name, resolve
from lisa_models.loading.opening import (
    LOADING_OPTIONS,
    create_model,
    input_size_of,
    read_weights,
)
from lisa_models.models.checkpoint import load_stored
from lisa_models.models.folder import amended_options, options_of, preprocessing_of
from lisa_models.pictures.finding import Say
from lisa_models.runtime.hardware import Hardware
from lisa_models.storage.folder_config import is_ours
from lisa_models.storage.repository import HUB_PREFIX
from lisa_models.training.loading import Preprocessing
from lisa_models.training.recipe import Augment, Recipe

DECIDED_ELSEWHERE = {
    "num_classes": "the class folders decide it",
    "img_size": "use --img-size",
    "device": "use --device",
    "dtype": "use --precision",
    **dict.fromkeys(LOADING_OPTIONS, "use --init"),
    "features_only": "training needs a classifier",
}
_SILENT = logging.Logger("silent", logging.CRITICAL)


def build_classifier(recipe: Recipe, class_names: Sequence[str], say: Say) -> tuple[Any, Preprocessing]:
    """A fresh model, or `recipe.init` fitted to these classes and this size, and its preprocessing."""
    if clashes := sorted(recipe.model_kwargs.keys() & DECIDED_ELSEWHERE):
        raise InputError(f"{clashes[0]} cannot be a model option here: {DECIDED_ELSEWHERE[clashes[0]]}.")
    saved = init_config(recipe.init, recipe.model)
    name = recipe.model or saved.get("architecture")
    if name is None:
        raise InputError(f"{recipe.init} is not a model folder. For a file of weights, also give --model.")
    if not timm.is_model(name) and (found := resolve(name)):
        raise InputError(
            f"--model names an architecture. To start from this model, give --init {found.name}."
        )
    source = resolve(recipe.init) if recipe.init else None
    inherited = source.options if source and name == saved.get("architecture") else {}
    options = amended_options(name, inherited, recipe.model_kwargs)
    options |= {"num_classes": len(class_names)} | ({"img_size": recipe.img_size} if recipe.img_size else {})
    torch.manual_seed(recipe.seed)
    model = create_model(name, options)
    if source:
        say(str(load_stored(model, read_weights(source), logger=_SILENT)))
        if saved and source.kind == "transformers" and source.translation.assumed:
            say(source.translation.assumed)
        if saved.get("label_names") != list(class_names):  # a head of the right size may be for other classes
            model.reset_classifier(len(class_names))
            say(f"The head starts afresh, for the {len(class_names)} classes here.")
    preprocessing = preprocessing_of(model, saved.get("pretrained_cfg") or model.pretrained_cfg)
    preprocessing["input_size"] = input_size_of(model)
    if recipe.augment == Augment.none:
        preprocessing["crop_pct"] = 1.0  # the margin only makes up for the zoom of random crops
    elif preprocessing["crop_pct"] == 1.0:  # `init` was trained without them
        preprocessing["crop_pct"] = model.pretrained_cfg["crop_pct"]
    return model, preprocessing


def init_config(init: str | None, model: str | None) -> dict[str, Any]:
    """Empty for a file of weights, and for those that `model` brings by itself."""
    if not init or init == published_weights(model) or (source := resolve(init)).kind == "file":
        return {}
    if source.kind == "transformers" or (source.kind == "registered" and source.is_ours):  # a publisher's
        teacher = {"name": recorded_name(init), "license": source.config["pretrained_cfg"].get("license")}
        return source.config | {"extra": {"teacher": teacher}}
    return source.config


def published_weights(name: str | None) -> str | None:
    """Where one of our models finds its publisher's weights, if it has any."""
    settings = timm.get_pretrained_cfg(name) if name and timm.is_model(name) and is_ours(name) else None
    return HUB_PREFIX + settings.hf_hub_id if settings and settings.hf_hub_id else None


def layout_of(model: Any, recipe: Recipe) -> dict[str, Any]:
    """`create_model`'s arguments, for a run that resumes. timm's own record lacks drop rates and sizes."""
    options = recipe.model_kwargs | {"img_size": input_size_of(model)[1:]} | options_of(model)
    return {"name": model.pretrained_cfg["architecture"], "options": options}


def describe_classifier(model: Any, hardware: Hardware) -> str:
    _, height, width = input_size_of(model)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    layers = (module for module in model.modules() if hasattr(module, "explain_backend"))
    backend, reason = next(
        (layer.explain_backend(hardware.device) for layer in layers),
        ("plain PyTorch", "this attention has no kernels of ours"),
    )
    return (
        f"Model: {model.pretrained_cfg['architecture']} at {height}x{width}, "
        f"{parameters:,} parameters\n  Device: {hardware.describe()}\n  Backend: {backend} ({reason})"
    )


@torch.no_grad()
def place_on_device(model: Any, preprocessing: Preprocessing, hardware: Hardware) -> None:
    """Move the model and try one image, so that what cannot work fails before any real work is done."""
    model.to(hardware.device).eval()
    try:
        with hardware.autocast():
            logits = model(torch.zeros(1, *preprocessing["input_size"], device=hardware.device))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"the model cannot run on {hardware.device}: {error}") from None
    if logits.shape != (1, model.num_classes or model.head_hidden_size):
        raise InputError(
            "the model gives features, not one score per class. It needs a head and a global_pool."
        )

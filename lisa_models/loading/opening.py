"""One of our models or one of timm's, built for an input size with the same words."""

import difflib
from typing import Any

import timm
from timm.layers import to_2tuple

from lisa_models.errors import InputError
from lisa_models.models.folder import preprocessing_of
from lisa_models.storage.folder_config import is_ours, read_model_config
from lisa_models.storage.repository import repository_of

LOADING_OPTIONS = ("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path")


def is_our_name(name: str) -> bool:
    return is_ours({"architecture": name.partition(".")[0]})


def name_and_saved_options(model: str) -> tuple[str, dict[str, Any]]:
    """`model` is a name, which has no saved options, or a saved model's folder or `hf-hub:NAME`."""
    if timm.is_model(model) or not repository_of(model).may_hold_files:
        return model, {}
    config = read_model_config(model)
    options = config["model_args"]
    if not is_ours(config) and (size := config["pretrained_cfg"].get("input_size")):
        options = {"img_size": size[1:], "num_classes": config.get("num_classes")} | options
    return config["architecture"], options


def create_model(name: str, options: dict[str, Any]) -> Any:
    """With random weights. `img_size` may be given even to a model that takes any size, such as a ResNet."""
    if not timm.is_model(name):
        close = difflib.get_close_matches(str(name), timm.list_models(), n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"unknown model {name!r}. {hint}`lisa list` shows ours, and timm's work too.")
    if options.get("attention") is not None and not is_our_name(name):  # some of timm's would ignore it
        raise InputError(
            f"{name} is one of timm's own models, which take no attention=. Leave it out for a baseline, "
            "or use a model from `lisa list`; `lisa linearize` converts a trained ViT."
        )
    try:
        if is_our_name(name):
            return timm.create_model(name, **options)
        settings, size = timm.get_pretrained_cfg(name), options.get("img_size")
        is_sized = settings is not None and settings.fixed_input_size
        options = {**options, "img_size": size if is_sized else None}
        model: Any = timm.create_model(name, **options)
    except InputError:
        raise
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise InputError(f"{name}: {error}") from None
    channels, *sides = model.pretrained_cfg["input_size"]
    model.pretrained_cfg["input_size"] = (options.get("in_chans", channels), *to_2tuple(size or sides))
    return model


def input_size_of(model: Any) -> tuple[int, int, int]:
    """Channels, height and width."""
    return preprocessing_of(model, model.pretrained_cfg)["input_size"]

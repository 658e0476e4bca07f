"""Saved models: a folder in timm's own format, which `timm.create_model("local-dir:FOLDER")` opens."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
from timm.data import resolve_data_config
from timm.models import filter_pretrained_cfg

from lisa_models.errors import InputError
from lisa_models.files import atomic_write
from lisa_models.layers.factory import ATTENTION_OPTIONS
from lisa_models.models.backbone import Backbone

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PREPROCESSING = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
# Their defaults follow from the attention and from one another.
_DEPENDENT_OPTIONS = (
    *ATTENTION_OPTIONS,
    *("linear_stages", "num_heads", "class_token", "global_pool", "n_win", "pos_embed_resize"),
)


def save_model_folder(
    model: Any,
    folder: str | os.PathLike,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `config.json` and `model.safetensors`, each atomically. Other files in `folder` are left alone.

    Args:
        model: one of our models, from `timm.create_model`.
        class_names: one per class; by default those that the model was loaded with.
        preprocessing: timm's data settings (`input_size`, `mean`, `std`...), over the model's own.
        extra: anything else to record, kept under `"extra"` in the config.
    """
    if not isinstance(model, Backbone) or not hasattr(model, "pretrained_cfg") or model.is_pruned:
        raise InputError(
            "only a whole model from timm.create_model('lisa_...') can be saved as a model folder"
        )
    if unknown := sorted(set(preprocessing or ()) - set(PREPROCESSING)):
        raise InputError(f"preprocessing takes {', '.join(PREPROCESSING)}, not {unknown[0]!r}")
    if class_names is not None and len(class_names) != model.num_classes:
        raise InputError(
            f"the model has {model.num_classes} classes, but {len(class_names)} names were given"
        )
    config = _describe(model, class_names, preprocessing or {}) | ({"extra": dict(extra)} if extra else {})
    text = json.dumps(config, indent=2) + "\n"
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ((WEIGHTS_FILE, safetensors.torch.save(tensors)), (CONFIG_FILE, text.encode())):
        with atomic_write(folder / name) as file:
            file.write(content)


def load_model_folder(folder: str | os.PathLike, **overrides: Any) -> Any:
    """The saved model, in eval mode. `overrides` are model options, such as `num_classes` or `img_size`."""
    read_model_config(folder)
    try:
        return timm.create_model(f"local-dir:{folder}", pretrained=True, **overrides).eval()
    except TypeError as error:
        raise InputError(f"cannot build the model in {folder}: {error}") from None


def read_model_config(folder: str | os.PathLike) -> dict[str, Any]:
    path = Path(folder) / CONFIG_FILE
    if not path.is_file():
        raise InputError(f"{folder} is not a model folder: it holds no {CONFIG_FILE}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("pretrained_cfg"), dict):
        raise InputError(f"{path} is not a timm model config: it has no pretrained_cfg")
    version = config.get("format_version", FORMAT_VERSION)  # timm's `save_for_hf` writes none
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade lisa-models"
        )
    if not isinstance(config.get("model_args", {}), dict):
        raise InputError(f"{path} is damaged: model_args is not a mapping")
    if not timm.is_model(str(config.get("architecture"))):
        raise InputError(
            f"{path} names the unknown model {config.get('architecture')!r}; `lisa list` shows ours"
        )
    return config


def preprocessing_of(model: Any, pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    """timm's data settings, at the model's own size and number of channels."""
    config = resolve_data_config(pretrained_cfg=pretrained_cfg)
    config["input_size"] = (model.in_chans, *model.img_size)
    for statistic in ("mean", "std"):
        if len(values := config[statistic]) != model.in_chans:
            config[statistic] = (sum(values) / len(values),) * model.in_chans
    return config


def amended_options(name: str, saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A folder's options under `changes`. It records even its defaults, which the changes may rule out."""

    def is_default(key: str) -> bool:
        others = {other: value for other, value in saved.items() if other != key}
        try:
            model: Any = timm.create_model(name, **others, device="meta")
        except (TypeError, ValueError):  # such as default heads that do not divide the saved widths
            return False
        return json.loads(json.dumps(model.resolved_options().get(key))) == saved[key]

    if changes.keys().isdisjoint(["attention", *_DEPENDENT_OPTIONS]):
        return saved | changes
    kept = {key: value for key, value in saved.items() if not (key in _DEPENDENT_OPTIONS and is_default(key))}
    return kept | changes


def _describe(
    model: Any, class_names: Sequence[str] | None, preprocessing: Mapping[str, Any]
) -> dict[str, Any]:
    settings = filter_pretrained_cfg(model.pretrained_cfg, remove_source=True)
    settings.pop("state_dict", None)
    loaded_names = settings.pop("label_names", None)
    if class_names is None and loaded_names and len(loaded_names) == model.num_classes:
        class_names = loaded_names
    settings |= {
        "input_size": (model.in_chans, *model.img_size),
        "num_classes": model.num_classes,
        **preprocessing,
    }
    if settings["pool_size"]:
        settings["pool_size"] = model.grids()[-1]
    return {
        "format_version": FORMAT_VERSION,
        "architecture": settings.pop("architecture"),
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "global_pool": model.global_pool,
        **({"label_names": list(class_names)} if class_names else {}),
        "model_args": model.resolved_options(),
        "pretrained_cfg": settings,
    }

"""Saved models: a folder in timm's own format, which `timm.create_model("local-dir:FOLDER")` opens."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_data_config
from timm.layers import to_2tuple
from timm.models import filter_pretrained_cfg
from timm.models._hub import _parse_model_cfg
from timm.models._input import get_model_args
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTION_OPTIONS
from lisa_models.models.backbone import Backbone
from lisa_models.runtime.files import atomic_write
from lisa_models.sharing.card import write_card
from lisa_models.storage.folder_config import (
    FORMAT_VERSION,
    HEAD_SETTINGS,
    OWN_SETTINGS,
    for_transformers,
    is_ours,
    read_model_config,
    without_local_paths,
)
from lisa_models.storage.repository import (
    ADAPTER_FILE,
    CONFIG_FILE,
    WEIGHTS_FILE,
    Source,
    repository_of,
    sealed,
)
from lisa_models.storage.state_dicts import plain_state_dict
from lisa_models.storage.stored import disagreement, read_stored, trained_on

PREPROCESSING = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode", "pixel_range")
# Their defaults, like those of the attention's own options, follow from the attention and from one another.
_DEPENDENT_OPTIONS = ("linear_stages", "num_heads", "class_token", "global_pool", "n_win", "pos_embed_resize")
_CHOICES = {
    "interpolation": ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"),
    "crop_mode": ("center", "squash", "border"),
}


def save_model_folder(
    model: nn.Module,
    folder: str | os.PathLike,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    extra: Mapping[str, Any] | None = None,
    multi_label: bool | None = None,
    regression: bool | None = None,
) -> None:
    """Write `config.json`, `model.safetensors` and a model card, each atomically.

    Other files in `folder` are left alone, and so is a `README.md` that somebody wrote or edited.
    A model that would not load again is refused, and the folder stays as it was.

    Args:
        model: a whole model from `timm.create_model`: one of ours, or one of timm's.
        class_names: one per class; by default those that the model was loaded with.
        preprocessing: timm's data settings (`input_size`, `mean`, `std`...) and `pixel_range`, over its own.
        extra: anything else to record, kept under `"extra"` in the config.
        multi_label: whether each class is scored by itself, with a sigmoid; by default as it was loaded.
        regression: whether the outputs are quantities, and not classes; by default as it was loaded.
    """
    head = {"multi_label": multi_label, "regression": regression}
    files = model_files(model, class_names=class_names, preprocessing=preprocessing, extra=extra, **head)
    write_model_files(Path(folder), files)


def model_files(
    model: nn.Module,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    extra: Mapping[str, Any] | None = None,
    **head: bool | None,
) -> dict[str, bytes]:
    """The config and the weights that `save_model_folder` writes."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    is_classifier = hasattr(model, "pretrained_cfg") and hasattr(model, "num_classes")
    if not is_classifier or getattr(model, "is_pruned", False):
        raise InputError("only a whole model from timm.create_model can be saved as a model folder")
    if unknown := sorted(set(preprocessing or ()) - set(PREPROCESSING)):
        raise InputError(f"preprocessing takes {', '.join(PREPROCESSING)}, not {unknown[0]!r}")
    if class_names is not None and len(class_names) != model.num_classes:
        raise InputError(
            f"the model has {model.num_classes} classes, but {len(class_names)} names were given"
        )
    config = _describe(model, class_names, preprocessing or {}, head)
    _refuse_what_would_not_load(model, config)
    config = without_local_paths(config | ({"extra": dict(extra)} if extra else {}))
    config = for_transformers(config | {"weights_id": _weights_id(config)})
    return {
        CONFIG_FILE: f"{json.dumps(config, indent=2)}\n".encode(),
        WEIGHTS_FILE: sealed(model.state_dict(), config["weights_id"], trained_on(model)),
    }


def write_model_files(folder: Path, files: Mapping[str, bytes]) -> None:
    if (folder / ADAPTER_FILE).exists():
        raise InputError(f"{folder} holds an adapter, beside which no model loads. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / CONFIG_FILE) as config_file:  # neither is replaced before both are written
        config_file.write(files[CONFIG_FILE])
        config_file.flush()
        os.fsync(config_file.fileno())  # where a full network disk first says so
        with atomic_write(folder / WEIGHTS_FILE) as weights_file:
            weights_file.write(files[WEIGHTS_FILE])
    write_card(folder, json.loads(files[CONFIG_FILE]))


def is_as_saved(config: Mapping[str, Any]) -> bool:
    """Whether the content of a `config.json`, apart from its `extra`, is free of edits by hand."""
    options = {**(config.get("model_args") or {}), "num_classes": config.get("num_classes")}
    return config.get("weights_id") == _weights_id({**config, "model_args": options})


def load_model_folder(folder: Source, **overrides: Any) -> Any:
    """The model in a folder or at `hf-hub:NAME`, in eval mode. `overrides` are model options."""
    repository = repository_of(folder)
    config = read_model_config(repository)
    own = {key: config["pretrained_cfg"].pop(key) for key in OWN_SETTINGS if key in config["pretrained_cfg"]}
    source: dict[str, Any] = {"source": "local-dir", "file": str(repository)}
    if not is_ours(config["architecture"]):  # timm's loader looks for no damage, and takes no shards
        stored = read_stored(repository)
        source, config["model_args"] = {"state_dict": plain_state_dict(stored.content)}, stored.options
    elif not repository.is_folder:
        source = {"source": "hf-hub", "hf_hub_id": repository.location}
    size = overrides.pop("img_size", None)
    try:  # not through `local-dir:`, because timm's reader fails on a byte-order mark
        settings, name, options = _parse_model_cfg(config, source)
        model: Any = timm.create_model(name, True, settings, **options | overrides)
        if size:  # a layer knows best how to resize its own tables
            set_input_size(model, size)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"cannot build the model in {repository}: {' '.join(str(error).split())}") from None
    if not is_ours(config["architecture"]):
        model.pretrained_cfg.pop("state_dict", None)
        model.pretrained_cfg.update(own)
        stored.pass_record_to(model)
    return model.eval()


def set_input_size(model: Any, size: Any) -> None:
    """Of any model with timm's methods. `size` is a side, or height and width."""
    sides = to_2tuple(size)
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=sides)
    if not isinstance(model, Backbone):
        model.pretrained_cfg["input_size"] = (model.pretrained_cfg["input_size"][0], *sides)


def options_of(model: Any) -> dict[str, Any]:
    """The keywords with which `timm.create_model` rebuilds `model`."""
    return model.resolved_options() if isinstance(model, Backbone) else get_model_args(model)


def preprocessing_of(model: Any, pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    """timm's data settings, at the model's own size and number of channels, and any `pixel_range`."""
    config = resolve_data_config(pretrained_cfg=pretrained_cfg)
    is_own = isinstance(model, Backbone)
    config["input_size"] = (model.in_chans, *model.img_size) if is_own else tuple(config["input_size"])
    channels = config["input_size"][0]
    for name, lowest in (("mean", -math.inf), ("std", 0)):
        values = config[name] if isinstance(config[name], list | tuple) else [config[name]]
        are_numbers = all(isinstance(value, int | float) and lowest < value < math.inf for value in values)
        if not are_numbers or len(values) not in (1, 3, channels):
            raise InputError(f"the model's {name} is {config[name]!r}, which cannot normalise its pictures")
        config[name] = _per_channel(values, channels)
    for name, choices in _CHOICES.items():
        if config[name] not in choices:
            raise InputError(f"the model's {name} is {config[name]!r}, not one of {', '.join(choices)}")
    if not (isinstance(config["crop_pct"], int | float) and 0.1 <= config["crop_pct"] <= 2):
        raise InputError(f"the model's crop_pct is {config['crop_pct']!r}, not a share such as 0.875")
    if pixel_range := pretrained_cfg.get("pixel_range"):
        match pixel_range:
            case [Real() as low, Real() as high] if -math.inf < float(low) < float(high) < math.inf:
                config["pixel_range"] = (low, high)
            case _:
                raise InputError(f"the model's pixel_range is {pixel_range!r}, not a pair such as [0, 4095]")
    return config


def probabilities(model: Any, logits: Tensor) -> Tensor:
    """As the head was trained: one share of the whole for each class, or each class by itself."""
    is_independent = model.pretrained_cfg.get("multi_label") or logits.shape[-1] == 1
    return logits.sigmoid() if is_independent else logits.softmax(-1)


def amended_options(name: str, saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A folder's options under `changes`. It records even its defaults, which the changes may rule out."""

    def is_default(key: str) -> bool:
        others = {other: value for other, value in saved.items() if other != key}
        try:
            model: Any = timm.create_model(name, **others, device="meta")
        except (TypeError, ValueError):  # such as default heads that do not divide the saved widths
            return False
        return json.loads(json.dumps(options_of(model).get(key))) == saved[key]

    dependent = (*ATTENTION_OPTIONS, *_DEPENDENT_OPTIONS)
    if not changes.keys().isdisjoint(["attention", *dependent]):
        reopened = [key for key in saved if key in dependent and is_default(key)]
        saved = {key: value for key, value in saved.items() if key not in reopened}
    return saved | changes


def _per_channel(values: Sequence[float], channels: int) -> Sequence[float]:
    return values if len(values) == channels else (sum(values) / len(values),) * channels


def _weights_id(config: Mapping[str, Any]) -> str:
    described = {key: config[key] for key in config.keys() - {"extra", "problem_type", "weights_id"}}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def _refuse_what_would_not_load(model: nn.Module, config: dict[str, Any]) -> None:
    preprocessing_of(model, config["pretrained_cfg"] | {"pixel_range": config.get("pixel_range")})
    try:
        fault = disagreement(config["architecture"], config["model_args"], model.state_dict())
    except (TypeError, ValueError, RuntimeError) as error:
        fault = str(error)
    if fault:
        raise InputError(
            f"the model is not one that its name and options build ({fault}), so its folder would not load. "
            "Use reset_classifier for a new head and merge any adapters, or torch.save its state_dict."
        )


def _describe(
    model: Any,
    class_names: Sequence[str] | None,
    preprocessing: Mapping[str, Any],
    kind: Mapping[str, bool | None],
) -> dict[str, Any]:
    settings = filter_pretrained_cfg(model.pretrained_cfg, remove_source=True)
    for key in ("state_dict", "label_offset"):
        settings.pop(key, None)
    head = {key: settings.pop(key) for key in HEAD_SETTINGS if key in settings}
    if len(head.get("label_names") or range(settings.get("num_classes", 0))) != model.num_classes:
        head = {}  # they were for another head
    if class_names is not None and list(class_names) != head.get("label_names"):
        head |= {"label_names": list(class_names), "label_descriptions": None}
    head |= {name: value for name, value in kind.items() if value is not None}
    if head.get("multi_label") and head.get("regression"):
        raise InputError("a model cannot be both multi_label and regression. Pass False for one of them.")
    options = options_of(model)
    channels, *sides = settings["input_size"]
    if size := options.get("img_size"):
        sides = to_2tuple(size)
    settings |= {
        "input_size": (options.get("in_chans", channels), *sides),
        "num_classes": model.num_classes,
        "custom_load": False,
        **preprocessing,
    }
    for name in ("mean", "std"):  # or timm and transformers would normalise a grey picture as a colour one
        if isinstance(settings.get(name), list | tuple) and len(settings[name]) == 3:
            settings[name] = _per_channel(settings[name], settings["input_size"][0])
    if isinstance(model, Backbone) and settings["pool_size"]:
        settings["pool_size"] = model.grids()[-1]
    beside = head | {"pixel_range": settings.pop("pixel_range", None)}
    return {
        "format_version": FORMAT_VERSION,
        "architecture": settings.pop("architecture"),
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        **({"global_pool": options["global_pool"]} if "global_pool" in options else {}),
        **{key: value for key, value in beside.items() if value},
        "model_args": options,
        "pretrained_cfg": settings,
    }

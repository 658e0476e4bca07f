"""Reading a model folder's `config.json`, which is in timm's format, as timm and we have written it."""

import inspect
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import timm

from lisa_models.errors import InputError
from lisa_models.storage.repository import CONFIG_FILE, FOLDER_PREFIX, HUB_PREFIX, Source, repository_of

FORMAT_VERSION = 1
# timm refuses a `pretrained_cfg` with keys that it does not know, so on disk these stand beside it.
OWN_SETTINGS = ("pixel_range", "multi_label", "regression")
HEAD_SETTINGS = ("label_names", "label_descriptions", "multi_label", "regression")
# The heads that are no plain classifiers, by our name and by transformers' `problem_type`.
PROBLEM_TYPES = {"multi_label": "multi_label_classification", "regression": "regression"}
UNKNOWN_LICENCE = "that of "  # followed by the teacher's name
_FIRST_LANDMARK_OPTIONS = {"landmark": ("landmarks", "window"), "lisa_landmark": ("window",)}
_NOT_OPTIONS = (*inspect.signature(timm.create_model).parameters, "features_only", "device", "dtype")


def read_model_config(folder: Source) -> dict[str, Any]:
    """The checked config. Its `pretrained_cfg` has `OWN_SETTINGS` too, and `label_names` is a list."""
    repository = repository_of(folder)
    path = f"{repository}/{CONFIG_FILE}"
    if not repository.find(CONFIG_FILE):
        raise InputError(f"{repository} is not a model folder: it holds no {CONFIG_FILE}")
    config = repository.read_json(CONFIG_FILE)
    if "architecture" in config and "input_size" in config and "pretrained_cfg" not in config:
        config = _from_flat(config)
    if not isinstance(config.get("pretrained_cfg"), dict):
        advice = " `lisa linearize` saves a model of transformers as one." if "model_type" in config else ""
        raise InputError(f"{path} is not a timm model config: it has no pretrained_cfg.{advice}")
    version = config.get("format_version", FORMAT_VERSION)  # timm's `save_for_hf` writes none
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade lisa-models"
        )
    config = {key: value for key, value in config.items() if value is not None}
    for key in ("model_args", "extra", "label_descriptions"):
        if not isinstance(config.get(key, {}), dict):
            raise InputError(f"{path} is damaged: {key} is not a mapping")
    if not timm.is_model(str(config.get("architecture"))):
        raise InputError(
            f"{path} names the unknown model {config.get('architecture')!r}; `lisa list` shows ours"
        )

    options = {key: value for key, value in config.get("model_args", {}).items() if key not in _NOT_OPTIONS}
    config["model_args"] = options = migrated_options(config["architecture"], options)
    for key in ("num_classes", "global_pool") if is_ours(config["architecture"]) else ("num_classes",):
        # Before 1.0.32, timm records these only outside model_args. So do we with num_classes.
        if key in config and options.setdefault(key, config[key]) != config[key]:
            raise InputError(
                f"{path} disagrees with itself: {key} is {config[key]!r}, and {options[key]!r} in "
                "model_args. Restore it, or make the two the same."
            )
    if "global_pool" in config:  # transformers' wrapper may leave a stale one beside that in model_args
        options.setdefault("global_pool", config["global_pool"])
    _settle_settings(config, path)
    return without_local_paths(config)


def migrated_options(architecture: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Saved options, less those of the first landmark attention. Its weights serve today's as they are."""
    default = "landmark" if architecture.startswith("lisa_vit_") and "_patch" in architecture else "lisa"
    gone = _FIRST_LANDMARK_OPTIONS.get(str(options.get("attention") or default), ())
    return {name: value for name, value in options.items() if name not in gone}


def for_transformers(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same config, in a form that transformers' wrapper for timm reads too."""
    options, added = dict(config.get("model_args") or {}), {}
    if "num_classes" in options:  # the wrapper passes its own, and Python refuses a keyword twice
        added["num_classes"] = options.pop("num_classes")
    for ours, theirs in PROBLEM_TYPES.items():
        if config.get(ours):  # for the sigmoid in its pipeline, and the loss in its trainer
            added["problem_type"] = theirs
    return {**config, "model_args": options, **added}


def is_ours(architecture: object) -> bool:
    return str(architecture).startswith("lisa_")


def names_by_index(names: Any, count: int, source: str) -> list[str]:
    """Class names as a list. A mapping may have gaps, where the index stands in for the name."""
    if isinstance(names, Mapping):
        by_index = {str(index): name for index, name in names.items()}
        if by_index.keys() <= set(map(str, range(count))):
            return [str(by_index.get(str(index), index)) for index in range(count)]
    elif isinstance(names, list | tuple) and len(names) == count:
        return [str(name) for name in names]
    raise InputError(
        f"{source} disagrees with itself: its class names are not one for each of the {count} classes, "
        "counted from 0. Restore it, or correct the names."
    )


def _settle_settings(config: dict[str, Any], path: str) -> None:
    settings = config["pretrained_cfg"]
    for key in ("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source"):
        settings.pop(key, None)  # the weights are the folder's, wherever they first came from
    count = config["model_args"].get("num_classes", settings.get("num_classes", 1000))
    if not isinstance(count, int):
        raise InputError(f"{path} is damaged: num_classes is {count!r}")
    inherited = settings.pop("label_names", None)  # timm keeps these, even for a head that has been replaced
    names = config.pop("label_names", None) or (inherited if len(inherited or ()) == count else None)
    if names and count:
        config["label_names"] = settings["label_names"] = names_by_index(names, count, path)
    for ours, theirs in PROBLEM_TYPES.items():
        if config.get("problem_type") == theirs:  # from transformers' timm wrapper
            config.setdefault(ours, True)
    settings["num_classes"] = count
    settings |= {key: config[key] for key in ("label_descriptions", *OWN_SETTINGS) if key in config}


def _from_flat(config: dict[str, Any]) -> dict[str, Any]:
    """timm's first format, which older models on the Hub still have."""
    top = {key: config.pop(key, None) for key in ("architecture", "num_features")}
    return top | {"label_names": config.pop("labels", None), "pretrained_cfg": config}


def without_local_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's config, in which a teacher that was a folder keeps only its last name."""
    public = {key: value for key, value in config.items() if key != "_name_or_path"}  # transformers' own
    settings = config.get("pretrained_cfg") or {}
    if (licence := str(settings.get("license"))).startswith(UNKNOWN_LICENCE):
        name = public_name(licence.removeprefix(UNKNOWN_LICENCE))
        public["pretrained_cfg"] = settings | {"license": UNKNOWN_LICENCE + name}
    match config.get("extra"):
        case {"teacher": {"name": str(name)} as teacher}:
            public["extra"] = {**config["extra"], "teacher": {**teacher, "name": public_name(name)}}
    return public


def public_name(name: str) -> str:
    """A model's name, or a path's last part. Without its prefix, a name on the Hub is taken for a path."""
    if name.startswith(HUB_PREFIX):
        return name
    return PureWindowsPath(name.removeprefix(FOLDER_PREFIX)).name or "."  # which splits at / too

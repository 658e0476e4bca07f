"""`open_model`: from any name to a model with its weights."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import timm
import torch
from timm.layers import to_2tuple

from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, encoder_of, layers_of, vision_tower
from lisa_models.loading.names import Name, Resolved, resolve, unknown_model
from lisa_models.loading.translation import check_timm, from_timm, imagenet_names
from lisa_models.models.folder import load_model_folder, preprocessing_of, set_input_size
from lisa_models.runtime.hardware import Hardware
from lisa_models.storage.folder_config import is_ours
from lisa_models.storage.repository import CONFIG_FILE, HUB_PREFIX, one_line
from lisa_models.storage.stored import Stored, read_stored, trained_on
from lisa_models.storage.transformers_format import lacking, read_preprocessing

LOADING_OPTIONS = ("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path")

Form = Literal["timm", "ours", "teacher", "native"]
Say = Callable[[str], None]


@dataclass(frozen=True)
class Opened:
    source: Resolved
    model: Any  # on the CPU, in eval mode
    preprocessing: dict[str, Any]
    class_names: list[str] | None
    licence: str | None = None
    multi_label: bool = False
    regression: bool = False

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def trained_on(self) -> frozenset[str]:
        return trained_on(self.model)

    def encoder(self) -> Encoder:
        return encoder_of(self.model, self.multi_label)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.model.state_dict().items()):
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()


def open_model(
    name: Name, form: Form = "timm", say: Say = print, *, input_size: Any = None, **options: Any
) -> Opened:
    """The model computes what its publisher's does, in every form.

    Args:
        form: what the caller can work with. `"timm"` is any model with timm's methods, and `"ours"` a
            `lisa_*` model; others are translated into ours. `"teacher"` is one of ours with softmax attention
            and frozen weights. `"native"` is a ViT in its own library, for any input size, or one of ours.
        say: is told what had to be assumed.
        input_size: a side, or height and width, other than the model's own.
        options: for the constructor of one of timm's own models.
    """
    source = resolve(name)
    source.require_weights()
    try:
        if form == "native" and source.kind == "transformers":
            return _in_transformers(source, say)
        translation = None
        if source.kind in ("transformers", "file"):
            translation = source.translation
        elif form == "teacher" or (form == "ours" and not source.is_ours):
            if source.kind == "registered" and source.is_ours:  # the weights are a publisher's
                options = {"attention": "softmax"}
            check_timm(source.name, _outline(source, options))
            translation = from_timm(source.name, _in_timm(source, options))
        elif form == "native" and not source.is_ours:
            layers_of(_outline(source, options))
            options = {"dynamic_img_size": True} | options
        model = translation.build(say) if translation else _in_timm(source, options)
        if input_size:
            set_input_size(model, input_size)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # both libraries pass on whatever a download or a file's parser raised
        raise InputError(
            f"cannot open {source.name} ({one_line(error)}). "
            "Check the name and your connection, or name a folder that holds the whole model."
        ) from None
    settings = model.pretrained_cfg
    names = settings.get("label_names") or (imagenet_names(model) if source.kind == "registered" else None)
    return Opened(
        source,
        model.requires_grad_(False) if form == "teacher" else model,
        preprocessing_of(model, settings),
        names,
        settings.get("license"),
        multi_label=bool(settings.get("multi_label")),
        regression=bool(settings.get("regression")),
    )


def read_weights(source: Resolved) -> Stored:
    """For `load_stored`, which fits them into a model of the caller's own making."""
    source.require_weights()
    if source.kind == "transformers":
        return source.translation.stored
    if source.kind != "registered":
        return read_stored(source.repository)
    if source.is_ours:
        return read_stored(HUB_PREFIX + source.config["pretrained_cfg"]["hf_hub_id"])
    opened = open_model(source)
    size = opened.preprocessing["input_size"][1:]
    return Stored(source.name, opened.model.state_dict(), {"img_size": size})


def create_model(name: str, options: dict[str, Any]) -> Any:
    """With random weights. `img_size` may be given even to a model that takes any size, such as a ResNet."""
    if not timm.is_model(name):
        raise unknown_model(name)
    if options.get("attention") is not None and not is_ours(name):  # some of timm's would ignore it
        raise InputError(
            f"{name} is one of timm's own models, which take no attention=. Leave it out for a baseline, "
            "or use a model from `lisa list`; `lisa linearize` converts a trained ViT."
        )
    try:
        if is_ours(name):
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


def describe_model(model: Any, hardware: Hardware) -> str:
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


def _outline(source: Resolved, options: dict[str, Any]) -> Any:
    """The model without its weights, so that a refusal comes before the download."""
    try:
        with torch.device("meta"):
            return timm.create_model(source.architecture, **source.config["model_args"] | options)
    except TypeError as error:
        raise InputError(f"{source.name} cannot be built with these options: {error}") from None


def _in_timm(source: Resolved, options: dict[str, Any]) -> Any:
    if source.kind == "registered":
        return timm.create_model(source.name, pretrained=True, **options).eval()
    return load_model_folder(source.repository, **options)


def _in_transformers(source: Resolved, say: Say) -> Opened:
    """The vision tower alone, unless a classifier holds it."""
    repository, location = source.repository, str(source.repository.location)
    try:
        import transformers
    except ImportError:
        raise InputError(f"{location} runs in transformers. Install it: pip install transformers") from None
    settings = repository.read_json(CONFIG_FILE)
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of the type {settings.get('model_type')!r}, and a model's own code "
            f"is never run. Upgrade transformers, or choose another model."
        )
    path, _, revision = (location, "", "") if repository.is_folder else location.partition("@")
    fetch = {"revision": revision or "main", "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(path, **fetch)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0
    kind: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model, loading = kind.from_pretrained(
        path, config=config, dtype=torch.float32, output_loading_info=True, weights_only=True, **fetch
    )
    place, tower = vision_tower(model)
    if "ForImageClassification" not in type(model).__name__:
        model = tower
        tower.config.reshape_hidden_states = False  # a dense head's backbone would drop its class token
    # transformers fills these at random. Neither a dense pooler nor a mask token is read here.
    needed = place if model is tower else ""
    unread = ("pooler.", "mask_token")
    for key in sorted(loading["missing_keys"]):
        if key.startswith(needed) and not any(part in key for part in unread):
            raise lacking(location, key)
    preprocessing, assumed = read_preprocessing(repository, {"vision_config": tower.config.to_dict()})
    if assumed:
        say(assumed)
    multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    return Opened(source, model.eval(), preprocessing, None, multi_label=multi_label)

"""From a teacher's name or folder to the same network as one of ours, with softmax attention."""

import difflib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.loading.from_timm import check_timm, import_timm
from lisa_models.loading.pyramids import PYRAMID_TYPES, import_checkpoint, import_transformers_pyramid
from lisa_models.models.backbone import Backbone
from lisa_models.models.folder import load_model_folder
from lisa_models.storage.folder_config import read_model_config
from lisa_models.storage.repository import CONFIG_FILE, Repository, one_line, repository_of
from lisa_models.storage.transformers_format import (
    Imported,
    import_transformers,
    read_processor,
    refuse_features,
)

_WIDTHS = {"lisa_vit_tiny": 192, "lisa_vit_small": 384, "lisa_vit_base": 768, "lisa_vit_large": 1024}
_KINDS = "Give a timm name, a Hugging Face name such as facebook/dinov2-small, or a folder."


@dataclass(frozen=True)
class Teacher:
    name: str
    model: Backbone
    preprocessing: dict[str, Any]
    class_names: list[str] | None
    licence: str | None
    multi_label: bool = False
    regression: bool = False
    trained_on: frozenset[str] = frozenset()

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.model.state_dict().items()):
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()


def load_teacher(name: str, say: Callable[[str], None] = print) -> Teacher:
    try:
        found = _import(name, say)
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise InputError(
            f"{name} is incomplete or is of no kind that converts ({type(error).__name__}: {error}). {_KINDS}"
        ) from None
    options = {"img_size": found.preprocessing["input_size"][1:]} | found.options
    model = timm.create_model(_nearest_architecture(found), attention="softmax", device="meta", **options)
    assert isinstance(model, Backbone)
    _fill(name, model, found.weights)
    model.eval().requires_grad_(False)
    return Teacher(
        name,
        model,
        found.preprocessing,
        found.class_names,
        found.licence,
        found.multi_label,
        found.regression,
        found.trained_on,
    )


def locate(name: str, role: str = "teacher") -> tuple[str | Repository, bool]:
    """A name that timm has registered, or else the model's files; and whether timm is its library."""
    repository = repository_of(name, bare_names=True)
    if not repository.may_hold_files:
        if Path(repository.location).exists():
            raise InputError(f"{name} is a file. Name the folder that holds it and its config.json.")
        if not timm.is_model(name):
            close = difflib.get_close_matches(name, timm.list_models(pretrained=True), n=1)
            raise InputError(
                f"unknown {role} {name!r}. {f'Did you mean {close[0]}? ' if close else ''}{_KINDS}"
            )
        return name, True
    if not (config := repository.read_json(CONFIG_FILE)):
        raise InputError(f"{name} holds no config.json, so it is no model of timm or transformers. {_KINDS}")
    return repository, "architecture" in config


def _import(name: str, say: Callable[[str], None]) -> Imported:
    if isinstance(path := repository_of(name).location, Path) and path.is_file():
        return import_checkpoint(path, say)
    source, is_timms = locate(name)
    if is_timms or isinstance(source, str):
        return _through_timm(name, source)
    config, processor = source.read_json(CONFIG_FILE), read_processor(source)
    read = import_transformers_pyramid if config.get("model_type") in PYRAMID_TYPES else import_transformers
    found = read(name, config, processor, source.read_weights)
    if not processor:
        mean, std = ([round(value, 3) for value in found.preprocessing[key]] for key in ("mean", "std"))
        say(
            f"{name} has no preprocessor_config.json, so mean {mean} and std {std} are assumed. "
            "If they are wrong, save its image processor beside it."
        )
    return found


def _nearest_architecture(found: Imported) -> str:
    """The options override its layout, so this only decides what the model is called."""
    if found.family == "vit":
        return min(_WIDTHS, key=lambda size: abs(_WIDTHS[size] - found.options["embed_dim"]))
    count = sum(tensor.numel() for tensor in found.weights.values())

    def distance(architecture: str) -> int:
        outline = timm.create_model(architecture, attention="softmax", device="meta")
        return abs(count - sum(tensor.numel() for tensor in outline.parameters()))

    return min(timm.list_models(f"lisa_{found.family}_*"), key=distance)


def _through_timm(name: str, source: str | Repository) -> Imported:
    """`source` is a registered name, or holds a model in timm's format."""
    try:
        if isinstance(source, Repository):
            config = read_model_config(source)
            architecture, options = config["architecture"], config["model_args"]
        else:  # those of ours that have weights have their publishers', which are softmax's
            is_published = source.startswith("lisa_") and timm.is_model_pretrained(source)
            architecture, options = source, {"attention": "softmax"} if is_published else {}
        with torch.device("meta"):  # so that a refusal comes before the download
            check_timm(name, timm.create_model(architecture, **options))
        if isinstance(source, Repository):
            return import_timm(name, load_model_folder(source))
        return import_timm(name, timm.create_model(architecture, pretrained=True, **options))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # timm passes on whatever the download or the file's parser raised
        raise InputError(
            f"cannot get the weights of {name} ({one_line(error)}). "
            "Check the name and your connection, or name a folder that holds the model."
        ) from None


def _fill(name: str, model: Backbone, weights: dict[str, Tensor]) -> None:
    """Give a model on the meta device its tensors."""
    wanted = model.state_dict()
    unknown = [
        key for key, tensor in weights.items() if key not in wanted or tensor.shape != wanted[key].shape
    ]
    refuse_features(
        name, {f"the tensor {key} of shape {list(weights[key].shape)}": True for key in unknown[:1]}
    )
    if missing := [key for key in wanted if key not in weights]:
        raise InputError(f"the weights of {name} lack {missing[0]}. Restore them, or download them again.")
    copies = {key: tensor.to(wanted[key].dtype, copy=True) for key, tensor in weights.items()}
    model.load_state_dict(copies, assign=True)

"""From a teacher's name or folder to the same network as a `lisa_vit_*` with softmax attention."""

import difflib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError
from torch import Tensor

from lisa_models.convert.from_timm import check_timm, import_timm
from lisa_models.convert.from_transformers import import_transformers
from lisa_models.convert.imported import ImportedViT, refuse_features
from lisa_models.errors import InputError
from lisa_models.models.checkpoint import read_checkpoint

_WIDTHS = {"lisa_vit_tiny": 192, "lisa_vit_small": 384, "lisa_vit_base": 768, "lisa_vit_large": 1024}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_KINDS = "A teacher is a timm name, a Hugging Face name such as facebook/dinov2-small, or a folder."


@dataclass(frozen=True)
class Teacher:
    name: str
    model: Any
    preprocessing: dict[str, Any]
    class_names: list[str] | None
    licence: str | None

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.model.state_dict().items()):
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()


def load_teacher(name: str, say: Callable[[str], None] = print) -> Teacher:
    try:
        vit = _import(name, say)
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(
            f"{name} is incomplete or is not a plain ViT ({type(error).__name__}: {error}). {_KINDS}"
        ) from None
    architecture = min(_WIDTHS, key=lambda size: abs(_WIDTHS[size] - vit.options["embed_dim"]))
    size = vit.preprocessing["input_size"][1:]
    model = timm.create_model(architecture, attention="softmax", img_size=size, device="meta", **vit.options)
    _fill(name, model, vit.weights)
    return Teacher(name, model.eval().requires_grad_(False), vit.preprocessing, vit.class_names, vit.licence)


def _import(name: str, say: Callable[[str], None]) -> ImportedViT:
    source = name.removeprefix("local-dir:").removeprefix("hf-hub:").removeprefix("hf_hub:")
    is_folder = Path(source).is_dir()
    if not is_folder and Path(source).exists():
        raise InputError(f"{name} is a file. Name the folder that holds it and its config.json.")
    if not is_folder and "/" not in source:
        if not timm.is_model(source):
            close = difflib.get_close_matches(source, timm.list_models(pretrained=True), n=1)
            raise InputError(
                f"unknown teacher {name!r}. {f'Did you mean {close[0]}? ' if close else ''}{_KINDS}"
            )
        return _through_timm(name, source)
    config = _read_json(source, "config.json")
    if not config:
        raise InputError(f"{name} holds no config.json, so it is no model of timm or transformers. {_KINDS}")
    if "architecture" in config:
        return _through_timm(name, f"{'local-dir' if is_folder else 'hf-hub'}:{source}")
    processor = _read_json(source, "preprocessor_config.json")
    vit = import_transformers(name, config, processor, lambda: _read_weights(source))
    if not processor:
        mean, std = ([round(value, 3) for value in vit.preprocessing[key]] for key in ("mean", "std"))
        say(
            f"{name} has no preprocessor_config.json, so mean {mean} and std {std} are assumed. "
            "If they are wrong, save its image processor beside it."
        )
    return vit


def _through_timm(name: str, source: str) -> ImportedViT:
    try:
        with torch.device("meta"):  # so that a refusal comes before the download
            check_timm(name, timm.create_model(source))
        return import_timm(timm.create_model(source, pretrained=True))
    except InputError:
        raise
    except Exception as error:  # timm passes on whatever the download or the file's parser raised
        raise InputError(
            f"cannot get the weights of {name} ({_one_line(error)}). "
            "Check the name and your connection, or name a folder that holds the model."
        ) from None


def _find(source: str, filename: str) -> Path | None:
    if Path(source).is_dir():
        return Path(source, filename) if Path(source, filename).is_file() else None
    try:
        return Path(hf_hub_download(source, filename))
    except RemoteEntryNotFoundError:
        return None
    except (HFValidationError, RepositoryNotFoundError):
        raise InputError(
            f"{source} is no folder here, and no model on Hugging Face that you may read. "
            "Check the name; for a private or gated model, run `hf auth login`."
        ) from None
    except Exception as error:  # the hub passes on its HTTP library's errors
        raise InputError(
            f"{source} is no folder here, and its {filename} cannot be downloaded ({_one_line(error)}). "
            "Check the name and your connection, or name a folder that holds the model."
        ) from None


def _read_json(source: str, filename: str) -> dict[str, Any]:
    path = _find(source, filename)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or download it again.") from None


def _read_weights(source: str) -> dict[str, Tensor]:
    for filename in _WEIGHT_FILES:
        if path := _find(source, filename):
            return dict(read_checkpoint(path))
    raise InputError(f"{source} holds no {' or '.join(_WEIGHT_FILES)}. Save its weights as one such file.")


def _fill(name: str, model: Any, weights: dict[str, Tensor]) -> None:
    """Give a model on the meta device its tensors. A bias that the teacher lacks is zero."""
    wanted = model.state_dict()
    zeros = {
        key: torch.zeros(t.shape) for key, t in wanted.items() if key.endswith(("qkv.bias", "proj.bias"))
    }
    weights = zeros | weights
    unknown = [
        key for key, tensor in weights.items() if key not in wanted or tensor.shape != wanted[key].shape
    ]
    refuse_features(
        name, {f"the tensor {key} of shape {list(weights[key].shape)}": True for key in unknown[:1]}
    )
    if missing := [key for key in wanted if key not in weights]:
        raise InputError(f"the weights of {name} lack {missing[0]}. Restore them, or download them again.")
    model.load_state_dict({key: tensor.float().clone() for key, tensor in weights.items()}, assign=True)


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"

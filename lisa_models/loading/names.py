"""`resolve`: what a model's name stands for. Every command, and `mm/`, asks here."""

import difflib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import timm

from lisa_models.errors import InputError
from lisa_models.loading.translation import Translation, from_checkpoint, from_transformers
from lisa_models.models.build import making_weights
from lisa_models.storage.folder_config import is_ours, public_name, read_model_config
from lisa_models.storage.mm_runs import is_run
from lisa_models.storage.repository import CONFIG_FILE, Repository, repository_of
from lisa_models.storage.transformers_format import is_transformers

_KINDS = "Give a name from `lisa list` or of timm's, one on Hugging Face such as OWNER/NAME, or a folder."
_HUB_NAME = re.compile(r"(\w[\w.-]*)/(?!.*\.(pth?|tar|bin|safetensors)$)[\w.-]+(@.+)?")
_OUTPUT_FOLDERS = ("runs", "work_dirs")  # a path that is missing here must not fetch a stranger's model


@dataclass(frozen=True)
class Resolved:
    """A model that has been found. Its weights are read only when they are needed."""

    name: str  # as it was given
    # A name in timm's registry, a folder or Hub repository in either format, a file of weights, or a work
    # directory of mmseg or mmdet.
    kind: Literal["registered", "timm", "transformers", "file", "run"]
    repository: Repository  # of no use for a registered name

    @cached_property
    def config(self) -> dict[str, Any]:
        """The `config.json` that the model has, or would have, in timm's format."""
        if self.kind == "registered":
            settings = timm.get_pretrained_cfg(self.name)
            return {
                "architecture": self.name,
                "model_args": {},
                "pretrained_cfg": settings.to_dict() if settings else {},
            }
        self.require_weights()
        return read_model_config(self.repository) if self.kind == "timm" else self.translation.config

    @cached_property
    def translation(self) -> Translation:
        """For transformers' format and for a file, which timm cannot open."""
        try:
            return (from_checkpoint if self.kind == "file" else from_transformers)(self.repository)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise InputError(
                f"{self.name} is incomplete, or is of no kind that opens ({type(error).__name__}: {error}). "
                + _KINDS
            ) from None

    @property
    def architecture(self) -> str:
        return self.config["architecture"]

    @property
    def options(self) -> dict[str, Any]:
        """With `architecture`, what `create_model` needs to build it."""
        config, size = self.config, self.config["pretrained_cfg"].get("input_size")
        if self.kind == "timm" and not self.is_ours and size:
            return {"img_size": size[1:], "num_classes": config.get("num_classes")} | config["model_args"]
        return config["model_args"]

    @property
    def is_ours(self) -> bool:
        """Whether it is a `lisa_*` model as it stands, with no translation."""
        return self.kind not in ("transformers", "file") and is_ours(self.architecture)

    @property
    def has_weights(self) -> bool:
        return self.kind != "registered" or timm.is_model_pretrained(self.name)

    @property
    def run(self) -> Path | None:
        """Its path, if mmseg or mmdet may have written it. Only their checkpoints' content could tell."""
        path = Path(self.repository.location)
        return path if self.kind in ("run", "file") and is_run(path) else None

    def require_weights(self) -> None:
        """Raise unless it has weights that make one of timm's models."""
        if self.kind == "run":
            raise InputError(
                f"{self.name} is a run of mmseg or mmdet, which `lisa predict` and `lisa export` take. "
                "Here, name the model that its backbone started from."
            )
        if not self.has_weights:
            remedy = making_weights(self.name, "name {}") if self.is_ours else "Name a model that has some"
            raise InputError(
                f"{self.name} has no published weights, so its features would be random. {remedy}."
            )


Name = str | os.PathLike | Resolved


def resolve(name: Name, *, registered_first: bool = False) -> Resolved:
    """Find a model by any of its names. Only its config is read.

    A folder that holds a model wins over a registered name that it shares, unless `registered_first`.
    """
    if isinstance(name, Resolved):
        return name
    text, repository = os.fspath(name), _repository(name)
    if _is_registered(text, registered_first):
        return Resolved(text, "registered", repository)
    if isinstance(path := repository.location, Path):
        if not path.exists():
            raise unknown_model(text)
        if path.is_file() or is_run(path):
            return Resolved(text, "file" if path.is_file() else "run", repository)
    kind: Any = "transformers" if is_transformers(repository.read_json(CONFIG_FILE)) else "timm"
    return Resolved(text, kind, repository)


def absolute_name(name: str | os.PathLike) -> str:
    """One that means the same from any working directory. The model need not exist any more."""
    return os.fspath(name) if _is_registered(os.fspath(name)) else _repository(name).absolute()


def recorded_name(name: str | os.PathLike) -> str:
    """For a file that may be shared, in which a path keeps only its last name."""
    return public_name(absolute_name(name))


def unknown_model(name: str) -> InputError:
    if "/" in name or ":" in name:
        return InputError(
            f"{name} is not a model folder: there is no folder here by that name, and no file. "
            "For a model on Hugging Face, give hf-hub:OWNER/NAME."
        )
    tagged = timm.list_models(f"{name.partition('.')[0]}.*", pretrained=True) if "." in name else []
    close = difflib.get_close_matches(name, tagged or timm.list_models(), n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return InputError(f"unknown model {name!r}, and there is no folder here by that name. {hint}{_KINDS}")


def _repository(name: str | os.PathLike) -> Repository:
    """`OWNER/NAME` without a prefix is on the Hub, unless `OWNER` could be a folder of the user's."""
    found = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if found and found[1] not in _OUTPUT_FOLDERS and not os.path.lexists(found[1]):
        return Repository(found[0])
    return repository_of(name)


def _is_registered(name: str, registered_first: bool = False) -> bool:
    """`timm.is_model` alone would take anything after a dot for a tag of the weights."""
    if not timm.is_model(name) or ("." in name and name not in timm.list_models(name, include_tags=True)):
        return False
    return registered_first or not (Path(name, CONFIG_FILE).is_file() or is_run(name))

"""A model's files, in a folder or on the Hugging Face Hub. Tensors are read safely, and checked."""

import argparse
import json
import os
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.runtime.files import verify_archive

HUB_PREFIX, FOLDER_PREFIX = "hf-hub:", "local-dir:"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"
ADAPTER_FILE = "adapter_config.json"
_SHARDS = ".index.json"
# Training scripts store their settings beside the weights. Swin's and FLatten's are read as plain mappings.
_HARMLESS_GLOBALS: list[Any] = [argparse.Namespace, (OrderedDict, "yacs.config.CfgNode")]
# One key holds it all, because safetensors writes several in a random order.
_SEAL = "lisa_models"


@dataclass(frozen=True)
class Repository:
    location: Path | str  # a `str` is on the Hub: `owner/name`, with an optional `@revision`
    cache_dir: str | Path | None = None

    def __str__(self) -> str:
        return str(self.location) if self.is_folder else f"{HUB_PREFIX}{self.location}"

    @property
    def is_folder(self) -> bool:
        return isinstance(self.location, Path)

    @property
    def may_hold_files(self) -> bool:
        """False for a path that is a file, or is nothing. The Hub is not asked."""
        return not self.is_folder or Path(self.location).is_dir()

    def absolute(self) -> str:
        """A name that means the same from any working directory."""
        return str(Path(self.location).resolve() if self.is_folder else self)

    def find(self, filename: str) -> Path | None:
        if self.is_folder:
            return path if (path := Path(self.location, filename)).is_file() else None
        name, _, revision = str(self.location).partition("@")
        try:
            return Path(hf_hub_download(name, filename, revision=revision or None, cache_dir=self.cache_dir))
        except RemoteEntryNotFoundError:
            return None
        except (HFValidationError, RepositoryNotFoundError):
            raise InputError(
                f"{self._subject()} is no model on Hugging Face that you may read. "
                "Check the name; for a private or gated model, run `hf auth login`."
            ) from None
        except Exception as error:  # the hub passes on its HTTP library's errors
            if isinstance(error, LocalEntryNotFoundError) and self._is_absent(filename, error.__cause__):
                return None
            raise InputError(
                f"{self._subject()} cannot be downloaded ({filename}: {one_line(error)}). "
                "Check the name and your connection, or set HF_HUB_OFFLINE=1 to use only what is cached."
            ) from None

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not (path := self.find(filename)):
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or download it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} is damaged: it holds no mapping. Restore it, or download it again.")
        return content

    def read_weights(self) -> Any:
        """From the file, or the shards, that transformers and timm would choose."""
        if self.find(ADAPTER_FILE):
            raise InputError(
                f"{self} holds an adapter ({ADAPTER_FILE}), which would be left out. "
                "Merge it with peft's merge_and_unload, and save the result in a new folder."
            )
        for filename in (WEIGHTS_FILE, PICKLED_FILE):
            if path := self.find(filename):
                return read_checkpoint(path)
            if index := self.read_json(filename + _SHARDS):
                shards = sorted(set(index.get("weight_map", {}).values()))
                return {name: t for shard in shards for name, t in self._read_shard(shard).items()}
        if self.is_folder:  # timm takes any name
            others = [
                path for path in Path(self.location).iterdir() if path.suffix in (".safetensors", ".pth")
            ]
            if len(others) == 1:
                return read_checkpoint(others[0])
        raise InputError(f"there are no weights at {self}: it holds no {WEIGHTS_FILE}{self._if_offline()}")

    def _is_absent(self, filename: str, cause: Any) -> bool:
        """For a file that is not in the cache, and that the Hub has not served.

        An outage must not pass for this: defaults would replace a processor, or an adapter be left out.
        """
        is_404 = getattr(getattr(cause, "response", None), "status_code", None) == 404  # a mirror's is bare
        if is_404 or constants.HF_HUB_OFFLINE:
            return filename != CONFIG_FILE
        name, _, revision = str(self.location).partition("@")
        return try_to_load_from_cache(name, filename, self.cache_dir, revision or None) is _CACHED_NO_EXIST

    def _read_shard(self, filename: str) -> Any:
        if not (path := self.find(filename)):
            raise InputError(f"{self} lacks {filename}, a shard of its weights{self._if_offline()}")
        return read_checkpoint(path)

    def _subject(self) -> str:
        """A bare name may have been meant as a folder."""
        return str(self) if Path(self.location).is_dir() else f"{self.location} is no folder here, and"

    def _if_offline(self) -> str:
        return (
            "" if self.is_folder or not constants.HF_HUB_OFFLINE else " in the cache. Unset HF_HUB_OFFLINE."
        )


Source = str | os.PathLike | Repository


def repository_of(source: Source, cache_dir: str | Path | None = None) -> Repository:
    """From a path, `local-dir:PATH` or `hf-hub:OWNER/NAME`."""
    if isinstance(source, Repository):
        return source
    text = source if isinstance(source, str) else Path(source).as_posix()
    if text.startswith(HUB_PREFIX):
        return Repository(text.removeprefix(HUB_PREFIX), cache_dir)
    return Repository(Path(os.path.expanduser(text.removeprefix(FOLDER_PREFIX))), cache_dir)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def sealed(state: Mapping[str, Tensor], weights_id: str, trained_on: Set[str] = frozenset()) -> bytes:
    """A safetensors file with a checksum, which that format lacks, and the name of its config.

    `trained_on` names the training pictures by their content. Here, it goes wherever the weights go.
    """
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    seal = {"crc32": _checksum(tensors), "weights_id": weights_id}
    seal |= {"trained_on": sorted(trained_on)} if trained_on else {}
    return safetensors.torch.save(tensors, {_SEAL: json.dumps(seal)})


def read_seal(path: Path) -> dict[str, Any]:
    """Empty for a file that we did not write."""
    with safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(_SEAL, "{}"))


def read_checkpoint(path: Path) -> Any:
    """A file's content. Nothing in it can run."""
    try:
        if path.suffix.lower() == ".safetensors":
            tensors, seal = safetensors.torch.load_file(path), read_seal(path)
            if seal and seal["crc32"] != _checksum(tensors):
                raise ValueError("its checksum fails. If you edited it, save it without its metadata")
            return tensors
        verify_archive(path)
        with torch.serialization.safe_globals(_HARMLESS_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} cannot be loaded safely: it is no checkpoint, or it holds more than tensors. "
            "If you trust it, save its state dict alone and load that"
        ) from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in either parser
        raise InputError(
            f"{path} is damaged or is not a checkpoint ({type(error).__name__}: {error})"
        ) from None


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum

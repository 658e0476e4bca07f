"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from lisa_models.errors import InputError
from lisa_models.models.weight_files import read_checkpoint

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"
_ADAPTER_FILE = "adapter_config.json"
_SHARDS = ".index.json"


@dataclass(frozen=True)
class Repository:
    location: str | os.PathLike  # a folder, or else `owner/name` with an optional `@revision`
    cache_dir: str | Path | None = None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_folder(self) -> bool:
        return not isinstance(self.location, str) or Path(self.location).is_dir()

    def find(self, filename: str) -> Path | None:
        if self.is_folder:
            return path if (path := Path(self.location, filename)).is_file() else None
        name, _, revision = str(self).partition("@")
        try:
            return Path(hf_hub_download(name, filename, revision=revision or None, cache_dir=self.cache_dir))
        except RemoteEntryNotFoundError:
            return None
        except (HFValidationError, RepositoryNotFoundError):
            raise InputError(
                f"{self} is no folder here, and no model on Hugging Face that you may read. "
                "Check the name; for a private or gated model, run `hf auth login`."
            ) from None
        except Exception as error:  # the hub passes on its HTTP library's errors
            # Offline, the cache cannot tell a file that does not exist from one that was never fetched.
            if isinstance(error, LocalEntryNotFoundError) and filename != CONFIG_FILE:
                return None
            raise InputError(
                f"{self} is no folder here, and its {filename} cannot be downloaded ({one_line(error)}). "
                "Check the name and your connection, or name a folder that holds the model."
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
        if self.is_folder and self.find(_ADAPTER_FILE):
            raise InputError(
                f"{self} holds an adapter ({_ADAPTER_FILE}), which would be left out. "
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

    def _read_shard(self, filename: str) -> Any:
        if not (path := self.find(filename)):
            raise InputError(f"{self} lacks {filename}, a shard of its weights{self._if_offline()}")
        return read_checkpoint(path)

    def _if_offline(self) -> str:
        return "" if self.is_folder else ", or that cannot be downloaded. Check your connection."


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"

"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from lisa_models.errors import InputError
from lisa_models.storage.weight_files import read_checkpoint

HUB_PREFIX, FOLDER_PREFIX = "hf-hub:", "local-dir:"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PICKLED_FILE = "pytorch_model.bin"
ADAPTER_FILE = "adapter_config.json"
_SHARDS = ".index.json"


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
            if isinstance(error, LocalEntryNotFoundError) and self._may_be_absent(filename, error.__cause__):
                return None
            raise InputError(
                f"{self._subject()} cannot be downloaded ({filename}: {one_line(error)}). "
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

    def _may_be_absent(self, filename: str, cause: Any) -> bool:
        """For a file that is not in the cache, and that the Hub has not served.

        Defaults would take the place of an image processor's settings, so an outage must not hide them.
        """
        is_404 = getattr(getattr(cause, "response", None), "status_code", None) == 404  # a mirror's is bare
        if is_404 or constants.HF_HUB_OFFLINE or not filename.endswith("processor_config.json"):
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
        return "" if self.is_folder else ", or that cannot be downloaded. Check your connection."


Source = str | os.PathLike | Repository


def repository_of(
    source: Source, cache_dir: str | Path | None = None, *, bare_names: bool = False
) -> Repository:
    """What the user typed: a path, `local-dir:PATH` or `hf-hub:OWNER/NAME`. A prefix has the last word.

    With `bare_names`, an `OWNER/NAME` that is no path here is on the Hub, as transformers takes it.
    """
    if isinstance(source, Repository):
        return source
    text = source if isinstance(source, str) else Path(source).as_posix()  # the commands parse it as a path
    if text.startswith((HUB_PREFIX, "hf_hub:")):  # the second is timm's older spelling
        return Repository(text.partition(":")[2], cache_dir)
    path = Path(os.path.expanduser(text.removeprefix(FOLDER_PREFIX)))
    is_name = bare_names and "/" in text and not text.startswith(FOLDER_PREFIX) and not path.exists()
    return Repository(text if is_name else path, cache_dir)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"

"""Files of tensors: read safely, and checked for damage wherever they carry a checksum."""

import argparse
import json
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.runtime.files import verify_archive

# Training scripts store their settings beside the weights. Swin's and FLatten's are read as plain mappings.
_HARMLESS_GLOBALS: list[Any] = [argparse.Namespace, (OrderedDict, "yacs.config.CfgNode")]
# One key holds it all, because safetensors writes several in a random order.
_SEAL = "lisa_models"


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

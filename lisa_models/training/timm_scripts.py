"""Running timm's own scripts, unedited, with our models registered."""

import functools
import logging
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from torch.nn.parallel import DistributedDataParallel

from lisa_models.errors import InputError
from lisa_models.shipped_configs import config_folder

RECIPES = config_folder("timm")
GET_SCRIPTS = (
    f"git clone --depth 1 --branch v{timm.__version__} https://github.com/huggingface/pytorch-image-models"
)

_logger = logging.getLogger(__name__)


def run_script(script: Path, arguments: list[str]) -> None:
    """As `python SCRIPT ARGUMENTS`, except that `-c NAME` may name a recipe that ships with the package."""
    if not script.is_file():
        raise InputError(
            f"there is no script {script}. timm's package has none; get them with: {GET_SCRIPTS}"
        )
    _warn_of_other_version(script)
    _allow_cpu_ranks()
    sys.argv = [str(script)]
    for argument in arguments:
        if sys.argv[-1] in ("-c", "--config"):
            argument = str(find_recipe(argument))
        elif argument.startswith("--config="):
            argument = f"--config={find_recipe(argument.partition('=')[2])}"
        sys.argv.append(argument)
    # Last, so that a checkout's timm never hides the installed one.
    sys.path.append(str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")


def find_recipe(name: str) -> Path:
    for path in (Path(name), RECIPES / f"{name.removesuffix('.yaml')}.yaml"):
        if path.is_file():
            return path
    raise InputError(f"{name} is neither a file nor one of our recipes; `lisa list --recipes` shows them")


def _warn_of_other_version(script: Path) -> None:
    version_file = script.parent / "timm" / "version.py"
    found = re.search(r"\d+\.\d+\.\w+", version_file.read_text()) if version_file.is_file() else None
    if found and not timm.__version__.startswith(found[0]):
        message = (
            "%s is from timm %s but runs on the installed %s. If it fails, get matching scripts with: %s"
        )
        _logger.warning(message, script.name, found[0], timm.__version__, GET_SCRIPTS)


def _allow_cpu_ranks() -> None:
    """train.py passes `device_ids=[device]` on a CPU too, which DistributedDataParallel refuses."""
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_anywhere(self: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        construct(self, module, None if device_ids == [torch.device("cpu")] else device_ids, *args, **kwargs)

    DistributedDataParallel.__init__ = construct_anywhere  # type: ignore[method-assign]

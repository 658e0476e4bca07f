"""`lisa mm`: set up OpenMMLab, and find its scripts and our configs."""

import enum
import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from lisa_models.errors import InputError
from lisa_models.shipped_configs import config_folder

command = typer.Typer(help="Set up mmsegmentation and mmdetection.", no_args_is_help=True)


class Toolbox(enum.StrEnum):
    mmseg = enum.auto()
    mmdet = enum.auto()


@command.command()
def install(
    cuda: Annotated[
        bool | None,
        typer.Option(help="Build mmcv's CUDA ops. By default, where nvcc and CUDA's headers are found."),
    ] = None,
    cache_dir: Annotated[
        Path | None, typer.Option(help="Where built wheels are kept. By default, ~/.cache/lisa-models/mmcv.")
    ] = None,
) -> None:
    """Install mmengine, mmcv, mmsegmentation and mmdet here. mmcv is compiled once, in about 5 minutes."""
    from lisa_models.mm_setup.install import install
    from lisa_models.runtime.progress import Reporter

    with Reporter(activity="Installing") as reporter:
        install(cache_dir, cuda, reporter.say)


@command.command()
def tools(toolbox: Toolbox) -> None:
    """Print the folder that holds the toolbox's own train.py, test.py and dist_train.sh."""
    typer.echo(tools_folder(toolbox))


@command.command()
def configs(toolbox: Toolbox) -> None:
    """Print the folder that holds the LiSA configs for the toolbox."""
    typer.echo(config_folder(toolbox))


def tools_folder(toolbox: Toolbox) -> Path:
    spec = importlib.util.find_spec(toolbox.value)
    if spec is None or spec.origin is None:
        raise InputError(f"{toolbox} is not installed. Run `lisa mm install`")
    return Path(spec.origin).parent / ".mim" / "tools"

"""`lisa run`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # every option after SCRIPT is the script's


def command(
    script: Annotated[Path, Argument(help="A script from a timm checkout, such as train.py or validate.py.")],
    arguments: Annotated[
        list[str] | None, Argument(help="The script's own. -c also takes a name from lisa list --recipes.")
    ] = None,
) -> None:
    """Run one of timm's scripts with the LiSA models registered.

    On several GPUs: torchrun --nproc-per-node 8 -m lisa_models run SCRIPT ARGUMENTS
    """
    from lisa_models.training.timm_scripts import run_script

    run_script(script, arguments or [])

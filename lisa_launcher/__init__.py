"""What the `lisa` and `mhla` commands do before they import anything heavy."""

import importlib
import itertools
import sys

from lisa_launcher.heartbeat import start_heartbeat
from lisa_launcher.threads import leave_room_beside_blas, shorten_spinning

# A short spin slows a rival's many small operators more than our one fused kernel, which would flatter LiSA.
TIME_RIVALS = ("bench", "doctor")


def lisa() -> None:
    _run("lisa_models.cli.app")


def mhla() -> None:
    _run("mhla.cli")


def prepare_if_main(package: str) -> None:
    """For a package's first lines, since `python -m PACKAGE` imports the package before its `__main__`."""
    if sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] in (package, f"-m{package}"):
        _prepare(package)


def _prepare(package: str) -> None:
    words = (word for before, word in itertools.pairwise(sys.argv) if before != "--import")
    if next((word for word in words if not word.startswith("-")), None) not in TIME_RIVALS:
        shorten_spinning()
    if package == "mhla":  # its solvers run in NumPy and SciPy
        leave_room_beside_blas()
    start_heartbeat()


def _run(module: str) -> None:
    _prepare(module.partition(".")[0])
    try:
        main = importlib.import_module(module).main
    except KeyboardInterrupt:  # as typer answers it later on
        sys.exit(130)
    main()

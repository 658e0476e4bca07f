"""Putting the OpenMMLab stack into the running interpreter's environment."""

import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from lisa_models.errors import InputError
from lisa_models.mm_setup.build import Pip, build_wheel, cuda_obstacle, wheel_folder
from lisa_models.mm_setup.diagnose import (
    INSTALL,
    OPENCV,
    RIVALS,
    SETUPTOOLS,
    STACK,
    Stack,
    inspect_stack,
    installed_versions,
)

# What the four need besides OpenCV. mmsegmentation imports ftfy and regex without declaring them,
# as both toolboxes' analyze_logs.py does seaborn.
DEPENDENCIES = (
    *("addict", "ftfy", "matplotlib", "numpy", "packaging", "pillow", "prettytable", "pycocotools", "pyyaml"),
    *("regex", "rich", "scipy", "shapely", "six", "termcolor", "terminaltables", "tqdm", "yapf", SETUPTOOLS),
    "seaborn",
)

Report = Callable[[str], None]


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lisa-models", "mmcv")


def install(cache: Path, cuda: bool | None, report: Report) -> None:
    """Install or repair the stack. `cuda=None` builds the CUDA ops wherever that is possible."""
    insist = bool(cuda)
    uses_gpu = insist or torch.cuda.is_available()
    cuda = _choose_cuda(cuda, report)
    report("Checking what is installed")
    if (stack := inspect_stack()).lacks_mmseg_alias:
        package = Path(str(importlib.metadata.distribution("onedl-mmsegmentation").locate_file("mmseg")))
        package.with_name("mmsegmentation").symlink_to(package.name)
        report(f"Linked mmsegmentation to {package}, so that OneDL's mmengine finds its configs")
        stack = inspect_stack()
    enough_ops = stack.has_cuda_ops if cuda and uses_gpu else stack.passed("ops")
    works = stack.works and enough_ops
    if works and installed_versions("seaborn"):
        report("The OpenMMLab stack already works, so its packages are left as they are")
        return

    cache.mkdir(parents=True, exist_ok=True)
    pip = Pip(cache / "install.log")
    if works:
        report("The OpenMMLab stack already works. Adding seaborn, with which its analyze_logs.py plots")
        pip("install", "seaborn", *_pins("numpy", "matplotlib"))
        return
    keep_mmcv = (
        enough_ops and stack.versions.get("mmcv") == STACK["mmcv"] and not stack.versions.keys() & RIVALS
    )
    mmcv = [] if keep_mmcv else [_mmcv_wheel(cache, cuda, insist, pip, report)]
    _replace_packages(stack, mmcv, pip, report)

    report("Checking the result")
    importlib.invalidate_caches()
    if problems := inspect_stack().problems():
        afresh = f"delete {cache} and run this again in a new virtual environment"
        listed = "".join(f"\n  {p.cause}. Fix: {afresh if p.fix == INSTALL else p.fix}" for p in problems)
        raise InputError(f"the stack is installed but does not work (pip's output is in {pip.log}):{listed}")
    report("Installed " + ", ".join(f"{name} {version}" for name, version in STACK.items()))


def _pins(*names: str) -> list[str]:
    return [f"{name}=={version}" for name, version in installed_versions(*names).items()]


def _choose_cuda(asked: bool | None, report: Report) -> bool:
    if asked is False:
        return False
    obstacle = cuda_obstacle()
    if obstacle and asked:
        raise InputError(f"cannot build mmcv's CUDA ops: {obstacle}")
    if obstacle:
        report(f"Leaving out mmcv's CUDA ops: {obstacle}")
    return obstacle is None


def _mmcv_wheel(cache: Path, cuda: bool, insist: bool, pip: Pip, report: Report) -> Path:
    folder = wheel_folder(cache, cuda)
    if cached := next(folder.glob(f"mmcv-{STACK['mmcv']}-*.whl"), None):
        report(f"Using the cached {cached}")
        return cached
    try:
        return build_wheel(folder, cuda, pip, report)
    except InputError as error:
        if not cuda:
            raise
        need = "Segmentors do not need them; detectors on a GPU do"
        if insist:
            raise InputError(f"{error}\n  --no-cuda leaves out the CUDA ops. {need}") from None
        report(f"Leaving out mmcv's CUDA ops, which did not build. {need}. {error}")
    return _mmcv_wheel(cache, False, insist, pip, report)


def _replace_packages(stack: Stack, mmcv: list[Path], pip: Pip, report: Report) -> None:
    """Everything is downloaded before anything is removed, so a lost connection breaks nothing."""
    wanted = [f"{name}=={v}" for name, v in STACK.items() if name != "mmcv" and stack.versions.get(name) != v]
    unwanted = [name for name in RIVALS if name in stack.versions]
    if unwanted:  # their files go with them, shared ones included
        wanted = [f"{name}=={version}" for name, version in STACK.items() if name != "mmcv"]
    if not stack.passed("opencv"):
        # mmengine asks for opencv-python, which cannot be imported on a server without libGL.
        unwanted += [name for name in OPENCV if name in stack.versions]
        wanted.append("opencv-python-headless")

    with tempfile.TemporaryDirectory() as scratch:
        pins = Path(scratch, "pins.txt")
        pins.write_text("\n".join(_pins("torch", "torchvision", "timm", "numpy")))
        report("Downloading the packages")
        if wanted:
            pip("download", "--no-deps", "--only-binary=:all:", "-c", pins, "--dest", scratch, *wanted)
        report("Installing their dependencies")
        pip("install", "--constraint", pins, *DEPENDENCIES)
        if unwanted:
            report(f"Replacing {', '.join(unwanted)}")
            pip("uninstall", "--yes", *unwanted)
        if wheels := [*mmcv, *Path(scratch).glob("*.whl")]:
            report("Installing the packages")
            pip("install", "--no-deps", "--no-index", "--force-reinstall", *wheels)

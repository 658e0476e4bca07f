"""Putting the OpenMMLab stack into this environment, with mmcv built for the installed torch and GPUs."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from lisa_models.errors import InputError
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

# These define macros or helpers that clash with their neighbours', so each is compiled alone.
_COMPILED_ALONE = {
    "pybind.cpp",
    "cpu/psamask.cpp",
    "cpu/roi_align.cpp",
    "cpu/roi_align_rotated.cpp",
    "cpu/rotated_feature_align.cpp",
}

_AS_IS = ("--no-deps", "--no-build-isolation")

_SETUP_EDITS = {
    # Given no standard, torch adds the one that its headers need (C++20 in torch 2.14).
    "extra_compile_args['cxx'] = ['-std=c++17']": "extra_compile_args['cxx'] = ['-O2', '-g0']",
    "extra_compile_args['cxx'] = ['/std:c++17']": "pass",
    "extra_compile_args['nvcc'] += ['-std=c++17']": "pass",
    # From Python 3.13, `exec` no longer writes to a function's locals.
    "return locals()['__version__']": f"return {STACK['mmcv']!r}",
}

# For a login node or an image build, where no GPU is visible. A later GPU's driver compiles the PTX.
_ANY_RECENT_GPU = "7.5+PTX"

# torch's own headers include these, and a slim toolkit leaves them out.
_LIBRARY_HEADERS = ("cusparse.h", "cublas_v2.h", "cusolverDn.h")

Report = Callable[[str], None]


@dataclass(frozen=True)
class Pip:
    log: Path

    def __call__(
        self,
        *arguments: str | Path,
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        # Not `find_spec`: looking for pip that way turns off setuptools' distutils for this process.
        if not any(importlib.metadata.distributions(name="pip")):
            raise InputError(f"this environment has no pip. Add it with `{sys.executable} -m ensurepip`")
        command = [sys.executable, "-m", "pip", *map(str, arguments)]
        lines = []
        with (
            self.log.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
        ):
            assert process.stdout is not None
            print("$", *command, file=log)
            for line in process.stdout:
                log.write(line)
                lines.append(line.strip())
                if on_line:
                    on_line(line)
        if process.returncode:
            errors = [line for line in lines if "error:" in line.lower()] or lines[-3:]
            excerpt = "".join(f"\n  {line[:300]}" for line in errors[:3])
            raise InputError(f"`pip {arguments[0]}` failed:{excerpt}\n  The whole output is in {self.log}")


def install(cache: Path | None, cuda: bool | None, report: Report) -> None:
    """Install or repair the stack. `cuda=None` builds the CUDA ops wherever that is possible."""
    cache = cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lisa-models", "mmcv")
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
    reason = why_no_cuda_ops()
    if reason and asked:
        raise InputError(f"cannot build mmcv's CUDA ops: {reason}")
    if reason:
        report(f"Leaving out mmcv's CUDA ops: {reason}")
    return reason is None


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


def wheel_folder(cache: Path, cuda: bool) -> Path:
    """A wheel fits only the torch, Python, platform and GPUs that it was built for."""
    parts = [
        f"torch{torch.__version__}",
        sys.implementation.cache_tag,
        sysconfig.get_platform(),
        f"cuda{cuda_architectures()}" if cuda else "cpu",
    ]
    return cache / re.sub(r"[^\w.+-]", "_", "-".join(parts))


def build_wheel(folder: Path, cuda: bool, pip: Pip, report: Report) -> Path:
    """Build the wheel into `folder`, where it appears whole or not at all. Nothing is installed."""
    compiler = os.environ.get("CXX", "cl" if os.name == "nt" else "c++").split()[0]
    if shutil.which(compiler) is None:
        raise InputError(
            f"mmcv is built from source, and the C++ compiler `{compiler}` was not found. "
            "Install one (on Debian or Ubuntu, `apt install g++`) or name it in CXX"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise InputError(
            "mmcv is built from source, and Python's headers were not found. "
            f"Install them (on Debian or Ubuntu, `apt install python{sysconfig.get_python_version()}-dev`)"
        )

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        work = Path(scratch).resolve()
        tools = work / "tools"
        report("Downloading mmcv's source and its build tools")
        pip("install", "--target", tools, SETUPTOOLS, "wheel", "ninja")
        # pip's own isolation would hide the installed torch, so the tools go in front of the environment.
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), os.environ.get("PYTHONPATH")])),
            "PATH": os.pathsep.join([str(tools / "bin"), os.environ.get("PATH", os.defpath)]),
            "MAX_JOBS": os.environ.get("MAX_JOBS", str(min(os.cpu_count() or 1, 8))),  # 2 GB of memory each
            "MMCV_WITH_OPS": "1",
            **build_variables(cuda),
        }
        source = fetch_source(work, pip, env)
        prepare_source(source)

        def report_compiled(line: str) -> None:
            if step := re.match(r"\s*\[(\d+)/(\d+)\] ", line):
                report(f"Compiled {step[1]} of {step[2]} files")

        ops = f"CPU and CUDA ({cuda_architectures()})" if cuda else "CPU"
        report(f"Compiling mmcv's {ops} ops for torch {torch.__version__}")
        pip("wheel", "--verbose", *_AS_IS, "--wheel-dir", work, source, env=env, on_line=report_compiled)
        (wheel,) = work.glob("mmcv-*.whl")
        return wheel.replace(folder / wheel.name)


def fetch_source(work: Path, pip: Pip, env: Mapping[str, str]) -> Path:
    """The release, as pip unpacks it under `work`.

    pip goes on to run its setup.py, which fails from Python 3.13 until `prepare_source` has mended it.
    """
    release, failure = f"mmcv=={STACK['mmcv']}", InputError(f"pip left no source of mmcv; see {pip.log}")
    options = ("--no-clean", "--no-binary", "mmcv", "--dest", work)
    try:
        pip("download", *_AS_IS, *options, release, env={**env, "TMPDIR": str(work)})
    except InputError as error:
        failure = error
    if (setup := next(work.glob("pip-*/mmcv*/setup.py"), None)) is None:
        raise failure
    return setup.parent.rename(work / "source")


def prepare_source(source: Path) -> None:
    """Make an unpacked release compile on current torch, as 7 files in place of 77.

    Parsing torch's headers is nearly all of each file's cost, so merging files saves four fifths of the time.
    """
    setup = source / "setup.py"
    text = setup.read_text(encoding="utf-8")
    for old, new in _SETUP_EDITS.items():
        text = text.replace(old, new)
    setup.write_text(text, encoding="utf-8")

    root = source / "mmcv/ops/csrc/pytorch"
    for folder in (root, root / "cpu"):
        files = [
            f for f in sorted(folder.glob("*.cpp")) if f.relative_to(root).as_posix() not in _COMPILED_ALONE
        ]
        parts = [file.rename(file.with_suffix(".inc")) for file in files]  # out of sight of setup.py's glob
        (folder / "all.cpp").write_text("".join(f'#include "{part.name}"\n' for part in parts))


def why_no_cuda_ops() -> str | None:
    """Why the CUDA ops cannot be compiled, with the remedy, if they cannot."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if missing := _toolkit_fault(torch.version.cuda):
        return f"{missing}; install the CUDA {torch.version.cuda} toolkit or set CUDA_HOME"
    return None


def _toolkit_fault(wanted: str) -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME is None or (nvcc := shutil.which("nvcc", path=Path(CUDA_HOME, "bin"))) is None:
        return "nvcc was not found"
    if not Path(CUDA_HOME, "include", "cuda_runtime_api.h").is_file():
        return f"nvcc is in {CUDA_HOME}, but CUDA's headers are not"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, errors="replace").stdout
    release = re.search(r"release (\d+)\.\d+", banner)
    if release and release[1] != wanted.split(".")[0]:
        return f"{nvcc} is CUDA {release[0]}, and torch was built with {wanted}"
    folders = [Path(CUDA_HOME, "include"), *header_folders()]
    for header in _LIBRARY_HEADERS:
        if not any((folder / header).is_file() for folder in folders):
            return f"{header} is neither in {CUDA_HOME} nor among torch's NVIDIA packages"
    return None


def header_folders() -> list[Path]:
    """Where to look after the toolkit: in `CPATH`, then in the NVIDIA packages that come with torch."""
    major = str(torch.version.cuda).split(".")[0]
    packages = (f"cu{major}", "cusparse", "cublas", "cusolver")  # one folder from CUDA 13, one each before
    shipped = [Path(place, "nvidia", package, "include") for place in sys.path for package in packages]
    own = [Path(folder) for folder in os.environ.get("CPATH", "").split(os.pathsep) if folder]
    return own + [folder for folder in shipped if folder.is_dir()]


def cuda_architectures() -> str:
    """What the CUDA ops would be compiled for, in torch's notation."""
    visible = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    found = ";".join(f"{major}.{minor}" for major, minor in sorted(visible))
    return os.environ.get("TORCH_CUDA_ARCH_LIST") or found or _ANY_RECENT_GPU


def build_variables(cuda: bool) -> dict[str, str]:
    """The environment in which mmcv's setup.py builds its ops with CUDA, or without."""
    if not cuda:
        return {"FORCE_CUDA": "0", "CUDA_VISIBLE_DEVICES": ""}
    return {
        "FORCE_CUDA": "1",
        "TORCH_CUDA_ARCH_LIST": cuda_architectures(),
        "CPATH": os.pathsep.join(map(str, header_folders())),
    }

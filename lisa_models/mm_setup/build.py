"""Building mmcv's source release for the installed torch. Nothing here changes the environment."""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from lisa_models.errors import InputError
from lisa_models.mm_setup.cuda import build_variables, cuda_architectures
from lisa_models.mm_setup.pip import Pip
from lisa_models.mm_setup.versions import SETUPTOOLS, STACK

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


def wheel_folder(cache: Path, cuda: bool) -> Path:
    """A wheel fits only the torch, Python, platform and GPUs that it was built for."""
    parts = [
        f"torch{torch.__version__}",
        sys.implementation.cache_tag,
        sysconfig.get_platform(),
        f"cuda{cuda_architectures()}" if cuda else "cpu",
    ]
    return cache / re.sub(r"[^\w.+-]", "_", "-".join(parts))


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


def build_wheel(folder: Path, cuda: bool, pip: Pip, report: Callable[[str], None]) -> Path:
    """Build the wheel into `folder`, where it appears whole or not at all."""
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

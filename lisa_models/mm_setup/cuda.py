"""Whether this machine can compile mmcv's CUDA ops, and for which GPUs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

# For a login node or an image build, where no GPU is visible. A later GPU's driver compiles the PTX.
_ANY_RECENT_GPU = "7.5+PTX"

# torch's own headers include these, and a slim toolkit leaves them out.
_LIBRARY_HEADERS = ("cusparse.h", "cublas_v2.h", "cusolverDn.h")


def cuda_obstacle() -> str | None:
    """Why the CUDA ops cannot be compiled, with the remedy, if they cannot."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if missing := _toolkit_obstacle(torch.version.cuda):
        return f"{missing}; install the CUDA {torch.version.cuda} toolkit or set CUDA_HOME"
    return None


def _toolkit_obstacle(wanted: str) -> str | None:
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

"""Builds the CPU kernel once per instruction set, and packs the configs. Metadata lives in setup.cfg."""

import platform
import shutil
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, LinkError

SOURCES = "lisa_models/ops/native/csrc"
INSTRUCTION_SETS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"]
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fno-wrapv",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fvisibility=hidden",
]


class BuildKernel(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            super().build_extension(ext)
        except (CompileError, LinkError):
            # Apple's compiler has no OpenMP, so build for one thread.
            ext.extra_compile_args.remove("-fopenmp")
            ext.extra_link_args.remove("-fopenmp")
            super().build_extension(ext)


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        # Not through the links in lisa_models/configs, which a clone on Windows lacks.
        for toolbox in ("timm", "mmseg", "mmdet"):
            packed = f"{self.build_lib}/lisa_models/configs/{toolbox}"
            shutil.rmtree(packed, ignore_errors=True)
            shutil.copytree(f"{toolbox}_configs", packed, ignore=shutil.ignore_patterns("__pycache__"))


setup(
    cmdclass={"build_ext": BuildKernel, "build_py": BuildWithConfigs},
    ext_modules=[
        Extension(
            f"lisa_models.ops.native._kernel_{name}",
            sources=[f"{SOURCES}/kernel.cpp"],
            depends=sorted(glob(f"{SOURCES}/*.h")),
            extra_compile_args=[*FLAGS, *flags, "-fopenmp"],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,  # loaded by ctypes, so it suits every Python
            optional=True,  # without a compiler, the install succeeds on the portable backend
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)

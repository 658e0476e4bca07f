"""The native agreement tests again, on the other instruction sets and under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lisa_models.ops.native import library

ROOT = Path(__file__).parents[2]
LEVELS = ["baseline", "avx2", "avx512"]
FILES = ["tests/ops/test_agreement.py", "tests/ops/landmark/test_agreement.py"]
AGREEMENT = ["-q", "-p", "no:cacheprovider", *FILES, "-k", "native"]


def run_agreement_tests(preparation, **environment):
    imports = "import sys, ctypes, pytest; from lisa_models.ops.native import library"
    program = f"{imports}; {preparation}; sys.exit(pytest.main({AGREEMENT}))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("level", LEVELS[: LEVELS.index(library.INSTRUCTION_SET)])
def test_lower_instruction_sets(level):
    capability = "default" if level == "baseline" else level
    run_agreement_tests(f"assert library.INSTRUCTION_SET == {level!r}", ATEN_CPU_CAPABILITY=capability)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_under_address_sanitizer(tmp_path):
    kernel, source = tmp_path / "kernel.so", ROOT / "lisa_models/ops/native/csrc/kernel.cpp"
    flags = ["-std=c++17", "-O1", "-march=native", "-fopenmp", "-fsanitize=address", "-fPIC", "-shared"]
    subprocess.run(["g++", *flags, source, "-o", kernel], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_agreement_tests(
        f"library.KERNEL = ctypes.CDLL({str(kernel)!r})",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )

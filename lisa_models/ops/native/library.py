"""Loading the build of the kernel that suits this processor."""

import ctypes
import importlib.util
import sys

import torch

from lisa_models.ops.lisa.operands import Weights

# PyTorch detects the processor, and lets ATEN_CPU_CAPABILITY lower its answer.
INSTRUCTION_SET = {"AVX512": "avx512", "AVX2": "avx2"}.get(
    torch.backends.cpu.get_cpu_capability(), "baseline"
)
# Only on AMD, which alone has SSE4a: its bf16 vectors multiply at twice fp32's rate, and Intel's no faster.
HAS_BF16_PRODUCTS = INSTRUCTION_SET == "avx512" and all(
    map(torch.cpu.get_capabilities().get, ("avx512_bf16", "sse4a"))
)
WEIGHTS = Weights._fields.index("alpha_logit")  # the kernel reads those that come before
_SIZES = "batch heads head_width height width prefix hops window conv_size conv_filters power"


class Problem(ctypes.Structure):
    """Mirrors csrc/problem.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (*_SIZES.split(), "threads", "is_bf16", "products")),
        *((name, ctypes.c_void_p) for name in ("qkv", "y", "norms", "state")),
        ("weights", ctypes.c_void_p * WEIGHTS),
        *((name, ctypes.c_void_p) for name in ("grad_y", "grad_qkv")),
        ("grads", ctypes.c_void_p * WEIGHTS),
    )


def _load() -> tuple[ctypes.CDLL | None, str | None]:
    spec = importlib.util.find_spec(f"{__package__}._kernel_{INSTRUCTION_SET}")
    if spec is None and sys.platform == "win32":
        return None, "its kernel needs GCC or Clang, so it is not built on Windows; use WSL for that"
    if spec is None:
        return None, "its kernel was not built; install a C++ compiler, then reinstall lisa-models"
    try:
        return ctypes.CDLL(spec.origin), None  # after torch, so that both share one OpenMP thread pool
    except OSError as error:
        return None, f"its kernel does not load ({error}); reinstall lisa-models on this machine"


KERNEL, UNAVAILABLE = _load()


def why_not_on(device: torch.device) -> str | None:
    return UNAVAILABLE if device.type == "cpu" else f"it runs on the CPU, not on {device.type}"


def multiplies_in_bf16(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and HAS_BF16_PRODUCTS


def describe() -> str:
    assert KERNEL is not None
    threads = f"{torch.get_num_threads()} thread(s)" if KERNEL.lisa_is_threaded() else "built without threads"
    return f"{INSTRUCTION_SET}{' with bf16 products' if HAS_BF16_PRODUCTS else ''}, {threads}"


def run(entry: str, problem: ctypes.Structure) -> None:
    assert KERNEL is not None
    if getattr(KERNEL, entry)(ctypes.byref(problem)):
        raise MemoryError("the native kernel ran out of memory; use a smaller batch, window or truncation")

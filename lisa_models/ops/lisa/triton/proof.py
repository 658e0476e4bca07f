"""The proof of the GPU kernels on the user's own card, and the verdicts that are kept of it."""

import contextlib
import functools
import hashlib
import importlib
import json
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from lisa_models.runtime.files import atomic_write

KERNELS = "LiSA's Triton kernels"
SOURCES = Path(__file__).parent  # a change here asks for a new proof
# Of the norm. Rounding accounts for a fifth of each or less, and a wrong border or stride for more than all.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}
SMALLEST_NORM = 0.05  # for gradients that are exactly zero

_verdicts: dict[tuple, str | None] = {}
_warned = threading.Event()
_one_at_a_time = threading.Lock()
_reports: list[dict[str, str | None]] = []  # one for each `afresh` block that is open


class DisagreementError(ArithmeticError):
    """A kernel ran, and gave other numbers than the portable backend."""


@torch.compiler.assume_constant_result
def failure(probe: Callable[..., None], device: torch.device, *case: object) -> str | None:
    """Why the kernels must not be trusted, or `None` once `probe(device, *case)` has passed on this card.

    The first failure warns. `torch.compile` calls this while it traces.

    Args:
        probe: raises if they fail; see `compare`. It draws its numbers from a generator of its own.
        case: all that the compiled code depends on, as constants with a stable `repr`. No image size.
    """
    key = (device, case, _modes())
    if key in _verdicts:
        return _verdicts[key]
    if _reports:
        _verdicts[key] = verdict = _prove(probe, device, case)
        _reports[-1][KERNELS] = _reports[-1].get(KERNELS) or verdict
        return verdict
    if _is_capturing(device):  # a probe waits for the card, and so does the tuning of a first call
        cause = "their first call is inside a CUDA graph's capture; run one step before capturing"
        _warn_once(device, cause)
        return cause
    with _one_at_a_time:
        if key not in _verdicts:
            try:
                _verdicts[key] = json.loads(_record(device, case).read_bytes())["failure"]
            except (OSError, RuntimeError, ValueError, LookupError, TypeError):  # no home, record or sense
                _verdicts[key] = _prove(probe, device, case)
    if (verdict := _verdicts[key]) is not None:
        _warn_once(device, verdict)
    return verdict


@contextlib.contextmanager
def afresh() -> Iterator[dict[str, str | None]]:
    """A block in which kernels are proved whatever is on record. Their verdicts are gathered, not warned of.

    Failures on record are dropped, so that other shapes get another chance too.
    """
    with contextlib.suppress(OSError, RuntimeError):
        for record in _folder().glob("*.json"):
            if b'"failure": null' not in record.read_bytes():
                record.unlink()
    _verdicts.clear()
    _reports.append({})
    try:
        yield _reports[-1]
    finally:
        _reports.pop()


def _prove(probe: Callable[..., None], device: torch.device, case: tuple) -> str | None:
    def run() -> None:
        with torch.autograd.set_multithreading_enabled(False):  # the card's own thread may be the caller
            probe(device, *case)

    # A new thread has none of the caller's modes: autocast, no_grad, checkpointing's hooks, a tracer.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(run).exception()
    verdict = None if error is None else _cause(error)
    # A wrong kernel, or one too big for this card, stays so. A full card or a missing compiler may pass.
    if error is None or isinstance(error, DisagreementError) or type(error).__name__ == "OutOfResources":
        with contextlib.suppress(OSError, RuntimeError):  # without a record, each process proves afresh
            record = _record(device, case)
            record.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(record, durable=False) as file:
                file.write(json.dumps({"case": repr(case), "failure": verdict}).encode())
    return verdict


def compare(
    kernel: Callable[..., Tensor],
    portable: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    device: torch.device,
    with_gradients: bool,
) -> None:
    """Raise unless `kernel(**inputs)` on `device` has the results of `portable(**inputs)`.

    `inputs` are on the CPU, where `portable` runs in fp64, beyond the reach of TF32 and of the card's faults.
    """
    exact = {name: x.double().requires_grad_(with_gradients) for name, x in inputs.items()}
    leaves = {name: x.detach().to(device).requires_grad_(with_gradients) for name, x in inputs.items()}
    expected, actual = portable(**exact), kernel(**leaves)
    tolerance = TOLERANCES[actual.dtype]
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        tolerance = max(tolerance, TOLERANCES[torch.float16])  # TF32 has fp16's precision

    def check(name: str, found: Tensor, truths: list[Tensor]) -> None:
        norm = max(SMALLEST_NORM, *(truth.norm().item() for truth in truths))
        error = (found.cpu() - truths[0]).norm().item() / norm if found.shape == truths[0].shape else math.inf
        if not error <= tolerance:
            raise DisagreementError(f"{name} differs from portable's by {error:.2g} of its norm")

    def gradients(y: Tensor, of: dict[str, Tensor], grad_y: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            y, list(of.values()), grad_y.to(y), retain_graph=True, materialize_grads=True
        )

    check("the output", actual.detach(), [expected.detach()])
    if not with_gradients:
        return
    # A gradient of one number can be near zero by chance, so its usual norm is taken from several draws.
    draws = torch.randn(4, *expected.shape, generator=torch.Generator().manual_seed(1)).to(actual.dtype)
    truths = zip(*(gradients(expected, exact, draw) for draw in draws), strict=True)
    for name, found, truth in zip(inputs, gradients(actual, leaves, draws[0]), truths, strict=True):
        check(f"the gradient of {name}", found, list(truth))


def _modes() -> tuple[str, bool]:
    """PyTorch's settings under which other code runs. Deterministic mode takes untimed candidates."""
    return torch.backends.cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _cause(error: BaseException) -> str:
    if isinstance(error, DisagreementError):
        return str(error)
    # Triton reports a source listing first, and the cause last.
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    cause = f"{type(error).__name__}: {lines[-1] if lines else 'no message'}"
    if isinstance(error, OSError):
        cause += " (Triton compiles into TRITON_CACHE_DIR; set that to a folder that you can write to)"
    return cause


def _warn_once(device: torch.device, cause: str) -> None:
    if not _warned.is_set():
        _warned.set()
        warnings.warn(
            f"{KERNELS} could not be proved on {device}: {cause}. The slower portable backend runs instead, "
            "with the same results. After `lisa doctor`, the proof is tried again.",
            RuntimeWarning,
            stacklevel=3,
        )


def _record(device: torch.device, case: tuple) -> Path:
    """A file for each verdict, so that ranks that start together cannot undo each other's work."""
    # With another cache Triton compiles and tunes again, which may fail or choose other code.
    binaries = os.environ.get("TRITON_CACHE_DIR"), os.environ.get("TRITON_HOME")
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(SOURCES.glob("*.py")))).hexdigest()
    facts = (case, _modes(), binaries, _card(device), _versions(), sources)
    return _folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lisa-models", "proofs")


def _card(device: torch.device) -> object:
    if device.type != "cuda":
        return device.type
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), interpreted


@functools.cache
def _versions() -> tuple[str | None, ...]:
    try:
        triton = importlib.import_module("triton").__version__  # its distribution goes by several names
    except ImportError:
        triton = None
    return str(torch.__version__), torch.version.cuda, triton

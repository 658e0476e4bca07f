"""The structured solver against the literal algorithm, in CPU time on one thread."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

from .model import MHLA
from .regressor import MHLARegressor

_TOKENS = 8
_BATCH = 10_000
_REPEAT_SECONDS = 1.0

Fit = Callable[[np.ndarray, np.ndarray], MHLA]


def literal_fit(X: np.ndarray, y: np.ndarray, *, normal_equations: bool = False) -> MHLA:
    """Algorithm 1 as printed, which shares no code with our solver and is also the tests' oracle.

    It regresses over all of W by an SVD, or faster and less accurately by the normal equations.
    Its design matrix takes 8 N d⁵ bytes.
    """
    (count, _, width), outputs = X.shape, y.shape[1]
    cubic = np.einsum("njk,nl->njkl", X.transpose(0, 2, 1) @ X, X[:, -1]).reshape(count, -1)
    blocks = np.zeros((count, outputs, outputs, width**3))
    for output in range(outputs):
        blocks[:, output, output] = cubic
    design = blocks.reshape(count * outputs, -1)

    if normal_equations:
        gram = design.T @ design
        gram[np.diag_indices_from(gram)] *= 1 + 1e-11  # columns (j, k) and (k, j) coincide
        weights = scipy.linalg.cho_solve(
            scipy.linalg.cho_factor(gram.T, overwrite_a=True), y.ravel() @ design
        )
    else:
        weights = np.linalg.lstsq(design, y.ravel(), rcond=None)[0]

    left, singular, right = np.linalg.svd(weights.reshape(outputs * width, -1), full_matrices=False)
    root = np.sqrt(singular)[:, None]
    return MHLA((root * left.T).reshape(-1, outputs, width), (root * right).reshape(-1, width, width))


METHODS: dict[str, Fit] = {
    "qr": lambda X, y: MHLARegressor().fit(X, y).model_,
    "gram": lambda X, y: MHLARegressor(solver="gram").fit(X, y).model_,
    "literal, normal equations": lambda X, y: literal_fit(X, y, normal_equations=True),
    "literal, SVD": literal_fit,
}


class Timing(NamedTuple):
    width: int
    samples: int
    method: str
    seconds: float
    error: float  # distance to the teacher, relative to its coefficients
    peak_mb: float | None = None
    times_qr: float = 1.0


def benchmark(full: bool) -> Iterator[Timing]:
    """`full` adds the literal algorithm's SVD at width 8, which takes longer than all the rest."""
    methods = list(METHODS)
    with threadpool_limits(1):
        yield stream(8, 1_000_000)  # first, while the process's peak memory is still its own
        yield from compare(4, 2048, methods)
        yield from compare(8, 1152, methods if full else methods[:3])
        yield from compare(16, 8704, methods[:2])


def compare(width: int, samples: int, methods: list[str]) -> Iterator[Timing]:
    """The median time of each method from the same sequences and labels to the heads."""
    rng = np.random.default_rng(0)
    teacher = MHLA.random(width, 2, seed=rng)
    X = rng.standard_normal((samples, _TOKENS, width))
    y = teacher.predict(X)
    seconds = {}
    for method in methods:
        times: list[float] = []
        while sum(times) < _REPEAT_SECONDS:
            started = time.process_time()
            model = METHODS[method](X, y)
            times.append(time.process_time() - started)
        seconds[method], error = float(np.median(times)), _relative_error(model, teacher)
        yield Timing(width, samples, method, seconds[method], error, times_qr=seconds[method] / seconds["qr"])


def stream(width: int, samples: int) -> Timing:
    """`partial_fit` on fresh batches. The time leaves out drawing them; the memory is the whole process's."""
    rng = np.random.default_rng(0)
    teacher, regressor, seconds = MHLA.random(width, 2, seed=rng), MHLARegressor(), 0.0
    for done in range(0, samples, _BATCH):
        X = rng.standard_normal((min(_BATCH, samples - done), _TOKENS, width))
        y = teacher.predict(X)
        started = time.process_time()
        regressor.partial_fit(X, y)
        seconds += time.process_time() - started
    error = _relative_error(regressor.model_, teacher)
    return Timing(width, regressor.n_samples_seen_, "qr, streamed", seconds, error, _peak_mb())


def _peak_mb() -> float | None:
    try:
        import resource
    except ImportError:  # Windows has none
        return None
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _relative_error(model: MHLA, teacher: MHLA) -> float:
    return model.distance(teacher) / float(np.linalg.norm(teacher.coefficients()))

"""Least squares on the cubic features, from a summary of the data whose size does not depend on N.

The paper's regression over W splits into one regression for each output, all with the same design F (N, ψ).
A summary keeps either the triangular factor or the Gram matrix of [F Y].
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack

from . import InputError
from ._data import HALF, Sequences, check_memory, chunks, feature_count
from ._features import feature_scales, features, multiplicity

_MAX_CANCELLATION = 1e4
_EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Spectrum:
    """The SVD U Σ Vᵀ of F[:, columns] / scales, cut at its numerical rank. Other columns of F are zero."""

    columns: np.ndarray
    scales: np.ndarray
    singular: np.ndarray  # Σ, descending
    directions: np.ndarray  # V, (columns, rank)
    labels: np.ndarray  # Uᵀ Y, (rank, outputs)
    threshold: float  # singular values up to this share of the largest were cut

    @property
    def rank(self) -> int:
        return len(self.singular)

    def shortest_solution(self, width: int) -> np.ndarray:
        """Of all least-squares coefficients, those with the smallest ‖W‖, as in the literal algorithm."""
        coefficients = np.zeros((self.labels.shape[1], feature_count(width)))
        if self.rank:
            # With p = weight · x, ‖W‖ is ‖x‖, and the data ask that Vᵀ (scales · p) = Σ⁻¹ Uᵀ Y.
            weight = np.sqrt(multiplicity(width)[self.columns])
            order = np.argsort(-self.scales)  # QR keeps small rows accurate only if they come last
            constraints = (self.directions * (self.scales * weight)[:, None])[order]
            basis, triangle, pivots = scipy.linalg.qr(constraints, mode="economic", pivoting=True)
            targets = self.labels / self.singular[:, None]
            x = basis @ scipy.linalg.solve_triangular(triangle, targets[pivots], trans="T")
            coefficients[:, self.columns[order]] = x.T * weight[order]
            # In very unequal units its terms cancel on the data. The shortest in their own units does not.
            unitless = (self.directions @ targets).T
            terms = coefficients[:, self.columns] * self.scales
            if np.abs(terms).max() > _MAX_CANCELLATION * np.abs(unitless).max():
                coefficients[:, self.columns] = unitless / self.scales
        return coefficients


class Summary(ABC):
    """What least squares and the certificate need to know about the samples seen so far.

    `columns` restricts F to the features that the caller knows to be the only non-zero ones.
    """

    apparent_epsilon = _EPSILON  # above `data_epsilon` if the data look cast from a narrower type

    def __init__(self, width: int, outputs: int, columns: np.ndarray | None = None) -> None:
        self.width = width
        self.columns = np.arange(feature_count(width)) if columns is None else columns
        self.size = len(self.columns)
        self.outputs = outputs
        self.count = 0
        self.data_epsilon = _EPSILON
        self._ridge = 0.0
        self._token_energy = np.zeros(width)  # Σ diag(S)
        self._last_energy = np.zeros(width)  # Σ z_n²
        self._upper = np.zeros((self.size + outputs, self.size + outputs), order="F")

    def add_sequences(self, sequences: Sequences, labels: np.ndarray | None = None) -> None:
        self.data_epsilon = max(self.data_epsilon, sequences.epsilon)
        if len(sequences):
            self.apparent_epsilon = max(self.apparent_epsilon, sequences.apparent_epsilon())
        with np.errstate(over="ignore", invalid="ignore"):
            for rows, statistics in sequences.statistics(feature_count(self.width)):
                self.add(*statistics, None if labels is None else labels[rows])
            # λ_min is of the sixth order in the input, so this is the range in which all results exist.
            sizes = np.sqrt(self._token_energy / max(self.count, 1))
            in_range = np.all((sizes == 0) | ((sizes > 1e-40) & (sizes < 1e40)))
        if not in_range or not np.isfinite(self._upper).all():
            raise InputError("the data are too large or too small for cubic features; rescale them towards 1")

    def add(self, moments: np.ndarray, last: np.ndarray, labels: np.ndarray | None) -> None:
        block = np.empty((len(last), len(self._upper)), order="F")
        if self.size == feature_count(self.width):
            features(moments, last, out=block[:, : self.size])
        else:
            block[:, : self.size] = features(moments, last)[:, self.columns]
        if labels is not None:
            block[:, self.size :] = labels.reshape(len(last), self.outputs)
        self._absorb(block)
        self.count += len(last)
        self._token_energy += np.einsum("njj->j", moments)
        self._last_energy += np.einsum("nl,nl->l", last, last)

    def coordinate_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """The root mean squares c_j = √(mean S[j, j]) and b_l = √(mean z_n[l]²)."""
        count = max(self.count, 1)
        return np.sqrt(self._token_energy / count), np.sqrt(self._last_energy / count)

    def solve(self, ridge: float = 0.0) -> np.ndarray:
        """The coefficients (outputs, ψ) that minimise the summed squared error plus ridge · ‖W‖²."""
        if ridge:
            return self._penalised(ridge).solve()
        # Only the certificate discounts the data's rounding: here, that could drop a real direction.
        scales = self._scales()
        factor = self._triangular_factor() if scales.all() else None
        if factor is not None:
            triangle, labels = factor
            if _condition_bound(triangle / scales) < 1 / self.threshold(_EPSILON):  # full rank, with no SVD
                coefficients = np.zeros((self.outputs, feature_count(self.width)))
                coefficients[:, self.columns] = lapack.dtrtrs(triangle, labels)[0].T
                return coefficients
        return self.spectrum(_EPSILON).shortest_solution(self.width)

    def spectrum(self, data_epsilon: float) -> Spectrum:
        scales, threshold = self._scales(), self.threshold(data_epsilon)
        used = np.flatnonzero((scales > 0) & self._upper[:, : self.size].any(axis=0))
        singular, directions, labels = self._decompose(used, scales[used])
        rank = np.count_nonzero(singular > threshold * singular.max(initial=0))
        directions = directions[:, :rank].copy()
        return Spectrum(
            self.columns[used], scales[used], singular[:rank], directions, labels[:rank], threshold
        )

    def _scales(self) -> np.ndarray:
        # Dividing columns by their own norms instead would inflate one that is only rounding noise.
        scales = feature_scales(*self.coordinate_scales())[self.columns]
        return np.hypot(scales, np.sqrt(self._ridge / max(self.count, 1)))

    def threshold(self, data_epsilon: float) -> float:
        """The share of σ_max up to which a singular value counts as zero."""
        if data_epsilon < HALF.eps:
            # Rounding the data moves F by a few ε ‖F‖_F ≤ ε √ψ σ_max, however many rows it has.
            return max(self._arithmetic_threshold(), 4 * self.size**0.5 * data_epsilon)
        # That worst case would fail ordinary float16 data. Errors that do not conspire stay below ε σ_max,
        # but the spacing of float16 stops shrinking at its smallest normal number.
        sizes = self.coordinate_scales()[1]
        coarsening = max(1.0, float(HALF.smallest_normal) / sizes.min(initial=np.inf, where=sizes > 0))
        return max(self._arithmetic_threshold(), 2 * data_epsilon * coarsening)

    def _arithmetic_threshold(self) -> float:
        return max(self.count, self.size) * _EPSILON

    def _penalised(self, ridge: float) -> Self:
        """The penalty as ψ further samples, each of which says that one coefficient is zero."""
        summary = copy.deepcopy(self)
        summary._ridge = ridge
        weights = np.sqrt(ridge / multiplicity(self.width)[self.columns])
        for rows in chunks(self.size, self.size):
            identity = np.eye(len(weights[rows]), len(self._upper), k=rows.start, order="F")
            summary._absorb(identity * weights[rows, None])
        return summary

    @abstractmethod
    def _absorb(self, block: np.ndarray) -> None:
        """Take in rows of [F Y], overwriting them."""

    @abstractmethod
    def _triangular_factor(self) -> tuple[np.ndarray, np.ndarray] | None:
        """R and Qᵀ Y, where F = Q R, if they can be had."""

    @abstractmethod
    def _decompose(self, used: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Σ, V and Uᵀ Y of F[:, used] / scales."""


class QRSummary(Summary):
    def _absorb(self, block: np.ndarray) -> None:
        panel = min(len(self._upper), int(np.clip(self.size // 8, 8, 32)))
        self._upper = lapack.dtpqrt(0, panel, self._upper, block, overwrite_a=True, overwrite_b=True)[0]

    def _triangular_factor(self) -> tuple[np.ndarray, np.ndarray]:
        return self._upper[: self.size, : self.size], self._upper[: self.size, self.size :]

    def _decompose(self, used: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        triangle, labels = self._triangular_factor()
        left, singular, right = np.linalg.svd(triangle[:, used] / scales, full_matrices=False)
        return singular, right.T, left.T @ labels


class GramSummary(Summary):
    def _absorb(self, block: np.ndarray) -> None:
        self._upper = blas.dsyrk(1.0, block, beta=1.0, c=self._upper, trans=1, overwrite_c=True)

    def _arithmetic_threshold(self) -> float:
        return super()._arithmetic_threshold() ** 0.5  # the same rule, applied to σ²

    def _triangular_factor(self) -> tuple[np.ndarray, np.ndarray] | None:
        triangle, failed = lapack.dpotrf(self._upper[: self.size, : self.size])
        if failed:
            return None
        return triangle, lapack.dtrtrs(triangle, self._upper[: self.size, self.size :], trans=1)[0]

    def _decompose(self, used: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        squares, directions = np.linalg.eigh(self._upper[np.ix_(used, used)] / np.outer(scales, scales), "U")
        positive = np.flatnonzero(squares > 0)[::-1]
        singular, directions = np.sqrt(squares[positive]), directions[:, positive]
        moments = self._upper[used, self.size :] / scales[:, None]
        return singular, directions, directions.T @ moments / singular[:, None]


def _condition_bound(triangle: np.ndarray) -> float:
    """‖R‖_F ‖R⁻¹‖_F, which is at least σ_max / σ_min."""
    inverse, singular = lapack.dtrtri(triangle)
    return np.inf if singular else lapack.dlange("F", triangle) * lapack.dlange("F", inverse)


SOLVERS: dict[str, type[QRSummary | GramSummary]] = {"qr": QRSummary, "gram": GramSummary}


def new_summary(solver: str, width: int, outputs: int, memory_limit_gb: float) -> Summary:
    if solver not in SOLVERS:
        raise InputError(f"solver is {solver!r}; choose 'qr' or 'gram'")
    remedy = "Check that sequences are (tokens, width), project the tokens to a smaller width"
    check_memory(width, outputs, memory_limit_gb, remedy)
    return SOLVERS[solver](width, outputs)

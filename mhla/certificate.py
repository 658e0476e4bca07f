"""Whether a set of inputs determines the function that fits them, and what follows if it does not."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from . import DEFAULT_MEMORY_LIMIT_GB, InputError
from ._data import HALF, NARROW_TYPES, Dataset, Sequences, feature_count
from ._features import feature_scales, features
from ._solver import Summary, new_summary
from .model import MHLA


class Counterexample(NamedTuple):
    """Two models that agree on all the certified inputs, and a sequence on which they differ."""

    first: MHLA
    second: MHLA
    sequence: np.ndarray


class Certificate:
    """The report of `certify`, about the second moment Λ of the features.

    Attributes:
        identifiable: Whether Λ has full rank, so that all exact fits are the same function.
        reason: The verdict in words.
        rank: The numerical rank of Λ.
        psi: The number of features, width² (width + 1) / 2.
        lambda_min: The smallest eigenvalue of Λ, in the data's units; 0 without full rank.
        condition_number: σ_max / σ_min of the features, free of units; infinite without full rank.
        threshold: The share of σ_max up to which a singular value counts as zero.
        n_samples: The number of sequences.
        width: The width of their tokens.
    """

    def __init__(self, summary: Summary) -> None:
        self._spectrum = spectrum = summary.spectrum(summary.data_epsilon)
        self._coordinate_scales = summary.coordinate_scales()
        self.width = summary.width
        self.n_samples = summary.count
        self.psi = feature_count(self.width)
        self.rank = spectrum.rank
        self.threshold = spectrum.threshold
        self.identifiable = self.rank == self.psi
        self.reason = self._explain(summary)
        self.lambda_min, self.condition_number = 0.0, float("inf")
        if self.identifiable:
            self.condition_number = float(spectrum.singular[0] / spectrum.singular[-1])
            # The top eigenvalue of Λ⁻¹ stays accurate in unequal units, where the bottom one of Λ does not.
            root = spectrum.directions / spectrum.singular / spectrum.scales[:, None]
            top = scipy.linalg.eigvalsh(root.T @ root, subset_by_index=[self.psi - 1, self.psi - 1])[0]
            self.lambda_min = float(1 / (top * self.n_samples))

    def _explain(self, summary: Summary) -> str:
        if self.identifiable:
            reason = "The features have full rank, so all exact fits are the same function."
            singular, narrow_type = self._spectrum.singular, NARROW_TYPES.get(summary.apparent_epsilon)
            narrow_rank = np.sum(singular > summary.threshold(summary.apparent_epsilon) * singular[0])
            if narrow_type and narrow_rank < self.psi:
                reason += (
                    f" But the values look cast from {narrow_type}, in which only {narrow_rank}"
                    f" of the {self.psi} dimensions stand out from rounding. Trust it only if they are exact."
                )
            return reason
        if self.n_samples < self.psi:
            return f"Too few samples: width {self.width} needs at least {self.psi}, not {self.n_samples}."
        token_scale, last_scale = self._coordinate_scales
        for scale, where in ((token_scale, "every token"), (last_scale, "every last token")):
            if not scale.all():
                return f"Coordinate {np.argmin(scale)} is zero in {where}."
        reason = f"The features span only {self.rank} of {self.psi} dimensions, so exact fits can differ."
        if summary.data_epsilon > np.finfo(float).eps:
            precision = "single" if summary.data_epsilon < HALF.eps else "half"
            reason += (
                f" That is judged in {precision} precision, where an outlier or a large mean can hide"
                " dimensions; if the values are exact, cast them to float64."
            )
        return reason

    def to_dict(self) -> dict[str, Any]:
        """The report in values that JSON can hold: an infinite condition number becomes None."""
        return {
            "identifiable": self.identifiable,
            "reason": self.reason,
            "rank": self.rank,
            "psi": self.psi,
            "lambda_min": self.lambda_min,
            "condition_number": self.condition_number if self.identifiable else None,
            "threshold": self.threshold,
            "n_samples": self.n_samples,
            "width": self.width,
        }

    def __repr__(self) -> str:
        return (
            f"Certificate(identifiable={self.identifiable}, rank={self.rank}, psi={self.psi}, "
            f"lambda_min={self.lambda_min:.3g}, condition_number={self.condition_number:.3g})"
        )

    def covers(self, X: Dataset) -> np.ndarray:
        """For each sequence, whether all exact fits to the certified inputs predict the same for it."""
        return np.isfinite(self._leverage(X))

    def error_bound(self, X: Dataset, mean_squared_gap: float) -> np.ndarray:
        """For each sequence Z, the bound √(e φᵀ Λ⁺ φ) on ‖f(Z) − g(Z)‖; infinite where Z is not covered.

        Args:
            mean_squared_gap: e, the mean of ‖f − g‖² over the certified inputs, for any two layers f and g.
                Between a fit and a noiseless teacher, this is the training loss.
        """
        if not 0 <= mean_squared_gap < np.inf:
            raise InputError(f"mean_squared_gap is {mean_squared_gap}; it must be a finite number, 0 or more")
        bound = self._leverage(X)
        bound[np.isfinite(bound)] *= np.sqrt(mean_squared_gap * self.n_samples)
        return bound

    def counterexample(self, model: MHLA | None = None) -> Counterexample | None:
        """Evidence that the inputs do not determine the function, or None if they do.

        The first model is `model`, by default one head with V = Q = I. The second adds heads to it.
        """
        model = MHLA(np.eye(self.width)[None], np.eye(self.width)[None]) if model is None else model
        if model.width != self.width:
            raise InputError(f"the model has width {model.width}, but the data have width {self.width}")
        if self.identifiable:
            return None
        token_scale, last_scale = (
            np.where(scale > 0, scale, scale.max() or 1.0) for scale in self._coordinate_scales
        )
        scales = feature_scales(token_scale, last_scale)
        probe, unseen = max(
            self._least_covered_probes(token_scale, last_scale, scales), key=lambda pair: pair[1] @ pair[1]
        )
        # Make the change as large as the model's own outputs, so that rounding cannot account for it.
        coefficients = model.coefficients()
        size = np.linalg.norm(coefficients * scales) or scales.max()
        change = np.zeros_like(coefficients)
        change[0] = size * unseen / np.linalg.norm(unseen)
        # As further heads, factorised without units: an SVD in unequal ones loses the small coefficients.
        extra = MHLA.from_coefficients(change)
        values, queries = extra.V / token_scale, extra.Q / np.outer(token_scale, last_scale)
        return Counterexample(model, MHLA(np.vstack([model.V, values]), np.vstack([model.Q, queries])), probe)

    def _least_covered_probes(
        self, token_scale: np.ndarray, last_scale: np.ndarray, scales: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each l, the probe [w, e_l] with the most of its scaled features outside the data's span.

        With w = 0, e_j or e_j + e_k the probes span all ψ dimensions, so one of them must stick out.
        """
        columns, directions = self._spectrum.columns, self._spectrum.directions
        unit = np.eye(self.width)
        j, k = np.triu_indices(self.width)
        firsts = np.vstack([np.zeros(self.width), np.maximum(unit[j], unit[k])]) * token_scale
        for last in unit * last_scale:
            probes = np.stack([firsts, np.broadcast_to(last, firsts.shape)], axis=1)
            unseen = features(probes.transpose(0, 2, 1) @ probes, probes[:, -1]) / scales
            unseen[:, columns] -= unseen[:, columns] @ directions @ directions.T
            best = np.linalg.norm(unseen, axis=1).argmax()
            yield probes[best], unseen[best]

    def _leverage(self, X: Dataset) -> np.ndarray:
        """The least ‖a‖ with φ = Σ a_i φ_i over the certified inputs; infinite if there is no such a."""
        spectrum = self._spectrum
        sequences = Sequences(X, self.width)
        result = np.empty(len(sequences))
        threshold = max(spectrum.threshold, sequences.epsilon)
        for rows, statistics in sequences.statistics(self.psi):
            design = features(*statistics)
            scaled = design[:, spectrum.columns] / spectrum.scales
            inside = scaled @ spectrum.directions
            leverage = np.linalg.norm(inside / spectrum.singular, axis=1)
            outside = np.linalg.norm(scaled - inside @ spectrum.directions.T, axis=1)
            # Each φ_i may stick out of the computed span by what the rank decision discarded.
            slack = 10 * threshold * spectrum.singular.max(initial=0) * leverage
            covered = outside <= np.minimum(slack, threshold**0.5 * np.linalg.norm(scaled, axis=1))
            covered &= np.count_nonzero(design, axis=1) == np.count_nonzero(scaled, axis=1)
            result[rows] = np.where(covered | self.identifiable, leverage, np.inf)
        return result


def certify(
    X: Dataset, *, solver: str = "qr", memory_limit_gb: float = DEFAULT_MEMORY_LIMIT_GB
) -> Certificate:
    """Check whether the inputs `X` determine the layer that labels them (the paper's Algorithm 2).

    The verdict needs no labels, and does not depend on the units of any coordinate.
    The arguments are those of `MHLARegressor`.
    """
    sequences = Sequences(X)
    summary = new_summary(solver, sequences.width, 0, memory_limit_gb)
    summary.add_sequences(sequences)
    return Certificate(summary)

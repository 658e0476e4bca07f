"""One layer of multi-head linear attention."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from . import InputError
from ._data import (
    Dataset,
    Sequences,
    check_sequence,
    feature_count,
    prefix_statistics,
    real_array,
    require_finite,
)
from ._features import coefficients_to_weights, heads_to_weights, weights_to_coefficients, weights_to_heads
from ._files import read_arrays, replacing

if TYPE_CHECKING:
    from .nn import LinearAttention

_FORMAT_VERSION = 1

_ROUND = 40  # iterations between checks on progress
_MAX_ROUNDS = 50
_STALLED = 0.95  # the search ends with the first round that keeps this share of the error


class MHLA:
    """f(Z) = Σ_h V_h S Q_h z_n, where z_n is the last token and S = Σ_i z_i z_iᵀ includes it.

    Args:
        V: The value matrices, (heads, outputs, width).
        Q: The fused key and query matrices, (heads, width, width).
    """

    def __init__(self, V: ArrayLike, Q: ArrayLike) -> None:
        self.V = real_array(V, "V").astype(np.float64, order="C")
        self.Q = real_array(Q, "Q").astype(np.float64, order="C")
        if self.V.ndim != 3 or self.V.size == 0 or self.Q.shape != (self.heads, self.width, self.width):
            raise InputError(
                f"V has shape {self.V.shape} and Q has shape {self.Q.shape}; "
                "they must be (heads, outputs, width) and (heads, width, width), with no size of 0"
            )
        require_finite(self.V, "V")
        require_finite(self.Q, "Q")

    @classmethod
    def random(
        cls,
        width: int,
        heads: int = 1,
        outputs: int | None = None,
        *,
        seed: int | np.random.Generator | None = None,
    ) -> "MHLA":
        """Gaussian weights of variance 1 / width. `outputs` defaults to the width."""
        rng = np.random.default_rng(seed)
        V = rng.standard_normal((heads, width if outputs is None else outputs, width))
        return cls(V / np.sqrt(width), rng.standard_normal((heads, width, width)) / np.sqrt(width))

    @classmethod
    def from_coefficients(cls, coefficients: ArrayLike) -> "MHLA":
        """A model of at most width² heads with the given function coefficients, (outputs, ψ)."""
        p = real_array(coefficients, "coefficients")
        width = int(np.cbrt(2 * p.shape[1] - 1)) if p.ndim == 2 and p.size else 0
        if not width or feature_count(width) != p.shape[1]:
            raise InputError(
                f"coefficients has shape {p.shape}; it must be (outputs, d²(d+1)/2) for a width d"
            )
        require_finite(p, "coefficients")
        return cls(*weights_to_heads(coefficients_to_weights(p, width)))

    @property
    def heads(self) -> int:
        return self.V.shape[0]

    @property
    def outputs(self) -> int:
        return self.V.shape[1]

    @property
    def width(self) -> int:
        return self.V.shape[2]

    def __repr__(self) -> str:
        return f"MHLA(width={self.width}, heads={self.heads}, outputs={self.outputs})"

    def __call__(self, sequence: ArrayLike) -> np.ndarray:
        """The output, (outputs,), at the last token of one (tokens, width) sequence."""
        return self.predict([check_sequence(sequence, "sequence", self.width)])[0]

    def predict(self, X: Dataset) -> np.ndarray:
        """The output at the last token of each sequence, (N, outputs)."""
        sequences = Sequences(X, self.width)
        result = np.empty((len(sequences), self.outputs))
        for rows, statistics in sequences.statistics(self._work_per_row):
            result[rows] = self._attend(*statistics)
        return result

    def predict_prefixes(self, X: Dataset) -> np.ndarray | list[np.ndarray]:
        """The causal output at every token: (N, tokens, outputs) for an array, and a list for a list."""
        sequences = Sequences(X, self.width)
        results = [
            np.concatenate([self._attend(*part) for _, part in prefix_statistics(tokens, self._work_per_row)])
            for tokens in sequences.items
        ]
        if isinstance(sequences.items, list):
            return results
        return np.reshape(results, (len(sequences), sequences.longest, self.outputs))

    def generate(self, prompt: ArrayLike, max_tokens: int, *, rounded: bool = False) -> np.ndarray:
        """Append each output to the sequence as its next token, and return the new tokens.

        A zero token could only be followed by more of them, so it ends the generation and is left out.
        `rounded` rounds each output to integers first, which keeps small errors from building up.
        """
        if self.outputs != self.width:
            raise InputError(f"to generate, outputs must equal width, but this is {self!r}")
        if max_tokens < 0:
            raise InputError(f"max_tokens is {max_tokens}; it must be 0 or more")
        tokens = check_sequence(prompt, "prompt", self.width).astype(np.float64)
        moments, token = tokens.T @ tokens, tokens[-1]
        generated: list[np.ndarray] = []
        with np.errstate(over="ignore", invalid="ignore"):
            while len(generated) < max_tokens:
                token = self._attend(moments[None], token[None])[0]
                token = np.rint(token) if rounded else token
                if not np.isfinite(token).all():
                    raise OverflowError(f"generated token {len(generated)} overflowed; scale the prompt down")
                if not token.any():
                    break
                generated.append(token)
                moments += np.outer(token, token)
        return np.reshape(generated, (-1, self.width))

    def coefficients(self) -> np.ndarray:
        """The paper's p, (outputs, ψ). Two models agree on every input exactly when theirs are equal.

        Column ((j, k), l), for j ≤ k in row-major order, multiplies S[j, k] · z_n[l].
        """
        return weights_to_coefficients(heads_to_weights(self.V, self.Q))

    def distance(self, other: "MHLA") -> float:
        """The Frobenius distance between the two models' coefficients."""
        if (self.width, self.outputs) != (other.width, other.outputs):
            raise InputError(f"cannot compare {self!r} with {other!r}; width and outputs must match")
        return float(np.linalg.norm(self.coefficients() - other.coefficients()))

    def compress(
        self, *, tolerance: float = 1e-9, max_heads: int | None = None, scales: ArrayLike | None = None
    ) -> "MHLA":
        """The same function with as few heads as a local search finds, or this model if it finds no fewer.

        Args:
            tolerance: How far the coefficients may move, relative to their norm.
            max_heads: The largest number of heads to try. The default is twice the width.
            scales: Each input coordinate's typical size. Give it where their units differ: a large
                coordinate has small coefficients, which the tolerance would otherwise overlook.
        """
        if not 0 < tolerance < 1:
            raise InputError(f"tolerance is {tolerance}; it must lie between 0 and 1")
        units = np.ones(self.width) if scales is None else real_array(scales, "scales").astype(float)
        if units.shape != (self.width,) or not np.all((units > 0) & (units < np.inf)):
            raise InputError(f"scales is {units}; it must be {self.width} positive numbers")
        pairs = np.outer(units, units)
        target = MHLA(self.V * units, self.Q * pairs).coefficients()
        symmetric = coefficients_to_weights(target, self.width)
        max_heads = 2 * self.width if max_heads is None else max_heads
        for heads in range(1, min(max_heads, self.heads - 1, self.width * min(self.width, self.outputs)) + 1):
            V, Q = _search_heads(symmetric, heads)
            if np.linalg.norm(MHLA(V, Q).coefficients() - target) <= tolerance * np.linalg.norm(target):
                return MHLA(V / units, Q / pairs)
        return self

    def to_torch(self) -> "LinearAttention":
        """A trainable copy, in float64."""
        import torch

        from .nn import LinearAttention

        return LinearAttention(torch.tensor(self.V), torch.tensor(self.Q))

    @classmethod
    def from_torch(cls, module: "LinearAttention") -> "MHLA":
        return cls(module.V.detach().cpu().double().numpy(), module.Q.detach().cpu().double().numpy())

    def save(self, path: str | os.PathLike) -> None:
        """Write an `.npz` archive of `V`, `Q` and `format_version`."""
        self._save(path, {})

    def _save(self, path: str | os.PathLike, extras: dict[str, Any]) -> None:
        with replacing(path) as file:
            np.savez(file, format_version=_FORMAT_VERSION, V=self.V, Q=self.Q, **extras)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "MHLA":
        version = read_arrays(path, "format_version")[0].tolist()
        if version != _FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this release reads version {_FORMAT_VERSION}; "
                "upgrade lisa-models"
            )
        return cls(*read_arrays(path, "V", "Q"))

    @property
    def _work_per_row(self) -> int:
        return self.heads * max(self.width, self.outputs)

    def _attend(self, moments: np.ndarray, last: np.ndarray) -> np.ndarray:
        queries = (last @ self.Q.reshape(-1, self.width).T).reshape(-1, self.heads, self.width)
        retrieved = queries @ moments  # S is symmetric
        return (retrieved.transpose(1, 0, 2) @ self.V.transpose(0, 2, 1)).sum(axis=0)


def _search_heads(symmetric: np.ndarray, heads: int) -> tuple[np.ndarray, np.ndarray]:
    """V and Q with this many heads, as near as a local search comes to the function of these weights.

    A function fixes only the part of W that is symmetric in (j, k), and the number of heads is the rank of W.
    So we alternate between the nearest matrix of low rank and the nearest one with the right symmetric part.
    """
    free = previous = np.zeros_like(symmetric)  # the antisymmetric part of W
    error = error_before_round = np.inf
    run = 0
    for _ in range(_MAX_ROUNDS):
        for _ in range(_ROUND):
            # Nesterov's momentum, restarted whenever the error rises.
            V, Q = _truncate(symmetric + free + run / (run + 3) * (free - previous), heads)
            low_rank = heads_to_weights(V, Q)
            previous, free = free, (low_rank - low_rank.swapaxes(1, 2)) / 2
            error, last_error = float(np.linalg.norm(low_rank - free - symmetric)), error
            run = run + 1 if error < last_error else 0
        if error >= _STALLED * error_before_round:
            break
        error_before_round = error
    return V, Q


def _truncate(weights: np.ndarray, heads: int) -> tuple[np.ndarray, np.ndarray]:
    outputs, width = weights.shape[:2]
    left, singular, right = scipy.linalg.svd(weights.reshape(outputs * width, -1), full_matrices=False)
    root = np.sqrt(singular[:heads, None])
    V, Q = root * left.T[:heads], root * right[:heads]
    return V.reshape(heads, outputs, width), Q.reshape(heads, width, width)

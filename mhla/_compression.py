"""The search for a model with few heads among all those that compute one function.

A function fixes only the part of W that is symmetric in (j, k), and the number of heads is the rank of W.
So we alternate between the nearest matrix of low rank and the nearest one with the right symmetric part.
"""

import numpy as np
import scipy.linalg

from ._features import coefficients_to_weights, heads_to_weights, weights_to_coefficients

_ROUND = 40  # iterations between checks on progress
_MAX_ROUNDS = 50
_STALLED = 0.95  # the search ends with the first round that keeps this share of the error


def fewest_heads(
    coefficients: np.ndarray, width: int, max_heads: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """V and Q for the first head count that comes within `tolerance`. None proves nothing."""
    symmetric = coefficients_to_weights(coefficients, width)
    for heads in range(1, min(max_heads, width * width, len(coefficients) * width) + 1):
        V, Q = _search(symmetric, heads)
        error = np.linalg.norm(weights_to_coefficients(heads_to_weights(V, Q)) - coefficients)
        if error <= tolerance * np.linalg.norm(coefficients):
            return V, Q
    return None


def _search(symmetric: np.ndarray, heads: int) -> tuple[np.ndarray, np.ndarray]:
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

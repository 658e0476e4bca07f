"""The cubic features in which a layer is linear, and the maps between its three descriptions.

heads         V (H, outputs, d) and Q (H, d, d)
weights       W[a, j, k, l] = Σ_h V[h, a, j] Q[h, k, l]
coefficients  p (outputs, ψ), indexed by the pair j ≤ k in row-major order, then by l
"""

from functools import cache

import numpy as np
import scipy.linalg

from ._data import feature_count

_pairs = cache(np.triu_indices)  # of a width: every j ≤ k


def multiplicity(width: int) -> np.ndarray:
    """How many entries of W add up to each coefficient: 1 where j = k, and 2 elsewhere."""
    j, k = _pairs(width)
    return np.repeat(np.where(j == k, 1.0, 2.0), width)


def features(moments: np.ndarray, last: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """φ (N, ψ) from S = Σ z zᵀ (N, d, d) and the last tokens (N, d). It is column-major, as `out` must be."""
    count, width = last.shape
    upper = np.ascontiguousarray(moments.transpose(1, 2, 0)[_pairs(width)])
    if out is None:
        out = np.empty((count, feature_count(width)), np.result_type(moments, last), order="F")
    np.multiply(upper[:, None], np.ascontiguousarray(last.T), out=out.T.reshape(len(upper), width, count))
    return out


def feature_scales(token_scale: np.ndarray, last_scale: np.ndarray) -> np.ndarray:
    """The size c_j c_k b_l that each feature inherits from the units of its three coordinates."""
    j, k = _pairs(len(token_scale))
    return np.outer(token_scale[j] * token_scale[k], last_scale).ravel()


def heads_to_weights(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.tensordot(values, queries, axes=(0, 0))


def weights_to_coefficients(weights: np.ndarray) -> np.ndarray:
    outputs, width = weights.shape[:2]
    j, k = _pairs(width)
    return (weights[:, j, k] + weights[:, k, j]).reshape(outputs, -1) * (multiplicity(width) / 2)


def coefficients_to_weights(coefficients: np.ndarray, width: int) -> np.ndarray:
    """The W of least norm with these coefficients, which is the one symmetric in (j, k)."""
    outputs = len(coefficients)
    j, k = _pairs(width)
    weights = np.empty((outputs, width, width, width))
    weights[:, j, k] = weights[:, k, j] = (coefficients / multiplicity(width)).reshape(outputs, -1, width)
    return weights


def weights_to_heads(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Step 3 of Algorithm 1: one head for each non-zero singular value of W."""
    outputs, width = weights.shape[:2]
    matrix = weights.reshape(outputs * width, width * width)
    # Coordinates in unequal units spread W over many decades, and an SVD would lose its small entries.
    row_scale = _largest_entries(matrix, axis=1)
    column_scale = _largest_entries(matrix / row_scale, axis=0)
    left, singular, right = scipy.linalg.svd(matrix / row_scale / column_scale, full_matrices=False)
    heads = max(1, np.count_nonzero(singular > singular[0] * len(singular) * np.finfo(float).eps))
    root = np.sqrt(singular[:heads, None])
    values = root * (left * row_scale).T[:heads]
    queries = root * (right * column_scale)[:heads]
    return values.reshape(heads, outputs, width), queries.reshape(heads, width, width)


def _largest_entries(matrix: np.ndarray, axis: int) -> np.ndarray:
    largest = np.abs(matrix).max(axis=axis, keepdims=True)
    return np.where(largest > 0, largest, 1.0)

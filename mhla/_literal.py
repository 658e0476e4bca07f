"""Algorithm 1 as printed: the oracle of the tests and the baseline of the benchmark.

It shares no code with the structured solver. Its design matrix takes 8 N d⁵ bytes.
"""

import numpy as np
import scipy.linalg

from .model import MHLA


def literal_fit(X: np.ndarray, y: np.ndarray, *, normal_equations: bool = False) -> MHLA:
    """Regress over all of W by an SVD, or faster and less accurately by the normal equations."""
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

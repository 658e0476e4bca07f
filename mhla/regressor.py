"""The paper's Algorithm 1 as a scikit-learn estimator."""

import copy
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from . import DEFAULT_MEMORY_LIMIT_GB, InputError
from ._data import Dataset, Sequences, check_labels
from ._solver import Summary, new_summary
from .certificate import Certificate
from .model import MHLA


class MHLARegressor(RegressorMixin, BaseEstimator):
    """Finds the layer, with any number of heads, whose last-token squared error is the smallest.

    `X` is an (N, tokens, width) array or a list of (tokens, width) sequences; `y` is (N,) or (N, outputs).
    Where several layers fit equally well, the one with the smallest combined weights W is returned.

    Args:
        solver: "qr", or "gram", which is faster but squares the condition number.
        ridge: The weight of ‖W‖² beside the sum (not the mean) of squared errors.
        memory_limit_gb: A width whose solver would need more than this is refused.

    Attributes:
        model_: The fitted `MHLA`, with at most width² heads.
        n_samples_seen_: The number of sequences behind it.
    """

    model_: MHLA
    n_samples_seen_: int
    _summary: Summary
    _flat_labels: bool

    def __init__(
        self, *, solver: str = "qr", ridge: float = 0.0, memory_limit_gb: float = DEFAULT_MEMORY_LIMIT_GB
    ) -> None:
        self.solver = solver
        self.ridge = ridge
        self.memory_limit_gb = memory_limit_gb

    def fit(self, X: Dataset, y: ArrayLike) -> Self:
        return self._learn(X, y, None)

    def partial_fit(self, X: Dataset, y: ArrayLike) -> Self:
        """Add samples. The result is that of one `fit` on all of them; a refused batch changes nothing."""
        return self._learn(X, y, copy.deepcopy(getattr(self, "_summary", None)))

    def predict(self, X: Dataset) -> np.ndarray:
        check_is_fitted(self)
        outputs = self.model_.predict(X)
        return outputs[:, 0] if self._flat_labels else outputs

    def certify(self) -> Certificate:
        """The certificate of all the sequences seen so far, without another pass over them."""
        check_is_fitted(self)
        return Certificate(self._summary)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.target_tags.multi_output = True
        return tags

    def _learn(self, X: Dataset, y: ArrayLike, summary: Summary | None) -> Self:
        if not (isinstance(self.ridge, Real) and 0 <= self.ridge < np.inf):
            raise InputError(f"ridge is {self.ridge!r}; it must be a finite number, 0 or more")
        sequences = Sequences(X, summary.width if summary else None)
        if not len(sequences):
            raise InputError("X holds no sequences; pass at least one")
        labels = check_labels(y, len(sequences))
        outputs = labels[0].size
        summary = summary or new_summary(self.solver, sequences.width, outputs, self.memory_limit_gb)
        if outputs != summary.outputs:
            raise InputError(f"y[0] has length {outputs}, but earlier labels had length {summary.outputs}")
        summary.add_sequences(sequences, labels)
        self.model_ = MHLA.from_coefficients(summary.solve(self.ridge))
        self.n_samples_seen_ = summary.count
        self._summary = summary
        self._flat_labels = labels.ndim == 1
        return self

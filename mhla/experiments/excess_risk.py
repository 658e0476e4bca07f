"""Theorem 2.2: does the excess risk fall as 1 / N, even when no layer can produce the labels?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

from .._data import feature_count
from ..model import MHLA
from ..regressor import MHLARegressor
from ._runner import Row, column, group, plot_rows, select


@dataclass(frozen=True)
class Settings:
    widths: tuple[int, ...]
    samples_per_feature: tuple[int, ...]
    reference_factor: int = 16  # how many times more samples stand in for the population
    tokens: int = 8
    noise: float = 1.0
    test_samples: int = 20_000
    seeds: int = 5


SIZES = {
    "quick": Settings((2, 3), (4, 16, 64), test_samples=2000, seeds=1),
    "default": Settings((2, 4, 8), (2, 4, 8, 16, 32, 64, 128)),
    "paper": Settings((2, 4, 8, 12), (2, 4, 8, 16, 32, 64, 128, 256, 512), seeds=10),  # the paper has no plot
}
LABELS = ("linear teacher with noise", "softmax teacher")
_BATCH = 20_000


def softmax_attention(teacher: MHLA, X: np.ndarray) -> np.ndarray:
    """The teacher's first head with a softmax, which no linear layer computes."""
    weights = softmax(np.einsum("ntj,nj->nt", X, X[:, -1] @ teacher.Q[0].T), axis=1)
    return np.einsum("nt,ntj->nj", weights, X) @ teacher.V[0].T


def count(settings: Settings) -> int:
    return len(LABELS) * len(settings.widths) * len(settings.samples_per_feature)


def run(settings: Settings, seed: int, kept: Sequence[Row] = ()) -> Iterator[Row]:
    for width in settings.widths:
        for labels in LABELS:
            done = len(select(kept, width=width, labels=labels))
            if done < len(settings.samples_per_feature):  # each fit goes on from the one before
                curve = _learning_curve(width, labels, settings, np.random.default_rng([seed, width]))
                yield from islice(curve, done, None)


def _learning_curve(width: int, labels: str, settings: Settings, rng: np.random.Generator) -> Iterator[Row]:
    teacher, noisy = MHLA.random(width, seed=rng), labels == LABELS[0]
    sizes = [factor * feature_count(width) for factor in settings.samples_per_feature]

    def feed(regressor: MHLARegressor, total: int) -> MHLA:
        while missing := total - getattr(regressor, "n_samples_seen_", 0):
            X = rng.standard_normal((min(missing, _BATCH), settings.tokens, width))
            y = teacher.predict(X) if noisy else softmax_attention(teacher, X)
            regressor.partial_fit(X, rng.normal(y, settings.noise) if noisy else y)
        return regressor.model_

    best = teacher if noisy else feed(MHLARegressor(), settings.reference_factor * sizes[-1])
    X_test = rng.standard_normal((settings.test_samples, settings.tokens, width))
    best_outputs = best.predict(X_test)
    regressor = MHLARegressor()
    for samples in sizes:
        # The best layer's residual is orthogonal to the features, so R(f) − R(best) = E ‖f − best‖².
        gaps = feed(regressor, samples).predict(X_test) - best_outputs
        excess = float(np.mean(np.sum(gaps**2, axis=1)))
        yield {
            "labels": labels,
            "width": width,
            "samples": samples,
            "excess_risk": excess,
            "asymptote": settings.noise**2 * width * feature_count(width) / samples if noisy else None,
        }


def summarise(rows: list[Row]) -> list[Row]:
    table = []
    for (labels, width), part in group(rows, "labels", "width").items():
        samples, excess = column(part, "samples"), column(part, "excess_risk")
        late = samples >= np.median(samples)
        table.append(
            {
                "labels": labels,
                "width": width,
                "samples": int(samples.max()),
                "excess_risk": float(np.median(excess[samples == samples.max()])),
                "slope": float(np.polyfit(np.log(samples), np.log(excess), 1)[0]),
                "late_slope": float(np.polyfit(np.log(samples[late]), np.log(excess[late]), 1)[0]),
            }
        )
    return sorted(table, key=lambda row: row["labels"])


def draw(figure: Figure, rows: list[Row]) -> None:
    for axes, (labels, panel) in zip(figure.subplots(1, 2), group(rows, "labels").items(), strict=True):
        for index, (width, part) in enumerate(group(panel, "width").items()):
            plot_rows(axes, part, "samples", "excess_risk", label=f"d = {width}")
            if labels == LABELS[0]:
                dotted = {"color": "grey", "linestyle": ":", "marker": ""}
                plot_rows(axes, part, "samples", "asymptote", label=None if index else "σ² d ψ / N", **dotted)
        axes.set(title=labels, xlabel="samples N", ylabel="excess risk", xscale="log", yscale="log")
        axes.legend()

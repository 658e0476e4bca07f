"""Figure 2: does a larger certificate mean that a fit is closer to the teacher?

A sequence is four key-value pairs and a query. Gaussian tables are identifiable and orthogonal ones are not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._features import features
from ..certificate import certify
from ..model import MHLA
from ..regressor import MHLARegressor
from ._runner import Row, column, group, medians, select
from ._training import Descent, one_thread, training_device, warmup_cosine


@dataclass(frozen=True)
class Settings:
    samples: int
    adam_steps: int
    gaussian_shares: tuple[float, ...] = (0.0, 0.005, 0.01, 0.02, 0.03, 0.04, 0.05)
    descent_steps: int = 5000
    label_noise: float = 0.1
    heads: tuple[int, ...] = (1, 2, 4, 8)
    batch: int = 1024
    rate: float = 0.01
    seeds: int = 3


SIZES = {
    "quick": Settings(
        1024, adam_steps=5, gaussian_shares=(0.0, 0.05), descent_steps=20, heads=(1, 2), seeds=1
    ),
    "default": Settings(2**14, adam_steps=3200),
    "paper": Settings(2**14, adam_steps=9600),
}
_CONVEX_SOLVERS = ("exact", "exact, noisy labels", "gradient descent on p")
KEY_SIZE = 4
_KEYS, _VALUES = np.diag(np.repeat([1.0, 0.0], KEY_SIZE)), np.diag(np.repeat([0.0, 1.0], KEY_SIZE))
TEACHER = MHLA(V=_VALUES[None], Q=_KEYS[None])


def draw_tables(samples: int, gaussian_share: float, rng: np.random.Generator) -> np.ndarray:
    """(samples, 5, 8): tokens (key, value), then (one of the keys, noise)."""
    tables = rng.standard_normal((samples, 2, KEY_SIZE, KEY_SIZE))
    gaussian = round(samples * gaussian_share)
    orthogonal, triangle = np.linalg.qr(tables[gaussian:])
    tables[gaussian:] = orthogonal * np.sign(np.diagonal(triangle, axis1=-2, axis2=-1))[..., None, :]  # Haar
    keys, values = tables[:, 0], tables[:, 1]
    query = keys[np.arange(samples), rng.integers(KEY_SIZE, size=samples)]
    last = np.hstack([query, rng.standard_normal((samples, KEY_SIZE))])
    return np.concatenate([np.concatenate([keys, values], axis=2), last[:, None]], axis=1)


def count(settings: Settings) -> int:
    return len(_CONVEX_SOLVERS) * len(settings.gaussian_shares) + 2 * len(settings.heads)


def run(settings: Settings, seed: int, kept: Sequence[Row] = ()) -> Iterator[Row]:
    for mixture, share in enumerate(settings.gaussian_shares):
        trials: list[tuple[str, int | None]] = [(solver, None) for solver in _CONVEX_SOLVERS]
        if share in (settings.gaussian_shares[0], settings.gaussian_shares[-1]):
            trials += [("Adam", heads) for heads in settings.heads]
        if len(select(kept, gaussian_share=share)) == len(trials):
            continue
        X = draw_tables(settings.samples, share, np.random.default_rng([seed, mixture]))
        y = TEACHER.predict(X)  # the paper's printed label leaves out the last token's attention to itself
        certificate = certify(X)
        for number, (solver, heads) in enumerate(trials, start=1):
            if select(kept, solver=solver, heads=heads, gaussian_share=share):
                continue
            rng = np.random.default_rng([seed, mixture, number])
            if heads:
                model = _train_heads(X, y, heads, settings, rng)
            elif solver == "gradient descent on p":
                model = _descend_coefficients(X, y, settings.descent_steps, rng)
            else:
                labels = y if solver == "exact" else rng.normal(y, settings.label_noise)
                model = MHLARegressor().fit(X, labels).model_
            yield {
                "solver": solver,
                "heads": heads,
                "gaussian_share": share,
                "rank": certificate.rank,
                "lambda_min": certificate.lambda_min,
                "distance": model.distance(TEACHER),
                "train_loss": float(np.mean(np.sum((model.predict(X) - y) ** 2, axis=1))),
                "device": training_device() if heads else "cpu",
            }


def _descend_coefficients(X: np.ndarray, y: np.ndarray, steps: int, rng: np.random.Generator) -> MHLA:
    """Full-batch descent on the convex problem, with step 1 / λ_max, from a random start."""
    design = features(X.transpose(0, 2, 1) @ X, X[:, -1])
    gram, target = design.T @ design, y.T @ design
    step = 1 / np.linalg.eigvalsh(gram)[-1]
    coefficients = rng.standard_normal(target.shape) / len(gram) ** 0.5
    for _ in range(steps):
        coefficients -= step * (coefficients @ gram - target)
    return MHLA.from_coefficients(coefficients)


@one_thread()
def _train_heads(
    X: np.ndarray, y: np.ndarray, heads: int, settings: Settings, rng: np.random.Generator
) -> MHLA:
    device = training_device()
    student = MHLA.random(TEACHER.width, heads, seed=rng).to_torch().float().to(device)
    tokens, labels = (torch.from_numpy(array).float().to(device) for array in (X, y))
    moments, last = tokens.mT @ tokens, tokens[:, -1].contiguous()
    descent = Descent(student, settings.rate, warmup_cosine(settings.adam_steps))
    for _ in range(settings.adam_steps):
        batch = torch.from_numpy(rng.integers(len(X), size=settings.batch)).to(device)
        outputs = student.attend(moments.index_select(0, batch), last.index_select(0, batch))
        descent.step(torch.nn.functional.mse_loss(outputs, labels.index_select(0, batch)))
    return MHLA.from_torch(student)


def summarise(rows: list[Row]) -> list[Row]:
    table = medians(
        rows, ["solver", "heads", "gaussian_share"], ["rank", "lambda_min", "distance", "train_loss"]
    )
    return sorted(table, key=lambda row: row["solver"])


def draw(figure: Figure, rows: list[Row]) -> None:
    convex, distance, loss = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    for solver, part in group([row for row in rows if row["solver"] != "Adam"], "solver").items():
        points = medians(part, ["gaussian_share"], ["lambda_min", "distance"])
        convex.plot(column(points, "lambda_min"), column(points, "distance"), marker="o", label=solver)
    convex.set(title="(a) The convex problem", xlabel="λ_min", ylabel="distance to the teacher")
    convex.legend()

    trained = [row for row in rows if row["solver"] == "Adam"]
    _draw_seeds(distance, trained, "distance")
    _draw_seeds(loss, trained, "train_loss")
    distance.set(title="(b) Adam, each seed", ylabel="distance to the teacher")
    loss.set(title="The same runs' loss", ylabel="training loss")
    figure.legend(*distance.get_legend_handles_labels(), loc="outside lower right", ncols=2)


def _draw_seeds(axes: Axes, rows: list[Row], value: str) -> None:
    for side, part in enumerate(group(rows, "gaussian_share").values()):
        label = f"λ_min = {np.median(column(part, 'lambda_min')):.2g}"
        x = np.log2(column(part, "heads")) + 0.24 * side - 0.12
        axes.scatter(x, column(part, value), marker="xo"[side], color=f"C{3 + side}", alpha=0.8, label=label)
    heads = np.unique(column(rows, "heads"))
    axes.set_xticks(np.log2(heads), map(str, heads))
    axes.set(xlabel="heads", yscale="log")

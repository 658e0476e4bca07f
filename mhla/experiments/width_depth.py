"""Figure 1: do more heads or more layers help gradient descent to fit a one-head teacher?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

from .._data import prefix_statistics
from .._solver import QRSummary
from ..model import MHLA
from ..nn import LinearAttention
from ._runner import Row, column, group, medians, plot_band, select
from ._training import Descent, one_thread, training_device, warmup_cosine


@dataclass(frozen=True)
class Settings:
    widths_and_samples: tuple[tuple[int, int], ...]
    tokens: int
    epochs: int
    batch: int = 64
    rate: float = 0.01
    seeds: int = 3


SIZES = {
    "quick": Settings(((2, 64), (4, 64)), tokens=6, epochs=3, seeds=1),
    "default": Settings(((2, 512), (4, 1024)), tokens=20, epochs=125),
    "paper": Settings(((2, 512), (4, 2048)), tokens=100, epochs=500),
}
STUDENTS = [  # kind, heads, layers
    *(("linear", heads, 1) for heads in (1, 2, 4, 8, 16)),
    *(("linear", 1, layers) for layers in (2, 4)),
    *(("softmax", heads, layers) for heads, layers in ((1, 1), (2, 1), (1, 2))),
]
_EVALUATIONS = 25


class LinearStack(nn.Module):
    """Hidden layers are residual: without that, four cubic layers have degree 81 and output only zeros."""

    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.scale = 1 / (heads * width**0.5)  # heads are averaged, and scores divided by √d
        self.hidden = nn.ModuleList(
            LinearAttention(*_random_heads(width, heads, width)) for _ in range(layers - 1)
        )
        self.last = LinearAttention(*_random_heads(width, heads, 1))

    def forward(self, x: Tensor) -> Tensor:
        """What the layers' own `forward` gives, several times faster at these tiny widths.

        Coordinates come first, (width, batch, tokens), so that every operation runs over long rows.
        """
        z = x.permute(2, 0, 1).contiguous()
        for layer in self.hidden:
            assert isinstance(layer, LinearAttention)
            retrieved = (_prefix_moments(z) * torch.tensordot(layer.Q, z, 1)[:, None]).sum(dim=2)
            z = z + torch.tensordot(self.scale * layer.V.transpose(0, 1), retrieved, 2)
        weights = self.scale * torch.tensordot(self.last.V[:, 0], self.last.Q, ([0], [0]))  # sums the heads
        return (_prefix_moments(z) * torch.tensordot(weights, z, 1)).sum(dim=(0, 1))[..., None]


def _prefix_moments(z: Tensor) -> Tensor:
    return (z[:, None] * z).cumsum(dim=-1)


class SoftmaxBlock(nn.Module):
    """Causal softmax attention with heads of full width, a residual, a layer norm and a residual MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.V, self.Q = map(nn.Parameter, _random_heads(width, heads, width))
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        keys = x[:, None].expand(-1, len(self.Q), -1, -1)
        mixed = functional.scaled_dot_product_attention(
            keys @ self.Q.mT, keys, keys @ self.V.mT, is_causal=True
        )
        x = self.norm(x + mixed.mean(dim=1))
        return x + self.mlp(x)


def _random_heads(width: int, heads: int, outputs: int) -> tuple[Tensor, Tensor]:
    return torch.randn(heads, outputs, width) / width**0.5, torch.randn(heads, width, width) / width**0.5


def build_student(kind: str, width: int, heads: int, layers: int) -> nn.Module:
    if kind == "linear":
        return LinearStack(width, heads, layers)
    return nn.Sequential(*(SoftmaxBlock(width, heads) for _ in range(layers)), nn.Linear(width, 1))


def count(settings: Settings) -> int:
    return len(settings.widths_and_samples) * (len(STUDENTS) + 1)


def run(settings: Settings, seed: int, kept: Sequence[Row] = ()) -> Iterator[Row]:
    for width, samples in settings.widths_and_samples:
        torch.manual_seed(seed)
        teacher = LinearStack(width, 1, 1).double().requires_grad_(False)
        X, X_test = torch.randn(2, samples, settings.tokens, width) / settings.tokens**0.5
        y, y_test = teacher(X.double()).float(), teacher(X_test.double()).float()
        label_power = y_test.square().mean().item()

        for kind, heads, layers in [*STUDENTS, ("convex", width, 1)]:
            if select(kept, width=width, model=kind, heads=heads, layers=layers):
                continue
            if kind == "convex":
                model = _fit_every_prefix(X.numpy(), y.numpy())
                errors = model.predict_prefixes(X_test.numpy()) - y_test.numpy()
                curve = dict.fromkeys([0, settings.epochs], float(np.mean(errors**2)))
            else:
                trial = np.random.SeedSequence([seed, width, STUDENTS.index((kind, heads, layers))])
                torch.manual_seed(int(trial.generate_state(1)[0]))
                curve = _train(build_student(kind, width, heads, layers), X, y, X_test, y_test, settings)
            yield {
                "width": width,
                "model": kind,
                "heads": heads,
                "layers": layers,
                "test_mse": curve[settings.epochs],
                "relative_mse": curve[settings.epochs] / label_power,
                "epochs": list(curve),
                "curve": list(curve.values()),
                "device": "cpu" if kind == "convex" else training_device(),
            }


def _fit_every_prefix(X: np.ndarray, y: np.ndarray) -> MHLA:
    summary = QRSummary(X.shape[2], outputs=1)
    for tokens, labels in zip(X, y, strict=True):
        for rows, statistics in prefix_statistics(tokens, summary.size):
            summary.add(*statistics, labels[rows])
    return MHLA.from_coefficients(summary.solve())


@one_thread()
def _train(
    student: nn.Module, X: Tensor, y: Tensor, X_test: Tensor, y_test: Tensor, settings: Settings
) -> dict[int, float]:
    """The test error at evenly spaced epochs."""
    device = training_device()
    student = student.to(device)
    X, y, X_test, y_test = (tensor.to(device) for tensor in (X, y, X_test, y_test))
    descent = Descent(student, settings.rate, warmup_cosine(settings.epochs * (len(X) // settings.batch)))
    curve = {}
    for epoch in range(settings.epochs + 1):
        if epoch:
            for batch in torch.randperm(len(X)).to(device).split(settings.batch):
                descent.step(functional.mse_loss(student(X[batch]), y[batch]))
        if epoch % max(1, settings.epochs // _EVALUATIONS) == 0 or epoch == settings.epochs:
            with torch.no_grad():
                curve[epoch] = functional.mse_loss(student(X_test), y_test).item()
    return curve


def summarise(rows: list[Row]) -> list[Row]:
    return medians(rows, ["width", "model", "heads", "layers"], ["test_mse", "relative_mse"])


def draw(figure: Figure, rows: list[Row]) -> None:
    panels = group(rows, "width")
    for axes, width in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        for (kind, heads, layers), runs in group(panels[width], "model", "heads", "layers").items():
            style = {"label": f"{kind}, m={heads}, n={layers}", "linestyle": "-" if layers == 1 else "--"}
            if kind == "softmax":
                style["linestyle"] = ":"
            elif kind == "convex":
                style = {"label": "Algorithm 1", "color": "black", "linestyle": "-."}
            plot_band(axes, runs[0]["epochs"], column(runs, "curve"), **style)
        axes.set(title=f"d = {width}", xlabel="epoch", yscale="log")
    figure.axes[0].set_ylabel("test mean squared error")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", title="m heads, n layers")

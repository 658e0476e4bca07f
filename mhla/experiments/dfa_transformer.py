"""Figure 4: how much data does a softmax Transformer need to execute a DFA that is given in its prompt?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from ._rows import Row, group
from ._training import Descent


@dataclass(frozen=True)
class Settings:
    base: tuple[int, int, int]  # states, letters, length
    sweeps: tuple[tuple[int, ...], ...]  # the values of each, with the other two at the base
    samples: tuple[int, ...]
    steps: int | None = None  # or else
    epochs: int = 100
    layers: int = 2
    heads: int = 4
    width: int = 32
    rate: float = 5e-3
    batch: int = 32
    test_samples: int = 512
    seeds: int = 1


SIZES = {
    "quick": Settings((2, 2, 2), ((2,), (2,), (1, 2)), (16,), steps=3, test_samples=32),
    "default": Settings((2, 2, 4), ((2, 3), (2, 3), (2, 4, 6)), (16, 64, 256, 1024, 4096), steps=1000),
    "paper": Settings(
        (4, 4, 4),
        ((2, 4, 8, 16),) * 3,
        (*(2**power for power in range(4, 13)), 6144, 8192, 12290, 16384, 20480, 32768, 65536),
        layers=4,
        heads=16,
        width=2048,
        rate=2.5e-4,
    ),
}
AXES = ("states", "letters", "length")
TARGET_ACCURACY = 0.99
OPEN, CLOSE, BAR, FIRST_STATE = range(4)
_GROUP = 5  # the tokens of "( state letter next )"
_STEPS_BETWEEN_TESTS = 100
_MEMORISED_LOSS = 2e-3


def draw_sequences(count: int, states: int, letters: int, length: int, rng: np.random.Generator) -> Tensor:
    """Every transition of a random DFA, a bar, a random word, a bar, and the transitions that it takes."""
    tables = rng.integers(states, size=(count, states, letters))
    words = rng.integers(letters, size=(count, length))
    first_letter, each = FIRST_STATE + states, np.arange(count)

    def transition(state: np.ndarray | int, letter: np.ndarray | int) -> list:
        return [
            OPEN,
            FIRST_STATE + state,
            first_letter + letter,
            FIRST_STATE + tables[each, state, letter],
            CLOSE,
        ]

    columns = [token for pair in np.ndindex(states, letters) for token in transition(*pair)]
    columns += [BAR, *(first_letter + words.T), BAR]
    state = np.zeros(count, dtype=int)
    for letter in words.T:
        columns += transition(state, letter)
        state = tables[each, state, letter]
    return torch.from_numpy(np.stack(np.broadcast_arrays(*columns), axis=1))


def _tasks(settings: Settings) -> dict[tuple[int, ...], list[str]]:
    """Each distinct (states, letters, length), with the sweeps that it belongs to."""
    tasks: dict[tuple[int, ...], list[str]] = {}
    for axis, values in enumerate(settings.sweeps):
        for value in values:
            tasks.setdefault((*settings.base[:axis], value, *settings.base[axis + 1 :]), []).append(
                AXES[axis]
            )
    return tasks


def count(settings: Settings) -> int:
    return len(_tasks(settings))


def run(settings: Settings, seed: int) -> Iterator[Row]:
    for (states, letters, length), sweeps in _tasks(settings).items():
        rng = np.random.default_rng([seed, states, letters, length])
        test = draw_sequences(settings.test_samples, states, letters, length, rng)
        attempts = []
        for samples in settings.samples:
            train = draw_sequences(samples, states, letters, length, rng)
            torch.manual_seed(seed)
            attempts.append(_attempt(train, test, FIRST_STATE + states + letters, _GROUP * length, settings))
            if attempts[-1]["reached"]:
                break
        task = {"states": states, "letters": letters, "length": length}
        yield task | attempts[-1] | {"sweeps": sweeps, "attempts": attempts}


def _attempt(train: Tensor, test: Tensor, vocabulary: int, history: int, settings: Settings) -> Row:
    """Train until the target is reached, the training set is memorised, or the steps run out."""
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=settings.width,
        intermediate_size=2 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        max_position_embeddings=train.shape[1],
        use_cache=False,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: torch.nn.Module = LlamaForCausalLM(config)
    model, train, test = model.to(device), train.to(device), test.to(device)
    steps = settings.steps or settings.epochs * math.ceil(len(train) / settings.batch)
    descent = Descent(
        model,
        settings.rate,
        lambda step: min(1, (step + 1) / 50, (steps - step) / (0.3 * steps)),
        clip=1.0,
        betas=(0.9, 0.98),
        weight_decay=0.01,
    )

    def logits(sequences: Tensor) -> Tensor:
        return model(sequences[:, :-1], logits_to_keep=history).logits

    losses = []
    for step in range(1, steps + 1):
        batch = train[torch.randperm(len(train))[: settings.batch]]
        loss = torch.nn.functional.cross_entropy(logits(batch).flatten(0, 1), batch[:, -history:].flatten())
        descent.step(loss)
        losses.append(loss.item())
        if step % _STEPS_BETWEEN_TESTS == 0 or step == steps:
            with torch.no_grad():
                predicted = torch.cat(
                    [logits(part).argmax(dim=-1) for part in test.split(4 * settings.batch)]
                )
            correct = (predicted == test[:, -history:]).double()
            train_loss = float(np.mean(losses[-_STEPS_BETWEEN_TESTS:]))
            if correct.mean() >= TARGET_ACCURACY or train_loss < _MEMORISED_LOSS:
                break

    seen = set(map(tuple, train.tolist()))
    return {
        "samples": len(train),
        "reached": correct.mean().item() >= TARGET_ACCURACY,
        "token_accuracy": correct.mean().item(),
        "state_accuracy": correct[:, 3::_GROUP].mean().item(),  # the only tokens that need the table
        "test_seen": float(np.mean([tuple(sequence) in seen for sequence in test.tolist()])),
        "steps": step,
        "train_loss": train_loss,
    }


def summarise(rows: list[Row]) -> list[Row]:
    shown = ("seed", *AXES, "samples", "reached", "token_accuracy", "state_accuracy", "test_seen")
    return [{name: row[name] for name in shown} for row in rows]


def draw(figure: Figure, rows: list[Row]) -> None:
    for axes, name in zip(figure.subplots(1, len(AXES), sharey=True), AXES, strict=True):
        sweep = sorted((row for row in rows if name in row["sweeps"]), key=lambda row: row[name])
        for part in group(sweep, "seed").values():
            needed = [row["samples"] * row["length"] if row["reached"] else np.nan for row in part]
            axes.plot([row[name] for row in part], needed, marker="o", color="C0", alpha=0.8)
        if missed := [(row[name], row["samples"] * row["length"]) for row in sweep if not row["reached"]]:
            axes.scatter(*zip(*missed, strict=True), marker="^", color="C3", label="99% not reached")
            axes.legend()
        fixed = ", ".join(f"{other} = {sweep[0][other]}" for other in AXES if other != name)
        axes.set(title=fixed, xlabel=name, xticks=sorted({row[name] for row in sweep}))
        axes.set_yscale("log", base=2)
    figure.axes[0].set_ylabel("examples × length for 99% token accuracy")

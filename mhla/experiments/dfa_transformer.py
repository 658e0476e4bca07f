"""Figure 4: how much data does a softmax Transformer need to execute a DFA that is given in its prompt?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from transformers import LlamaConfig, LlamaForCausalLM

from ._runner import Row, column, group, select
from ._training import Descent, training_device

AXES = ("states", "letters", "length")
_STEPS_BETWEEN_TESTS = 100
_MEMORISED_LOSS = 2e-3

OPEN, CLOSE, BAR, FIRST_STATE = range(4)


@dataclass(frozen=True)
class Task:
    """A transition is the tokens "state letter next", with or without the paper's parentheses around them."""

    states: int
    letters: int
    length: int
    parentheses: bool

    @property
    def vocabulary(self) -> int:
        return FIRST_STATE + self.states + self.letters

    @property
    def history(self) -> int:
        """How many tokens, at the end of a sequence, are to be predicted."""
        return self.length * (5 if self.parentheses else 3)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Every transition of a random DFA, a bar, a random word, a bar, and the transitions taken."""
        tables = rng.integers(self.states, size=(count, self.states, self.letters))
        words = rng.integers(self.letters, size=(count, self.length))
        first_letter, each = FIRST_STATE + self.states, np.arange(count)

        def transition(state: np.ndarray | int, letter: np.ndarray | int) -> list:
            tokens = [FIRST_STATE + state, first_letter + letter, FIRST_STATE + tables[each, state, letter]]
            return [OPEN, *tokens, CLOSE] if self.parentheses else tokens

        columns = [token for pair in np.ndindex(self.states, self.letters) for token in transition(*pair)]
        columns += [BAR, *(first_letter + words.T), BAR]
        state = np.zeros(count, dtype=int)
        for letter in words.T:
            columns += transition(state, letter)
            state = tables[each, state, letter]
        return np.stack(np.broadcast_arrays(*columns), axis=1)

    def split(self, train_count: int, test_count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Independent draws to train on, and distinct test sequences of which none is among them.

        The test set takes at most a quarter of all possible sequences.
        """
        possible = self.states ** (self.states * self.letters) * self.letters**self.length
        test_count = min(test_count, possible // 4)
        test: dict[bytes, np.ndarray] = {}
        while missing := test_count - len(test):
            test |= {sequence.tobytes(): sequence for sequence in self.draw(missing, rng)}
        train: list[np.ndarray] = []
        while missing := train_count - len(train):
            train += [sequence for sequence in self.draw(missing, rng) if sequence.tobytes() not in test]
        return np.array(train), np.array(list(test.values()))

    def needs_table(self, sequences: np.ndarray) -> np.ndarray:
        """The next state of each transition's first use. Later ones can be copied from the history."""
        steps = sequences[:, -self.history :].reshape(len(sequences), self.length, -1)
        first = int(self.parentheses)
        pairs = steps[..., first] * self.vocabulary + steps[..., first + 1]
        needed = np.zeros(steps.shape, dtype=bool)
        needed[..., first + 2] = ~np.tril(pairs[:, :, None] == pairs[:, None], -1).any(axis=2)
        return needed.reshape(len(sequences), -1)


def _ladder(first: int, last: int, attempts: int) -> tuple[int, ...]:
    """As many sizes, in equal ratios, as bisection tells apart in that many attempts."""
    return tuple(round(size) for size in np.geomspace(first, last, 2**attempts - 1))


@dataclass(frozen=True)
class Settings:
    base: tuple[int, int, int]  # states, letters, length
    sweeps: tuple[tuple[int, ...], ...]  # the values of each, with the other two at the base
    samples: tuple[int, ...]
    steps: int | None = None  # or else
    epochs: int = 100
    parentheses: bool = False  # they tell the model nothing, and make a sequence half as long again
    score: str = "table_accuracy"
    target: float = 0.95
    layers: int = 2
    heads: int = 4
    width: int = 32
    rate: float = 5e-3
    batch: int = 32
    test_samples: int = 512
    seeds: int = 3


SIZES = {
    "quick": Settings((2, 2, 2), ((2,), (2,), (1, 2)), _ladder(16, 32, 2), steps=3, seeds=1),
    "default": Settings((3, 2, 4), ((2, 3, 4, 5), (2, 3, 4, 5), (2, 4, 6, 8)), _ladder(48, 12288, 4), 5000),
    "paper": Settings(
        (4, 4, 4),
        ((2, 4, 8, 16),) * 3,
        _ladder(16, 65536, 5),
        parentheses=True,
        score="token_accuracy",
        target=0.99,
        layers=4,
        heads=16,
        width=2048,
        rate=2.5e-4,
    ),
}


def _tasks(settings: Settings) -> dict[tuple[int, ...], list[str]]:
    """Each distinct (states, letters, length), with the sweeps that it belongs to."""
    tasks: dict[tuple[int, ...], list[str]] = {}
    for axis, values in enumerate(settings.sweeps):
        for value in values:
            task = (*settings.base[:axis], value, *settings.base[axis + 1 :])
            tasks.setdefault(task, []).append(AXES[axis])
    return tasks


def count(settings: Settings) -> int:
    return len(_tasks(settings)) * len(settings.samples).bit_length()


def run(settings: Settings, seed: int, kept: Sequence[Row] = ()) -> Iterator[Row]:
    """One row for each attempt of a bisection, which ends on a size that works above one that does not."""
    for (states, letters, length), sweeps in _tasks(settings).items():
        task = Task(states, letters, length, settings.parentheses)
        rng = np.random.default_rng([seed, states, letters, length])
        pool, test = task.split(max(settings.samples), settings.test_samples, rng)
        low, high = 0, len(settings.samples)
        while low < high:
            middle = (low + high) // 2
            samples = settings.samples[middle]
            trial = {"states": states, "letters": letters, "length": length, "samples": samples}
            if earlier := select(kept, **trial):
                row = earlier[0]
            else:
                torch.manual_seed(seed)
                row = trial | _attempt(task, pool[:samples], test, settings) | {"sweeps": sweeps}
                yield row
            low, high = (low, middle) if row["outcome"] == "reached" else (middle + 1, high)


def _attempt(task: Task, train: np.ndarray, test: np.ndarray, settings: Settings) -> Row:
    """Train until the target is reached, the training set is memorised, or the steps run out."""
    config = LlamaConfig(
        vocab_size=task.vocabulary,
        hidden_size=settings.width,
        intermediate_size=2 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        max_position_embeddings=train.shape[1],
        use_cache=False,
    )
    device = training_device()
    model: torch.nn.Module = LlamaForCausalLM(config)
    model.to(device)
    steps = settings.steps or settings.epochs * math.ceil(len(train) / settings.batch)
    descent = Descent(
        model,
        settings.rate,
        lambda step: min(1, (step + 1) / 50, (steps - step) / (0.3 * steps)),
        clip=1.0,
        betas=(0.9, 0.98),
        weight_decay=0.01,
    )

    def logits(sequences: torch.Tensor) -> torch.Tensor:
        return model(sequences[:, :-1].to(device), logits_to_keep=task.history).logits

    @torch.no_grad()
    def scores() -> dict[str, float]:
        parts = torch.from_numpy(test).split(4 * settings.batch)
        predicted = torch.cat([logits(part).argmax(dim=-1) for part in parts]).cpu().numpy()
        correct = predicted == test[:, -task.history :]
        return {
            "token_accuracy": float(correct.mean()),
            "table_accuracy": float(correct[task.needs_table(test)].mean()),
        }

    losses, outcome = [], "out of steps"
    for step in range(1, steps + 1):
        batch = torch.from_numpy(train)[torch.randperm(len(train))[: settings.batch]].to(device)
        loss = torch.nn.functional.cross_entropy(logits(batch).mT, batch[:, -task.history :])
        descent.step(loss)
        losses.append(loss.item())
        if step % _STEPS_BETWEEN_TESTS == 0 or step == steps:
            accuracy, train_loss = scores(), float(np.mean(losses[-_STEPS_BETWEEN_TESTS:]))
            reached = accuracy[settings.score] >= settings.target
            if reached or train_loss < _MEMORISED_LOSS:
                outcome = "reached" if reached else "memorised"
                break
    return {"outcome": outcome, **accuracy, "steps": step, "train_loss": train_loss, "device": device}


def _least_sufficient(attempts: list[Row]) -> Row:
    """The attempt that reached the target on the least data, or else the one that had the most."""
    ordered = sorted(attempts, key=lambda row: row["samples"])
    return (select(ordered, outcome="reached") or ordered[-1:])[0]


def summarise(rows: list[Row]) -> list[Row]:
    shown = (*AXES, "seed", "samples", "outcome", "token_accuracy", "table_accuracy")
    searches = group(rows, *AXES, "seed")
    return [{name: _least_sufficient(searches[key])[name] for name in shown} for key in sorted(searches)]


def draw(figure: Figure, rows: list[Row]) -> None:
    figure.set_figheight(6)
    panels = figure.subplots(2, len(AXES), sharey="row")
    for (need, accuracy), name in zip(panels.T, AXES, strict=True):
        sweep = sorted((row for row in rows if name in row["sweeps"]), key=lambda row: row[name])
        values, medians = [], []
        for index, (value, attempts) in enumerate(group(sweep, name).items()):
            ends = [_least_sufficient(part) for part in group(attempts, "seed").values()]
            reached, cost = column(ends, "outcome") == "reached", column(ends, "samples") * ends[0]["length"]
            x = value + 0.06 * (np.arange(len(ends)) - (len(ends) - 1) / 2)  # seeds often tie
            need.scatter(x[reached], cost[reached], color=f"C{index}", zorder=2)
            need.scatter(x[~reached], cost[~reached], color=f"C{index}", marker="^", facecolor="none")
            values.append(value)
            medians.append(np.median(np.where(reached, cost, np.inf)))
            accuracy.scatter(column(attempts, "samples"), column(attempts, "table_accuracy"), 14, label=value)
        need.plot(values, medians, color="grey", zorder=1)
        fixed = ", ".join(f"{other} = {sweep[0][other]}" for other in AXES if other != name)
        need.set(title=fixed, xlabel=name, xticks=values, yscale="log")
        accuracy.set(xlabel="examples", xscale="log")
        for axis in (need.yaxis, accuracy.xaxis):  # over one decade, the default labels collide
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter(EngFormatter(sep=""))
            axis.set_minor_formatter(NullFormatter())
        accuracy.legend(title=name, loc="lower right")
    panels[0, 0].set_ylabel("examples × length needed\n(△: target missed)")
    panels[1, 0].set_ylabel("test accuracy where the table\nis needed, each attempt")

"""Lemma C.5: learn a universal machine from computation histories, then run programs that it never saw.

One-hot histories cannot pass the certificate, because most of their features are always zero. The fit leaves
those out, and the per-input test says on which runs every exact fit must be right.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from .._data import Sequences, feature_count
from .._features import features
from .._solver import GramSummary
from ..certificate import Certificate
from ..machines import DFA, Rule, TuringMachine, UniversalDFA, UniversalTuringMachine
from ..model import MHLA
from ._runner import Row, group, medians, plot_rows, select


@dataclass(frozen=True)
class Settings:
    dfa: tuple[int, int, int]  # states, letters, length
    turing: tuple[int, int, int]  # states, symbols, cells
    training_runs: tuple[int, ...]
    test_runs: int
    max_tokens: int = 32  # eight steps of a Turing machine
    seeds: int = 2


SIZES = {
    "quick": Settings((2, 2, 1), (1, 2, 2), (3, 100), test_runs=4, max_tokens=8, seeds=1),
    "default": Settings((3, 2, 4), (2, 2, 3), (10, 30, 100, 300, 1000), test_runs=100),
    "paper": Settings((4, 2, 4), (2, 2, 4), (10, 30, 100, 300, 1000, 3000), test_runs=200, seeds=5),  # ours
}
TASKS = ("DFA", "Turing machine")


class History(NamedTuple):
    program: tuple  # the transition table alone
    prompt: np.ndarray
    outputs: np.ndarray  # the generated tokens, then the zero token if the run ended

    def prefixes(self) -> list[np.ndarray]:
        """The input behind each of `outputs`."""
        tokens = np.vstack([self.prompt, self.outputs])
        return [tokens[:end] for end in range(len(self.prompt), len(tokens))]


def random_histories(task: str, settings: Settings, rng: np.random.Generator) -> Iterator[History]:
    layer = UniversalDFA(*settings.dfa) if task == "DFA" else UniversalTuringMachine(*settings.turing)
    while True:
        if isinstance(layer, UniversalDFA):
            dfa = DFA(rng.integers(layer.states, size=(layer.states, layer.letters)))
            program = tuple(dfa.table.flat)
            prompt = layer.prompt(dfa, rng.integers(layer.letters, size=layer.length).tolist())
        else:
            machine = _random_machine(layer.states, layer.symbols, rng)
            program = tuple(machine.rules.items())
            tape = rng.integers(layer.symbols, size=layer.cells).tolist()
            prompt = layer.prompt(machine, tape, start=int(rng.integers(layer.cells)))
        tokens = [*islice(layer.generate(prompt), settings.max_tokens), np.zeros(layer.width)]
        yield History(program, prompt, np.array(tokens[: settings.max_tokens]))


def _random_machine(states: int, symbols: int, rng: np.random.Generator) -> TuringMachine:
    """Uniform over all tables, with a missing rule as one more choice."""
    choices = [Rule(write, move, to) for write, to in np.ndindex(symbols, states) for move in (-1, 1)]
    picks = rng.integers(len(choices) + 1, size=(states, symbols))
    rules = {pair: choices[pick] for pair, pick in np.ndenumerate(picks) if pick < len(choices)}
    return TuringMachine(states, symbols, rules)


def learn(histories: list[History]) -> tuple[MHLA, Certificate]:
    """Algorithm 1 on every (prefix, next token) pair, over the features that are ever non-zero."""
    sequences = Sequences([prefix for history in histories for prefix in history.prefixes()])
    width = sequences.width
    # Tokens are non-negative, so a feature is ever non-zero exactly if its sum is.
    totals = sum(np.tensordot(last, moments, (0, 0)) for _, (moments, last) in sequences.statistics(0))
    columns = np.flatnonzero(features(np.asarray(totals), np.eye(width)).sum(axis=0))
    summary = GramSummary(width, width, columns)  # sums of small integers are exact, so QR gains little
    summary.add_sequences(sequences, np.vstack([history.outputs for history in histories]))
    certificate = Certificate(summary)  # its decomposition is most of the cost, so the fit reuses it
    return MHLA.from_coefficients(certificate._spectrum.shortest_solution(width)), certificate


def count(settings: Settings) -> int:
    return len(TASKS) * len(settings.training_runs)


def run(settings: Settings, seed: int, kept: Sequence[Row] = ()) -> Iterator[Row]:
    for task in TASKS:
        histories = random_histories(task, settings, np.random.default_rng(seed))
        tests = list(islice(histories, settings.test_runs))
        held_out = {history.program for history in tests}
        others = (history for history in histories if history.program not in held_out)
        training = list(islice(others, max(settings.training_runs)))
        for runs in settings.training_runs:
            if select(kept, task=task, training_runs=runs):
                continue
            model, certificate = learn(training[:runs])
            exact = np.array([_reproduces(model, history) for history in tests])
            covered = np.array([certificate.covers(history.prefixes()).all() for history in tests])
            yield {
                "task": task,
                "training_runs": runs,
                "width": model.width,
                "psi": feature_count(model.width),
                "rank": certificate.rank,
                "exact": float(exact.mean()),
                "covered": float(covered.mean()),
                "covered_but_wrong": int(np.sum(covered & ~exact)),
            }


def _reproduces(model: MHLA, history: History) -> bool:
    """Whether the model, fed its own rounded outputs, generates the history and stops where it does."""
    try:
        generated = model.generate(history.prompt, len(history.outputs), rounded=True)
    except OverflowError:
        return False
    return np.array_equal(generated, history.outputs[history.outputs.any(axis=1)])


def summarise(rows: list[Row]) -> list[Row]:
    table = medians(rows, ["task", "training_runs"], ["rank", "exact", "covered"])
    for row, part in zip(table, group(rows, "task", "training_runs").values(), strict=True):
        row["covered_but_wrong"] = sum(result["covered_but_wrong"] for result in part)
    return table


def draw(figure: Figure, rows: list[Row]) -> None:
    for axes, task in zip(figure.subplots(1, 2, sharey=True), TASKS, strict=True):
        part = select(rows, task=task)
        plot_rows(axes, part, "training_runs", "exact", label="generated exactly")
        plot_rows(
            axes, part, "training_runs", "covered", label="covered by the training data", linestyle="--"
        )
        axes.set(title=f"{task}, d = {part[0]['width']}", xlabel="training histories", xscale="log")
    figure.axes[0].set(ylabel="share of runs of unseen programs", ylim=(-0.03, 1.03))
    figure.axes[0].legend()

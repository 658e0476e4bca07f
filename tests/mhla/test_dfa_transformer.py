from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from mhla.experiments import dfa_transformer
from mhla.experiments.dfa_transformer import FIRST_STATE, Task


@pytest.mark.parametrize("parentheses", [True, False])
def test_histories_follow_their_tables_and_first_uses_are_marked(rng, parentheses):
    task, size, first = Task(3, 2, 4, parentheses), 3 + 2 * parentheses, int(parentheses)
    sequences = task.draw(50, rng)
    assert sequences.shape[1] == size * 3 * 2 + (size + 1) * 4 + 2
    for tokens, marks in zip(sequences, task.needs_table(sequences), strict=True):
        table, word, history = np.split(tokens, [6 * size, 6 * size + 6])
        table = {(state, letter): to for state, letter, to in table.reshape(6, size)[:, first : first + 3]}
        state, used, expected = FIRST_STATE, set(), []
        for index, (letter, step) in enumerate(zip(word[1:-1], history.reshape(4, size), strict=True)):
            assert step[first : first + 3].tolist() == [state, letter, table[state, letter]]
            expected += [] if (state, letter) in used else [index * size + first + 2]
            used.add((state, letter))
            state = table[state, letter]
        assert np.flatnonzero(marks).tolist() == expected


def test_no_test_sequence_is_trained_on_even_where_few_exist(rng):
    train, test = Task(2, 2, 4, False).split(5000, 512, rng)
    trained, tested = set(map(tuple, train)), set(map(tuple, test))
    assert (len(train), len(test)) == (5000, 64)
    assert (len(trained), len(tested), len(trained | tested)) == (192, 64, 256)


@pytest.mark.parametrize("size", ["default", "paper"])
def test_the_sweep_is_fine_enough_to_show_a_trend(size):
    settings = dfa_transformer.SIZES[size]
    assert all(small < large <= 1.5 * small for small, large in pairwise(settings.samples))
    assert settings.seeds >= 3 and min(map(len, settings.sweeps)) >= 4


def test_bisection_finds_every_threshold(monkeypatch):
    settings = replace(dfa_transformer.SIZES["default"], sweeps=((3,), (), ()), test_samples=4)
    for needed in (*settings.samples, 10**6):

        def attempt(task, train, *_, needed=needed):
            outcome = "reached" if len(train) >= needed else "memorised"
            return {"seed": 0, "outcome": outcome, "token_accuracy": 0, "table_accuracy": 0}

        monkeypatch.setattr(dfa_transformer, "_attempt", attempt)
        rows = list(dfa_transformer.run(settings, 0))
        (found,) = dfa_transformer.summarise(rows)
        assert len(rows) == dfa_transformer.count(settings)
        assert found["samples"] == min(needed, settings.samples[-1])
        assert (found["outcome"] == "reached") == (needed in settings.samples)


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "outcome"), [(16, "memorised"), (2048, "reached")])
def test_the_transformer_reads_the_table_only_after_enough_examples(rng, samples, outcome):
    task = Task(3, 2, 4, False)
    torch.manual_seed(0)
    row = dfa_transformer._attempt(task, *task.split(samples, 512, rng), dfa_transformer.SIZES["default"])
    assert row["outcome"] == outcome and row["table_accuracy"] <= row["token_accuracy"]

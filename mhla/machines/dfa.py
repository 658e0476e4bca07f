"""A universal deterministic finite automaton in one layer of linear attention."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .. import InputError
from .._data import real_array
from ._layer import Fields, Head, SparseLayer, pair_heads, shift, split_pair


class DFA:
    """An automaton that goes from `state` to `table[state, letter]`."""

    def __init__(self, table: ArrayLike, start: int = 0) -> None:
        self.table = real_array(table, "table")
        if self.table.ndim != 2 or self.table.size == 0 or self.table.dtype.kind not in "iu":
            raise InputError(
                f"table has shape {self.table.shape} and type {self.table.dtype}; "
                "it must be (states, letters) integers"
            )
        self.states, self.letters = self.table.shape
        self.start = start
        for (state, letter), target in np.ndenumerate(self.table):
            if not 0 <= target < self.states:
                raise InputError(
                    f"table[{state}, {letter}] is {target}, but the states are 0 to {self.states - 1}"
                )
        if start not in range(self.states):
            raise InputError(f"start is {start}, but the states are 0 to {self.states - 1}")


class UniversalDFA(SparseLayer):
    """The layer that runs every DFA with at most this many states and letters on words of up to `length`."""

    def __init__(self, states: int, letters: int, length: int) -> None:
        if min(states, letters, length) < 1:
            raise InputError(
                f"states, letters and length must be at least 1, not {(states, letters, length)}"
            )
        self.states, self.letters, self.length = states, letters, length
        f = Fields(
            **dict.fromkeys(["rkey", "pair"], states * letters),
            **dict.fromkeys(["rnext", "state", "oldstate"], states),
            **dict.fromkeys(["letter", "read"], letters),
            **dict.fromkeys(["cell", "ptr", "at"], length),
        )
        rule_state, _ = split_pair(f["rkey"], letters)
        heads = [
            Head(f["ptr"], f["cell"], f.write(read=f["letter"], at=f["cell"])),
            *pair_heads(f, letters),
            Head(f["at"], f["cell"], f.write(ptr=shift(f["cell"], 1))),
            Head(f["pair"], f["rkey"], f.write(state=f["rnext"], oldstate=rule_state)),
        ]
        super().__init__(f, heads)

    def prompt(self, dfa: DFA, word: Sequence[int]) -> np.ndarray:
        """A token for each transition, one for each letter, and the start token."""
        if dfa.states > self.states or dfa.letters > self.letters or len(word) > self.length:
            raise InputError(
                f"(states, letters, length) is {(dfa.states, dfa.letters, len(word))}, "
                f"but this layer was built for {(self.states, self.letters, self.length)}"
            )
        encode = self._fields.encode
        tokens = [
            encode(rkey=state * self.letters + letter, rnext=target)
            for (state, letter), target in np.ndenumerate(dfa.table)
        ]
        for cell, letter in enumerate(word):
            if letter not in range(dfa.letters):
                raise InputError(f"word[{cell}] is {letter!r}, but the letters are 0 to {dfa.letters - 1}")
            tokens.append(encode(cell=cell, letter=letter))
        return np.array([*tokens, encode(state=dfa.start, ptr=0)])

    def run(self, dfa: DFA, word: Sequence[int]) -> list[int]:
        """The state after each letter, read from the generated tokens."""
        states = (self._fields.decode(token, "state") for token in self.generate(self.prompt(dfa, word)))
        return [state for state in states if state is not None]

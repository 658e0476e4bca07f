"""Sequences that spell out a random DFA, a word, and the transitions that the word takes."""

from dataclasses import dataclass

import numpy as np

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

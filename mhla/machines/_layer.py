"""A layer whose heads are written down, as sparse maps between the named fields of a token."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .. import InputError
from ..model import MHLA

MAX_WIDTH = 16_384  # the prompt and the recurrent state then take about 2 GB together
_MAX_DENSE_GB = 2


class Head(NamedTuple):
    """Adds Σ_i value(z_i) ⟨key(z_i), query(z_n)⟩ to the next token, so Q = keyᵀ query and V = value."""

    query: sparse.csr_array
    key: sparse.csr_array
    value: sparse.csr_array


class Fields:
    """The layout of a token: named fields, each one-hot or empty."""

    def __init__(self, **sizes: int) -> None:
        self.width = 0
        self._slices = {}
        for name, size in sizes.items():
            self._slices[name] = slice(self.width, self.width + size)
            self.width += size
        if self.width > MAX_WIDTH:
            raise InputError(
                f"the layer would have width {self.width:,}, over the limit of {MAX_WIDTH:,}; "
                "use fewer cells, states or symbols"
            )
        self._identity = sparse.eye_array(self.width, format="csr")

    def __getitem__(self, name: str) -> sparse.csr_array:
        """The matrix that extracts a field."""
        return self._identity[self._slices[name]]

    def write(self, **sources: sparse.csr_array) -> sparse.csr_array:
        """The value matrix that puts each source into the field of that name."""
        return sparse.csr_array(sum(self[name].T @ source for name, source in sources.items()))

    def encode(self, **indices: int) -> np.ndarray:
        token = np.zeros(self.width)
        for name, index in indices.items():
            token[self._slices[name]][int(index)] = 1  # a bool would index as a mask
        return token

    def decode(self, token: np.ndarray, name: str) -> int | None:
        field = token[self._slices[name]]
        index = int(field.argmax())
        return index if field[index] else None


def total(rows: sparse.csr_array) -> sparse.csr_array:
    """The sum of a field: 1 where it is present, and 0 where it is empty."""
    return sparse.csr_array(np.ones((1, rows.shape[0]))) @ rows


def shift(rows: sparse.csr_array, offset: int) -> sparse.csr_array:
    """Sends cell c to cell c + offset, and to nothing past an edge."""
    return sparse.eye_array(rows.shape[0], k=-offset, format="csr") @ rows


def split_pair(pair: sparse.csr_array, symbols: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The state and the symbol of a field that is indexed by state · symbols + symbol."""
    states = pair.shape[0] // symbols
    state = sparse.kron(sparse.identity(states), np.ones((1, symbols)))
    symbol = sparse.kron(np.ones((1, states)), sparse.identity(symbols))
    return sparse.csr_array(state @ pair), sparse.csr_array(symbol @ pair)


def pair_heads(fields: Fields, symbols: int) -> list[Head]:
    """One head a symbol, which joins the symbol just read to the current state."""
    has_state, state_change = total(fields["state"]), fields["state"] - fields["oldstate"]
    return [
        Head(fields["read"][[symbol]], has_state, fields["pair"][symbol::symbols].T @ state_change)
        for symbol in range(symbols)
    ]


class SparseLayer:
    """Σ_h V_h S Q_h z in its recurrent form, which keeps key_h S V_hᵀ for each head in place of S."""

    def __init__(self, fields: Fields, heads: list[Head]) -> None:
        self.width = fields.width
        self.heads = len(heads)
        self._fields = fields
        self._heads = heads
        queries, keys, values = zip(*heads, strict=True)
        self._projection = sparse.vstack([*queries, *keys, *values], format="csr")
        self._head_of_key = np.repeat(np.arange(len(heads)), [key.shape[0] for key in keys])

    def generate(self, prompt: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each raw output, feeding it back as the next token, until the output is zero."""
        memory = np.zeros((len(self._head_of_key), self.width))
        for token in prompt:
            output = self._attend(memory, token)
        while output.any():
            yield output
            output = self._attend(memory, output)

    def to_mhla(self) -> MHLA:
        """The same layer with dense weights, all of them -1, 0 or 1."""
        needed_gb = 2 * 8 * self.heads * self.width**2 / 1e9
        if needed_gb > _MAX_DENSE_GB:
            raise InputError(
                f"dense weights would take {needed_gb:.1f} GB, over {_MAX_DENSE_GB} GB; use fewer cells"
            )
        V = [head.value.toarray() for head in self._heads]
        return MHLA(V, [(head.key.T @ head.query).toarray() for head in self._heads])

    def _attend(self, memory: np.ndarray, token: np.ndarray) -> np.ndarray:
        projected, size = self._projection @ token, len(memory)
        query, key, values = projected[:size], projected[size : 2 * size], projected[2 * size :]
        written, read = key.nonzero()[0], query.nonzero()[0]
        memory[written] += key[written, None] * values.reshape(self.heads, -1)[self._head_of_key[written]]
        return query[read] @ memory[read]

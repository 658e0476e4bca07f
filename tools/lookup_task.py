"""Pictures in which each answer lies at the end of a chain of look-ups.

A picture is a grid of cards, one to a patch. A card has a name, the name of the card that it points to, and
a prize: each is one lit pixel, in red, green and blue. A white pixel in its last row gives its k. Its answer
is the prize of the card that k look-ups lead to.

The pointers form one ring, so no chain comes back to its start. Prizes are drawn freely and may repeat: if
every picture held the same ones, even attention would read a constant, and learning would hardly start.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

GRID, PATCH = (2, 4), 4
CARDS = math.prod(GRID)
LENGTHS = (1, 2, 3, 4)
SIZE = (GRID[0] * PATCH, GRID[1] * PATCH)


class Puzzles(NamedTuple):
    pictures: Tensor  # (count, 3, *SIZE)
    lengths: Tensor  # (count, CARDS), in row-major order
    answers: Tensor


def deal(count: int, *seed: int) -> Puzzles:
    random = np.random.default_rng(seed)
    places, rows = np.tile(np.arange(CARDS), (count, 1)), np.arange(count)[:, None]
    names, ring = (random.permuted(places, axis=1) for _ in range(2))
    prizes = random.integers(CARDS, size=places.shape)
    lengths, turn = random.choice(LENGTHS, places.shape), ring.argsort(1)

    def ahead(steps: np.ndarray | int) -> np.ndarray:
        return ring[rows, (turn + steps) % CARDS]

    pixels = np.zeros((count, CARDS, 3, PATCH * PATCH), np.float32)
    for channel, lit in enumerate((names, names[rows, ahead(1)], prizes)):
        pixels[rows, places, channel, lit] = 1
        pixels[rows, places, channel, PATCH * (PATCH - 1) + lengths - 1] = 1
    pictures = pixels.reshape(count, *GRID, 3, PATCH, PATCH).transpose(0, 3, 1, 4, 2, 5)
    arrays = pictures.reshape(count, 3, *SIZE), lengths, prizes[rows, ahead(lengths)]
    return Puzzles(*map(torch.from_numpy, arrays))


def guessing() -> float:
    """The share that is right if each card names the commonest prize among the others, by simulation."""
    others = np.random.default_rng(0).multinomial(CARDS - 1, [1 / CARDS] * CARDS, 100_000)
    return float(others.max(1).mean() / (CARDS - 1))

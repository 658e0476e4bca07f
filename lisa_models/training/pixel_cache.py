"""Decoded images, of which all of a loader's workers share one copy."""

import itertools
from collections.abc import Callable
from multiprocessing.heap import BufferWrapper
from typing import Any

import numpy as np

Layout = list[tuple[int, int, tuple[int, ...], np.dtype]]  # each image's index, offset, shape and type


class PixelCache(dict[int, np.ndarray]):
    """A forked worker shares it as it is. Under `spawn` and `forkserver` it is pickled, as shared memory.

    The standard library's memory has no name to leave behind, and goes to disk if `/dev/shm` is too small.
    """

    def __init__(self) -> None:
        self._memory: Any = None
        self._layout: Layout = []

    def __reduce__(self) -> tuple[Callable, tuple]:
        if len(self._layout) != len(self):
            self._move_to_shared_memory()
        return _attach, (self._memory, self._layout)

    def _move_to_shared_memory(self) -> None:
        *offsets, size = itertools.accumulate((pixels.nbytes for pixels in self.values()), initial=0)
        self._memory = BufferWrapper(size)
        self._layout = [
            (index, at, self[index].shape, self[index].dtype) for index, at in zip(self, offsets, strict=True)
        ]
        for index, shared in _attach(self._memory, self._layout).items():
            shared[:] = self[index]
            self[index] = shared


def _attach(memory: Any, layout: Layout) -> dict[int, np.ndarray]:
    buffer = memory.create_memoryview() if layout else None
    return {index: np.ndarray(shape, dtype, buffer, offset) for index, offset, shape, dtype in layout}

"""How a call is cut into programs, and the launching of one kernel."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from triton.runtime import JITFunction

from lisa_models.ops.lisa.operands import Sizes
from lisa_models.ops.lisa.triton.layer import TILE_COLUMNS, Layer
from lisa_models.ops.lisa.triton.tuning import candidates

MAX_SPLITS = 512


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    # The interpreter gets two, so that it splits sums as well.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


class Plan:
    """The kernels of one layer on one card, each compiled when it is first launched."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.multiprocessors = layer, multiprocessors(device)
        self.is_tuning = False
        self._chosen: dict[str, triton.Config] = {}
        self._compiled: dict[str, tuple[Any, Callable[..., tuple[Any, ...]], tuple[Any, ...]]] = {}

    def rectangles(self, sizes: Sizes) -> int:
        block = self.layer.BLOCK
        on_grid = divide_up(sizes.width, TILE_COLUMNS) * divide_up(sizes.height, block // TILE_COLUMNS)
        return on_grid + divide_up(sizes.prefix, block)

    def split(self, tokens: int, sums: int, waves: int, least: int) -> tuple[int, int]:
        """Cut each of `sums` sums over tokens, so that even batch 1 fills the card `waves` times.

        Returns the tokens in a split, which are at least `least`, and the number of splits.
        """
        wanted = min(waves * self.multiprocessors // sums, MAX_SPLITS) or 1
        step = min(least, 64)
        share = max(divide_up(tokens, wanted * step) * step, least)
        return share, divide_up(tokens, share)

    def launch(self, kernel: Any, programs: int, operands: Mapping[str, Any]) -> None:
        """`operands` holds the kernel's arguments by name. With no programs, it is only compiled."""
        if self.is_tuning:
            self._tune(kernel, programs, operands)
            return
        compiled, select, constants = self._compiled.get(kernel.__name__) or self._compile(kernel, operands)
        run = compiled[programs, 1, 1]  # loads it
        if programs:
            run(*select(operands), *constants)

    def _tune(self, kernel: Any, programs: int, operands: Mapping[str, Any]) -> None:
        tuner = triton.autotune(candidates(kernel.__name__, self.layer), ["L"], cache_results=True)(kernel)
        tuner[programs,](*_selector(kernel)(operands), self.layer)
        self._chosen[kernel.__name__] = tuner.best_config

    def _compile(self, kernel: Any, operands: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """Triton would look at every argument again on each launch, which takes longer than launching.

        It would find the same each time: dtypes belong to the plan, sizes are not specialised on, and every
        pointer that is has been aligned.
        """
        name, select = kernel.__name__, _selector(kernel)
        config = self._chosen.get(name) or candidates(name, self.layer)[0]
        compiled = kernel
        if isinstance(kernel, JITFunction):  # and not the interpreter's
            compiled = kernel.warmup(*select(operands), self.layer, grid=(1,), **config.all_kwargs())
        self._compiled[name] = compiled, select, (self.layer, *config.kwargs.values())
        return self._compiled[name]


def _selector(kernel: Any) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """A kernel's last two arguments are `L` and the constant that is tuned."""
    return operator.itemgetter(*kernel.arg_names[:-2])

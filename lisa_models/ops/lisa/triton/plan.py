"""How a call is cut into programs, and the tuning, compiling and launching of one kernel."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from triton import Config
from triton.runtime import JITFunction

from lisa_models.ops.lisa.operands import Sizes
from lisa_models.ops.lisa.triton.layer import TILE_COLUMNS, Layer

MAX_SPLITS = 512


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    # The interpreter gets two, so that it splits sums as well.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def candidates(kernel: str, layer: Layer) -> list[Config]:
    """The ways in which a kernel may be compiled. None changes the number of programs or a buffer's size.

    The first is taken untimed, in deterministic mode. Any other took at least a tenth less time on an H200,
    in bf16, for some layer.
    """

    def rows(*choices: tuple[int, int, int]) -> list[Config]:
        configs = [Config({"ROWS": count}, warps, stages) for count, warps, stages in choices]
        return list({str(config): config for config in configs}.values())

    if kernel in ("measure", "unmap"):  # whole tokens, 8 or 16 numbers for each thread
        width, choices = layer.PADDED_C, (4,) if kernel == "measure" else (4, 2)
        return rows(*((max(1024 // width, 1), max(warps, width // 512), 1) for warps in choices))
    if kernel == "sum_filter_gradients":
        return rows((1024 // layer.PAD, 4, 1))
    if kernel.startswith("add_up"):
        return rows((8 if kernel == "add_up_summaries" else 64, 4, 1))
    warps = 8 if layer.PAD > 64 else 4
    if kernel in ("summarise", "sum_gradients"):
        longer = (64, warps, 3) if kernel == "summarise" else (128 if layer.BF16 else 64, warps, 1)
        return rows((32, warps, 1), longer)
    limits = (None, 168) if kernel == "read_out" else (None,)  # with 168 registers, a third program fits
    return [Config({"CHUNK": 32}, warps, 1, maxnreg=limit) for limit in limits]


class Plan:
    """The kernels of one layer on one card, each compiled when it is first launched."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.multiprocessors = layer, multiprocessors(device)
        self.is_tuning = False
        self._chosen: dict[str, Config] = {}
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

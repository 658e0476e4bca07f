"""How a call is cut into programs, and the launching of one kernel."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lisa_models.ops.sizes import Sizes


class Tuning(NamedTuple):
    elements: int  # in a tile of bf16; a tile of fp32 that feeds tensor cores holds half as many
    warps: int
    stages: int = 1
    waves: int = 0  # for a sum over tokens: programs per multiprocessor


# Untimed choices that fit shared memory. tools/tune_triton.py finds better ones on a GPU.
TUNING = {
    "map_features": Tuning(2048, 4, waves=8),
    "summarise": Tuning(4096, 4, stages=3, waves=3),
    "walk": Tuning(0, 8),
    "read_out": Tuning(4096, 4),
    "attend_locally": Tuning(2048, 4),
    "read_out_backward": Tuning(4096, 4),
    "sum_gradients": Tuning(4096, 4, stages=3, waves=1),
    "walk_backward": Tuning(0, 8),
    "summarise_backward": Tuning(4096, 4),
    "attend_locally_backward": Tuning(2048, 4),
    "gather_gradients": Tuning(2048, 4),
    "sum_filter_gradients": Tuning(1024, 4, waves=2),
    "map_features_backward": Tuning(1024, 4, waves=8),
}
WHOLE_TOKENS = ("map_features", "map_features_backward")
PRODUCTS = ("summarise", "read_out", "read_out_backward", "sum_gradients", "summarise_backward")
MAX_SPLITS = 256


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    # The interpreter gets two, so that it splits sums as well.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


class Plan:
    def __init__(self, sizes: Sizes, qkv: Tensor) -> None:
        self.sizes, self.device = sizes, qkv.device
        # fp16 lacks the range for φ and the summaries. tf32 has fp16's precision and fp32's range.
        self.dtype = torch.bfloat16 if qkv.dtype == torch.bfloat16 else torch.float32
        exact = qkv.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        self.padded = max(16, 1 << (sizes.head_width - 1).bit_length())
        self.padded_channels = 1 << (sizes.channels - 1).bit_length()
        self.known = {
            "tokens": sizes.tokens,
            "height": sizes.height,
            "width": sizes.width,
            "prefix": sizes.prefix,
            "C": sizes.channels,
            "PADDED_C": self.padded_channels,
            "HEADS": sizes.heads,
            "D": sizes.head_width,
            "PAD": self.padded,
            "HOPS": sizes.hops,
            "WINDOW": sizes.window,
            "SIZE": sizes.conv_size,
            "FILTERS": sizes.conv_filters,
            "POWER": sizes.power,
            "PRECISION": "tf32x3" if exact else "tf32",
        }

    def block(self, kernel: Any) -> int:
        """Tokens in a tile."""
        name = kernel.__name__
        elements = TUNING[name].elements
        if name in WHOLE_TOKENS:
            return max(elements // self.padded_channels, 1)
        if name in PRODUCTS and self.dtype == torch.float32:
            elements //= 2
        return min(max(elements // self.padded, 16), 128)

    def tiles(self, kernel: Any) -> int:
        return divide_up(self.sizes.tokens, self.block(kernel))

    def rectangles(self, kernel: Any, columns: int) -> int:
        sizes, block = self.sizes, self.block(kernel)
        return divide_up(sizes.width, columns) * divide_up(sizes.height, block // columns) + divide_up(
            sizes.prefix, block
        )

    def splits(self, kernel: Any, sums: int) -> int:
        """Into how many parts each of `sums` sums over tokens is cut, so that even batch 1 fills the card."""
        wanted = min(TUNING[kernel.__name__].waves * _multiprocessors(self.device) // sums, MAX_SPLITS)
        tiles = self.tiles(kernel)
        return divide_up(tiles, divide_up(tiles, max(wanted, 1)))

    def floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def per_token(self, channels: int) -> Tensor:
        return torch.empty(
            (self.sizes.batch, self.sizes.tokens, channels), dtype=self.dtype, device=self.device
        )

    def launch(self, kernel: Any, programs: int, *tensors: Tensor | None, **counts: int) -> None:
        """The arguments that follow `tensors` are filled in by name."""
        known = {**self.known, **counts, "BLOCK": self.block(kernel)}
        tuning = TUNING[kernel.__name__]
        start(
            kernel, programs, (*tensors, *(known[name] for name in kernel.arg_names[len(tensors) :])), tuning
        )


def start(kernel: Any, programs: int, arguments: tuple[Any, ...], tuning: Tuning) -> None:
    kernel[(programs,)](*arguments, num_warps=tuning.warps, num_stages=tuning.stages)

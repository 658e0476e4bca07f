"""A batch of large pictures, taken in pieces whose gradients add up to the whole batch's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from timm.layers import DropPath
from torch import Tensor, nn

from lisa_models.pictures.sizes import area

PIXELS_PER_PIECE = 64 * 224**2  # the default batch at the usual size


def piece_size_for(size: Sequence[int]) -> int:
    return max(1, PIXELS_PER_PIECE // area(size))


def why_indivisible(model: nn.Module) -> str | None:
    """What would make the model learn something else from pieces."""
    if any(name.endswith("running_var") for name, _ in model.named_buffers()):
        return "batch norm"
    for module in model.modules():
        if (isinstance(module, nn.Dropout) and module.p) or getattr(module, "drop_rate", 0):
            return "dropout"
    return None


@contextmanager
def as_part_of_batch(model: nn.Module, piece: range, batch_size: int) -> Iterator[None]:
    """Stochastic depth draws for the whole batch, so that one seed drops the same paths however it is cut."""

    def drop(layer: DropPath, x: Tensor) -> Tensor:
        each = len(x) // len(piece)  # some models fold windows into the batch
        kept = DropPath.forward(layer, x.new_ones(each * batch_size, *[1] * (x.ndim - 1)))
        return x * kept[each * piece.start : each * piece.stop]

    with ExitStack() as stack:
        for layer in model.modules() if len(piece) < batch_size else ():
            if isinstance(layer, DropPath):
                vars(layer)["forward"] = partial(drop, layer)
                stack.callback(delattr, layer, "forward")
        yield

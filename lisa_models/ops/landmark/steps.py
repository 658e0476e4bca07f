"""The three steps that the kernels fuse, each on the backend that is named last."""

from torch import Tensor

from lisa_models.ops.capture import exported_as, replaced_by
from lisa_models.ops.landmark import fused, portable


def _is_fused(*arguments: object) -> bool:
    return arguments[-1] in fused.LAUNCHERS


@replaced_by(lambda x, members, landmarks, backend: fused.sums(backend, x, members, landmarks), _is_fused)
def sums(x: Tensor, members: Tensor, landmarks: int, backend: str) -> Tensor:
    return portable.sums(x, members, landmarks)


@replaced_by(
    lambda keys, towards, offsets, backend: fused.nearest(backend, keys, towards, offsets), _is_fused
)
def nearest(keys: Tensor, directions: Tensor, offsets: Tensor, backend: str) -> Tensor:
    return portable.nearest(keys, directions, offsets)


def _fused_softmax(
    inputs: list[Tensor],
    bias: Tensor,
    grid: tuple[int, int],
    landmarks: int,
    window: int,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    y, share, _ = fused.softmax(backend, inputs, bias, [*grid, window, landmarks], scale)
    return y, share


@replaced_by(_fused_softmax, _is_fused)
@exported_as(lambda *arguments: portable.unfused_softmax(*arguments[:-1]))
def softmax(
    inputs: list[Tensor],
    bias: Tensor,
    grid: tuple[int, int],
    landmarks: int,
    window: int,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    return portable.softmax(inputs, bias, grid, landmarks, window, scale)

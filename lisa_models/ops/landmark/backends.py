"""Which backend runs landmark attention, and the probe by which its Triton kernels prove themselves."""

import operator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lisa_models.errors import BackendError
from lisa_models.ops import proof
from lisa_models.ops.dispatch import ORDER
from lisa_models.ops.landmark import fused, portable, tiled
from lisa_models.ops.lisa.fused import call_obstacle

MAX_TRITON_HEAD_WIDTH = 128  # past it, a block of keys outgrows shared memory
_KERNELS, _SOURCES = "Landmark attention's Triton kernels", str(Path(__file__).parent)


def choose(requested: str, q: Tensor, k: Tensor, v: Tensor, window: int) -> str:
    """The first backend that can run a call. One that was asked for by name runs or raises."""
    if requested in ("portable", "reference"):
        return requested
    for backend in ORDER:
        if backend.name in fused.LAUNCHERS and requested in ("auto", backend.name):
            obstacle = backend.device_obstacle(q.device) or call_obstacle(q.dtype) or _limit(backend.name, q)
            if obstacle and requested != "auto":
                raise BackendError(
                    f"the {requested} backend cannot run this call: {obstacle}. "
                    "Use the 'auto' or 'portable' backend"
                )
            needs_proof = requested == "auto" and backend.name == "triton"
            if not obstacle and not (needs_proof and doubt(q, k, v, window)):
                return backend.name
    return "portable"


def doubt(q: Tensor, k: Tensor, v: Tensor, window: int) -> str | None:
    """Why the Triton kernels have not proved themselves for these heads on this card."""
    case = (q.dtype, operator.index(q.shape[1]), operator.index(q.shape[3]), operator.index(window))
    return proof.failure(_KERNELS, _SOURCES, _probe, q.device, *case, proof.needs_gradients(q, k, v))


def _limit(backend: str, q: Tensor) -> str | None:
    if backend == "triton" and q.shape[3] > MAX_TRITON_HEAD_WIDTH:
        return f"its head width is at most {MAX_TRITON_HEAD_WIDTH}, not {q.shape[3]}"
    return None


def _probe(
    device: torch.device, dtype: torch.dtype, heads: int, width: int, window: int, gradients: bool
) -> None:
    """Ragged tiles, a window that moves along one axis and overhangs the other, and an empty cluster."""
    generator = torch.Generator().manual_seed(0)
    grid, landmarks = (5, window + 11), 70
    shape = (2, heads, 1 + grid[0] * grid[1], width)
    q, k, v = torch.randn(3, *shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    members = torch.randint(1, landmarks, q[:, :, 1:, 0].shape, generator=generator, device="cpu")

    def on(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        given = members.to(q.device)
        return tiled.attend(q[:, :, 1:], k, v, given, grid, width**-0.5, landmarks, window, backend)

    proof.compare(partial(on, "triton"), partial(on, "portable"), dict(q=q, k=k, v=v), device, gradients)

    # Rounding may choose between two landmarks that are equally near, so compare the scores of the choices.
    keys, directions, offsets = k.float(), q[:, :, :landmarks].float(), v[:, :, :landmarks, :1].float()
    chosen = fused.nearest("triton", *(x.to(device) for x in (keys, directions, offsets))).cpu()
    scores = keys.double() @ directions.double().mT + offsets.mT
    best = scores.gather(3, portable.nearest(keys.double(), directions.double(), offsets.double())[..., None])
    if not torch.allclose(scores.gather(3, chosen[..., None]), best, rtol=1e-3, atol=1e-3):
        raise proof.DisagreementError("a key is not given to its nearest landmark")

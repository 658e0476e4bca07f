"""What `lisa doctor` tries on a device: the proof of the GPU kernels, and the time of a layer."""

from collections.abc import Callable

import torch

from lisa_models.analysis.bench.meters import seconds
from lisa_models.layers.factory import AttentionFactory
from lisa_models.ops.dispatch import use_backend
from lisa_models.ops.lisa.triton import proof
from lisa_models.ops.lisa.triton.backend import INTERPRETED, TRITON

# Whatever kernels one of these layers asks `proof.failure` about are reported, with the options beside it.
PROVED = {"lisa": {}, "landmark": {"exact_below": 0}}
TIMED = ("lisa", "flatten", "softmax")
DIM, HEADS = 192, 3  # DeiT-Tiny's
BATCH_BY_SIDE = {"cpu": {14: 4, 48: 1}, "gpu": {14: 64, 64: 8}}
TIMED_SECONDS = 0.1


def check_up(device: torch.device) -> dict[str, str]:
    """Rows to print, for the `auto` backend in the precision that training would take."""
    dtype = _dtype(device)
    has_triton = TRITON.why_not_on(device) is None
    with use_backend("auto"):
        try:
            rows = _verdicts(device, dtype) if has_triton else {}
            if has_triton and INTERPRETED:
                return rows | {"a step": "not timed, since Triton's interpreter is on"}
            return rows | _times(device, dtype)
        except (
            RuntimeError
        ) as error:  # such as a card that is full, which must not hide the rest of the report
            return {"failed": str(error).partition("\n")[0]}


def _verdicts(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    with proof.afresh() as verdicts, torch.enable_grad():
        for attention, options in PROVED.items():
            layer = AttentionFactory(attention, options).build(DIM, HEADS, (2, 2), 1, device=device)
            with _autocast(device, dtype):
                layer(torch.randn(1, 5, DIM, device=device), (2, 2))
    return {
        name: f"NOT USED, portable runs instead: {failure}"
        if failure
        else f"match portable in {_name(dtype)}"
        for name, failure in verdicts.items()
    }


def _times(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    rows = {}
    for side, batch in BATCH_BY_SIDE["cpu" if device.type == "cpu" else "gpu"].items():
        times = {name: _best_time(_step(name, side, batch, device, dtype), device) for name in TIMED}
        ours, *rivals = TIMED
        beside = ", ".join(f"{times[ours] / times[name]:.2f}× {name}'s" for name in rivals)
        label = f"a layer's step, {batch} × {side * side + 1:,} tokens"
        rows[label] = f"{1000 * times[ours]:.2f} ms in {_name(dtype)}: {beside}"
    return rows


def _step(attention: str, side: int, batch: int, device: torch.device, dtype: torch.dtype) -> Callable:
    layer = AttentionFactory(attention, {}).build(DIM, HEADS, (side, side), 1, device=device)
    x = torch.randn(batch, side * side + 1, DIM, device=device, requires_grad=True)

    def step() -> None:
        with _autocast(device, dtype):
            y = layer(x, (side, side))
        torch.autograd.grad(y, [x, *layer.parameters()], y.detach())

    return step


def _best_time(step: Callable, device: torch.device) -> float:
    step()  # compiles and tunes
    times = [seconds(step, device)]
    while sum(times) < TIMED_SECONDS:
        times.append(seconds(step, device))
    return min(times)


def _dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda" or INTERPRETED:
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_properties(device).major >= 8 else torch.float16


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, dtype != torch.float32)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

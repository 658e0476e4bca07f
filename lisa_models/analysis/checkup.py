"""What `lisa doctor` tries on a device: the proof of the GPU kernels, and the time of a layer."""

import torch

from lisa_models.analysis.bench.subjects import Layer
from lisa_models.analysis.bench.workloads import Case, Rival, Workload, take_turns
from lisa_models.ops.dispatch import use_backend
from lisa_models.ops.lisa.triton import proof
from lisa_models.ops.lisa.triton.backend import INTERPRETED, TRITON

LAYER = Layer("deit-layer", {})
TIMED = ("lisa", "flatten", "softmax")
BATCH_BY_SIDE = {"cpu": {224: 4, 768: 1}, "gpu": {224: 64, 1024: 8}}
TIMED_SECONDS = 0.1


def check_up(device: torch.device) -> dict[str, str]:
    """Rows to print, for the `auto` backend in the precision that training would take."""
    dtype = torch.float32
    if device.type == "cuda" and not INTERPRETED:
        dtype = torch.bfloat16 if torch.cuda.get_device_properties(device).major >= 8 else torch.float16
    has_triton = TRITON.why_not_on(device) is None
    try:
        with use_backend("auto"), torch.enable_grad():
            rows = _verdicts(device, dtype) if has_triton else {}
            if has_triton and INTERPRETED:
                return rows | {"a step": "not timed, since Triton's interpreter is on"}
            return rows | _times(device, dtype)
    except RuntimeError as error:  # such as a full card, which must not hide the rest of the report
        return {"failed": str(error).partition("\n")[0]}


def _verdicts(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    with proof.afresh() as verdicts:
        Workload(Case(LAYER, "train", 1, (32, 32)), Rival("lisa"), device, dtype).forward()
    passed = f"match portable in {_name(dtype)}"
    return {
        name: f"NOT USED, portable runs instead: {failure}" if failure else passed
        for name, failure in verdicts.items()
    }


def _times(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    rows = {}
    for side, batch in BATCH_BY_SIDE["cpu" if device.type == "cpu" else "gpu"].items():
        case = Case(LAYER, "train", batch, (side, side))
        workloads = {name: Workload(case, Rival(name), device, dtype) for name in TIMED}
        for workload in workloads.values():
            workload.run()  # compiles and tunes
        times = take_turns(workloads, TIMED_SECONDS)
        beside = ", ".join(f"{times['lisa'] / times[name]:.2f}× {name}'s" for name in TIMED[1:])
        label = f"a layer's step, {batch} × {case.tokens:,} tokens"
        rows[label] = f"{1000 * times['lisa']:.2f} ms in {_name(dtype)}: {beside}"
    return rows


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

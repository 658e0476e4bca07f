"""OpenVINO as a rival: a module, converted for one shape of input."""

import sys
import warnings
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn

from lisa_models.errors import InputError

# With int8 on our side, the engine takes the fastest that it has without calibration.
_HINTS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def import_openvino() -> ModuleType:
    """Without its telemetry, which it uses from the import on if it finds that package."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError:
        raise InputError("a rival with -openvino needs that engine: pip install openvino") from None
    return openvino


class _WithArguments(nn.Module):
    def __init__(self, module: nn.Module, arguments: tuple) -> None:
        super().__init__()
        self.module, self.arguments = module, arguments

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x, *self.arguments)


def in_openvino(module: nn.Module, x: Tensor, arguments: tuple, dtype: torch.dtype) -> Callable[..., Tensor]:
    """By the engine's own converter, which keeps fused attention whole."""
    openvino = import_openvino()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(_WithArguments(module, arguments).eval(), x, check_trace=False)
        graph = openvino.convert_model(traced, example_input=x, input=[list(x.shape)])
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"INFERENCE_PRECISION_HINT": _HINTS[dtype]} if dtype in _HINTS else {}
    request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda x, *_: torch.from_numpy(request.infer(x.numpy(), share_inputs=True, share_outputs=True)[0])

"""Compiling, without a GPU, the kernels that a layer's training step would launch."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lisa_models.ops import attention
from lisa_models.ops.triton import plan

POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


def record_launches(case, dtype):
    """The real launch code runs, under autocast as in training, and each launch is written down."""
    launches = []
    layer, x = case.build()
    with (
        mock.patch.object(plan, "start", lambda kernel, _, *rest: launches.append((kernel, *rest))),
        mock.patch.object(attention, "choose_backend", lambda *_: "triton"),
    ):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            y = layer(x, case.grid)
        y.sum().backward()
    return launches


def specialisation(kernel, arguments):
    """What Triton compiles a launch for: types, constants and alignment."""
    signature, constants, aligned = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], aligned[index,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
        else:
            assert parameter.do_not_specialize, (
                f"{kernel.__name__} would compile again as {parameter.name} changes"
            )
            signature[parameter.name] = "i32"
    return signature, constants, aligned


def compile_launch(kernel, arguments, tuning, capability):
    options = {"num_warps": tuning.warps, "num_stages": tuning.stages}
    source = ASTSource(kernel, *specialisation(kernel, arguments))
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)

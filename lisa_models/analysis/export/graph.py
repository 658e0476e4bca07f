"""From a module to an ONNX graph, in the forms that onnxruntime runs fastest."""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.passes import Sequential, common
from onnxruntime.quantization import quantize_dynamic
from onnxscript import opset18, optimizer
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.ops.dispatch import use_backend

OPSET = 18  # the first with an antialiased Resize
MIN_WEIGHTS = 2**13  # of a layer that is quantised, which leaves out LiSA's gate
op: Any = opset18  # its annotations refuse the plain numbers that it takes


Inputs = dict[str, tuple[Tensor, dict[int, str]]]  # for each name, an example and its free axes


def trace(module: nn.Module, inputs: Inputs, outputs: Sequence[str]) -> onnx_ir.Model:
    examples, axes = zip(*inputs.values(), strict=True)
    aten = torch.ops.aten
    forms: Any = {aten.linear.default: _linear, aten.gelu.default: _gelu, aten.lerp.Tensor: _lerp}
    forms[aten.amax.default] = _amax
    with use_backend("portable"), torch.no_grad(), _quiet():
        program = torch.onnx.export(
            module,
            examples,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=axes,
            opset_version=OPSET,
            custom_translation_table=forms,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        _simplify(program.model)
    return program.model


def inline(model: onnx_ir.Model) -> None:
    """Replaces each call of one of the model's functions with its body."""
    Sequential(common.InlinePass(), common.RemoveUnusedOpsetsPass(), common.NameFixPass())(model)


def serialise(model: onnx_ir.Model) -> bytes:
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    return onnx_ir.to_proto(model).SerializeToString()


def quantise(content: bytes) -> bytes:
    """Linear layers in 8 bits. Weights get a scale for each output channel, and inputs one at each call."""
    file = onnx.load_from_string(content)
    facts = {entry.key: entry.value for entry in file.metadata_props} | {"precision": json.dumps("int8")}
    large = {weight.name for weight in file.graph.initializer if math.prod(weight.dims) >= MIN_WEIGHTS}
    layers = [node.name for node in file.graph.node if node.op_type == "Gemm" and node.input[1] in large]
    if not layers:
        raise InputError(f"no linear layer has {MIN_WEIGHTS:,} weights, so none would gain. Leave out --int8")
    with _quiet(), TemporaryDirectory() as folder:
        renamed = [f"{name}_MatMul" for name in layers]  # the quantiser first rewrites each Gemm
        quantize_dynamic(file, f"{folder}/int8.onnx", ["MatMul"], per_channel=True, nodes_to_quantize=renamed)
        file = onnx.load(f"{folder}/int8.onnx")
    onnx.helper.set_model_props(file, facts)  # without the quantiser's own note, which is not JSON
    return file.SerializeToString()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, at length. The check is what judges the file."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _simplify(model: onnx_ir.Model) -> None:
    """The exporter's own optimiser takes minutes, on rewrites that inference engines make anyway."""
    optimizer.inline(model)
    optimizer.fold_constants(model)
    Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """As a Gemm. After a MatMul, onnxruntime folds the bias into slower kernels for GELU and LayerNorm."""
    rows = op.Gemm(op.Flatten(x, axis=-1), weight, bias, transB=1)
    return op.Reshape(rows, op.Concat(op.Shape(x, end=-1), op.Shape(weight, end=1), axis=0))


def _gelu(x: Any, approximate: str = "none") -> Any:
    """In the order that onnxruntime fuses into one pass. It does not know the exporter's own."""
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715))
        step = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        step = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, 0.5), op.Add(step, 1.0))


def _amax(x: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    """As a pool. onnxruntime's `quant_pre_process` cannot infer the shape of a ReduceMax in this opset."""
    if len(dim) != 1 or x.dtype != onnx_ir.DataType.FLOAT:
        return op.ReduceMax(x, list(dim) or None, keepdims=keepdim)
    rank = len(x.shape)
    if (axis := dim[0] % rank) != rank - 1:
        x = op.Transpose(x, perm=[*range(axis), *range(axis + 1, rank), axis])
    tops = op.Reshape(op.GlobalMaxPool(op.Unsqueeze(op.Flatten(x, axis=-1), [1])), op.Shape(x, end=-1))
    return op.Unsqueeze(tops, [axis]) if keepdim else tops


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """The exporter's own works from both ends, and then chooses one."""
    return op.Add(start, op.Mul(op.Sub(end, start), weight))

"""Landmark attention at any size: an `If` between exact softmax and a `Scan` over the heads.

One head at a time stays in the cache, and bounds the memory.
"""

import onnx
import onnx_ir
import torch
from torch import Tensor, nn

from lisa_models.analysis.export import graph
from lisa_models.ops.landmark import attention
from lisa_models.ops.landmark.placeholder import DOMAIN, Case

_CHOICE = """
<domain: "{domain}", opset_import: ["": {opset}, "{domain}": 1]>
{name} (q, k, v, grid) => (y) {{
    limit = Constant <value_int = {exact_below}> ()
    patches = Size(grid)
    is_small = Less(patches, limit)
    y = If(is_small) <
        then_branch = exact () => (float[?, ?, ?, ?] attended) {{
            scale = Constant <value_float = {scale:.9e}> ()
            scaled = Mul(q, scale)
            keys = Transpose <perm = [0, 1, 3, 2]> (k)
            logits = MatMul(scaled, keys)
            shares = Softmax <axis = -1> (logits)
            attended = MatMul(shares, v)
        }},
        else_branch = landmarks () => (float[?, ?, ?, ?] joined) {{
            shape = Shape(q)
            head_shape = Shape <start = 2> (q)
            any = Constant <value_ints = [-1]> ()
            row_of_heads = Concat <axis = 0> (any, head_shape)
            qs = Reshape(q, row_of_heads)
            ks = Reshape(k, row_of_heads)
            vs = Reshape(v, row_of_heads)
            ys = Scan(qs, ks, vs) <
                num_scan_inputs = 3,
                body = head (float[?, ?] q1, float[?, ?] k1, float[?, ?] v1) => (float[?, ?] y1) {{
                    y1 = {domain}.{name}Head(q1, k1, v1, grid)
                }}
            >
            joined = Reshape(ys, shape)
        }}
    >
}}
"""


def fill_in(model: onnx_ir.Model, cases: dict[Case, str]) -> None:
    """Replaces each placeholder with standard operators. Blocks that are alike share one trace."""
    for case, name in cases.items():
        settings = {"exact_below": case.options.exact_below, "scale": case.scale}
        choice = _CHOICE.format(domain=DOMAIN, opset=graph.OPSET, name=name, **settings)
        for definition in (onnx.parser.parse_function(choice), _one_head(case, f"{name}Head")):
            function = onnx_ir.serde.deserialize_function(definition)
            model.functions[function.identifier()] = function
    graph.inline(model)


class _Head(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case

    def forward(self, q: Tensor, k: Tensor, v: Tensor, grid: Tensor) -> Tensor:
        (height, width), (_, prefix, scale, options) = grid.shape, self.case
        # Nothing is cut off: this tells the tracer how the number of tokens follows from the grid.
        q, k, v = (x.narrow(0, 0, prefix + height * width)[None, None] for x in (q, k, v))
        return attention.attend(q, k, v, (height, width), scale, options.landmarks, options.window)[0, 0]


def _one_head(case: Case, name: str) -> onnx.FunctionProto:
    grid = torch.zeros(37, 43)
    tokens = case.num_prefix_tokens + grid.numel() + 1
    inputs = {part: (torch.zeros(tokens, case.width), {0: "tokens"}) for part in "qkv"}
    traced = graph.trace(_Head(case).eval(), inputs | {"grid": (grid, {0: "rows", 1: "columns"})}, ["y"])
    body = onnx_ir.to_proto(traced).graph
    constants = [onnx.helper.make_node("Constant", [], [one.name], value=one) for one in body.initializer]
    opsets = [onnx.helper.make_opsetid("", graph.OPSET)]
    return onnx.helper.make_function(DOMAIN, name, [*inputs, "grid"], ["y"], [*constants, *body.node], opsets)

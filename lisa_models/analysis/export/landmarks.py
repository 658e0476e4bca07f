"""Landmark attention in standard operators, with its check.

A trace cannot hold a choice that depends on the data. So one level of one head is traced from the operator's
own steps, and the loops over heads and levels are written here. One head at a time also bounds the memory.
"""

import functools
from collections.abc import Iterable
from types import SimpleNamespace

import onnx
import onnx_ir
import torch
from torch import Tensor, nn

from lisa_models.analysis.export import graph
from lisa_models.ops.landmark import planning, portable
from lisa_models.ops.landmark.placeholder import DOMAIN, Case

# A file pays in full for a level that fails, so it starts generously, and then doubles all three.
FIRST_LEVEL = planning.Level(groups=128, exact_keys=256, clusters=64)
LEVELS = 3  # every group scores every key, so the last level bounds the memory
TOKENS_PER_CLUSTER = 64  # with fewer, exact softmax is clearly faster, and its matrix is still small
EXACT_ROWS = 512  # the queries that exact softmax serves at once in a head that passes no level

_ATTENTION = """
<domain: "{domain}", opset_import: ["": {opset}, "{domain}": 1]>
{name} (unscaled, k, v) => (y) {{
    scale = Constant <value = float {{{scale:.9e}}}> ()
    limit = Constant <value = int64[1] {{{limit}}}> ()
    q = Mul(unscaled, scale)
    queries = Shape <start = 2, end = 3> (q)
    keys = Shape <start = 2, end = 3> (k)
    tokens = Min(queries, keys)
    is_small = Less(tokens, limit)
    y = If(is_small) <
        then_branch = small () => (float[?, ?, ?, ?] attended) {{
            columns = Transpose <perm = [0, 1, 3, 2]> (k)
            logits = MatMul(q, columns)
            shares = Softmax <axis = -1> (logits)
            attended = MatMul(shares, v)
        }},
        else_branch = large () => (float[?, ?, ?, ?] joined) {{
            yes = Constant <value = bool {{1}}> ()
            tolerance = Constant <value = float {{{tolerance:.9e}}}> ()
            qs, ks, vs, answers, spreads = {domain}.{name}Probes(q, k, v)
            heads = Size(spreads)
            ys = Loop(heads, yes) <body = head (int64 i, bool go) => (bool on, float[?, ?] y1) {{
                on = Identity(go)
                q1 = Gather(qs, i)
                k1 = Gather(ks, i)
                v1 = Gather(vs, i)
                wanted = Gather(answers, i)
                spread = Gather(spreads, i)
                allowed = Mul(spread, tolerance)
                y1 = {domain}.{name}Head(q1, k1, v1, wanted, allowed, tokens)
            }}>
            leading = Shape <end = 3> (q)
            width = Shape <start = 3> (v)
            shape = Concat <axis = 0> (leading, width)
            joined = Reshape(ys, shape)
        }}
    >
}}
"""

_HEAD = """
<domain: "{domain}", opset_import: ["": {opset}, "{domain}": 1]>
{name}Head (q, k, v, wanted, allowed, tokens) => (y) {{
    yes = Constant <value = bool {{1}}> ()
    levels = Constant <value = int64 {{{levels}}}> ()
    first = Constant <value = int64[1] {{{clusters}}}> ()
    per_cluster = Constant <value = int64 {{{tokens_per_cluster}}}> ()
    most = Div(tokens, per_cluster)
    unused, near, error = Loop(levels, yes, first, v, allowed) <
        body = level (int64 i, bool go, int64[1] clusters, float[?, ?] last_result, float last_error)
            => (bool again, int64[1] more, float[?, ?] result, float measured) {{
            size = ConstantOfShape(clusters)
            result, measured = {domain}.{name}Level(q, k, v, wanted, size)
            passes = LessOrEqual(measured, allowed)
            fails = Not(passes)
            more = Add(clusters, clusters)
            fits = LessOrEqual(more, most)
            pays = Squeeze(fits)
            again = And(fails, pays)
        }}
    >
    is_near = LessOrEqual(error, allowed)
    y = If(is_near) <
        then_branch = approximate () => (float[?, ?] kept) {{ kept = Identity(near) }},
        else_branch = exact () => (float[?, ?] attended) {{
            zero = Constant <value = int64[1] {{0}}> ()
            rows = Constant <value = int64[1] {{{rows}}}> ()
            queries = Shape <end = 1> (q)
            padded = Add(queries, rows)
            count = Div(padded, rows)
            pieces = Squeeze(count)
            columns = Transpose(k)
            padding = Concat <axis = 0> (zero, zero, rows, zero)
            longer = Pad(q, padding)
            results = Loop(pieces, yes) <body = piece (int64 j, bool go_on) => (bool on, float[?, ?] mixed) {{
                on = Identity(go_on)
                start = Mul(rows, j)
                end = Add(start, rows)
                some = Slice(longer, start, end)
                logits = MatMul(some, columns)
                shares = Softmax <axis = -1> (logits)
                mixed = MatMul(shares, v)
            }}>
            flat = Flatten <axis = 2> (results)
            attended = Slice(flat, zero, queries)
        }}
    >
}}
"""


def limit(case: Case) -> int:
    """The number of tokens from which a file tries landmarks."""
    return max(case.options.exact_below, TOKENS_PER_CLUSTER * FIRST_LEVEL.clusters)


def fill_in(model: onnx_ir.Model, cases: Iterable[Case]) -> None:
    """Replaces each placeholder with standard operators. Blocks that are alike share one trace."""
    for index, case in enumerate(cases):
        name = f"Landmark{index}"
        settings = {
            **{"domain": DOMAIN, "opset": graph.OPSET, "name": name, "rows": EXACT_ROWS},
            **{"scale": case.scale, "tolerance": case.options.tolerance, "limit": limit(case)},
            **{"levels": LEVELS, "clusters": FIRST_LEVEL.clusters, "tokens_per_cluster": TOKENS_PER_CLUSTER},
        }
        written = [onnx.parser.parse_function(text.format(**settings)) for text in (_ATTENTION, _HEAD)]
        for definition in (*written, *_traced(name, case.width, case.value_width)):
            function = onnx_ir.serde.deserialize_function(definition)
            model.functions[function.identifier()] = function
    graph.inline(model)


class _Probes(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """For each head of each picture: q, k and v, the probes' exact results, and their spread."""
        wanted, spread = planning.probe(q, k, v)
        return tuple(x.flatten(0, 1) for x in (q, k, v, wanted, spread[:, None].expand(q.shape[:2])))


class _Level(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, wanted: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """A head's result, and the norm of its probes' error. `size` is as long as there are clusters."""
        level = planning.Level(*(count // FIRST_LEVEL.clusters * size.shape[0] for count in FIRST_LEVEL))
        steps = SimpleNamespace(assign=portable.assign, attend_groups=portable.attend_all_groups)
        y = planning.attend_head(q, k, v, planning.plan_at(level, q, k, steps), steps)
        return y, (y.index_select(0, planning.probes_of(q)) - wanted).square().sum().sqrt()


@functools.cache
def _traced(name: str, width: int, value_width: int) -> list[onnx.FunctionProto]:
    head = {
        "q": (torch.zeros(5003, width), {0: "queries"}),
        "k": (torch.zeros(5101, width), {0: "keys"}),
        "v": (torch.zeros(5101, value_width), {0: "keys"}),
    }
    heads = {
        part: (x.repeat(2, 3, 1, 1), {0: "batch", 1: "heads", 2: axes[0]}) for part, (x, axes) in head.items()
    }
    head["wanted"] = (torch.zeros(planning.PROBES, value_width), {})
    head["size"] = (torch.zeros(FIRST_LEVEL.clusters), {0: "clusters"})
    return [
        _function(f"{name}Probes", _Probes(), heads, ["qs", "ks", "vs", "answers", "spreads"]),
        _function(f"{name}Level", _Level(), head, ["y", "error"]),
    ]


def _function(name: str, module: nn.Module, inputs: graph.Inputs, outputs: list[str]) -> onnx.FunctionProto:
    body = onnx_ir.to_proto(graph.trace(module.eval(), inputs, outputs)).graph
    constants = [onnx.helper.make_node("Constant", [], [one.name], value=one) for one in body.initializer]
    opsets = [onnx.helper.make_opsetid("", graph.OPSET)]
    return onnx.helper.make_function(DOMAIN, name, list(inputs), outputs, [*constants, *body.node], opsets)

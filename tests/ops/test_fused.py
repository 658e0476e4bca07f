"""The fused backends as citizens of PyTorch."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lisa_models import LiSAAttention, use_backend
from lisa_models.analysis.bench.meters import kept_bytes
from lisa_models.ops.lisa.operands import Weights
from tests.ops.agreement import Case, assert_agree, layer_results, targets

fused = targets("native", "triton")
CASE = Case((5, 6), prefix=1, table=(3, 4))
LAYOUT = [2, 5, 6, 1, 3, 3]


def built(device, case=CASE):
    layer, x = case.build()
    return layer.to(device), x.to(device), torch.randn(x.shape, device=device)


def operands(device):
    shapes = [
        (2, 31, 48),
        (5, 6, 16),
        (1, 16),
        (16,),
        (8, 16),
        (8,),
        (3, 8),
        (3,),
        None,
        (1,),
        (8, 1, 5, 5),
        (8,),
    ]
    qkv, *weights = (shape and torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    return qkv, Weights(*weights)


@fused
def test_opcheck(backend, device):
    qkv, weights = operands(device)
    torch.library.opcheck(torch.ops.lisa_models.attend.default, (backend, LAYOUT, qkv, *weights))
    inputs = [None if tensor is None else tensor.detach() for tensor in (qkv, *weights)]
    y, norms, state = torch.ops.lisa_models.attend(backend, LAYOUT, *inputs)
    arguments = (backend, LAYOUT, torch.randn_like(y), norms, state, *inputs)
    torch.library.opcheck(torch.ops.lisa_models.attend_backward.default, arguments)


@pytest.mark.parametrize("name", Weights._fields[:-1])
@pytest.mark.parametrize("fault", ["short", "integer", "elsewhere"])
def test_a_bad_weight_never_reaches_the_kernel(name, fault):
    qkv, weights = operands("cpu")
    good = torch.ones(2, 2, 31, 3) if name == "hop_weights" else getattr(weights, name)
    bad = {"short": good[..., :-1], "integer": good.int(), "elsewhere": good.to("meta")}[fault]
    with pytest.raises(ValueError, match="must"):
        torch.ops.lisa_models.attend("native", LAYOUT, qkv, *weights._replace(**{name: bad}))


@pytest.mark.parametrize(
    "layout",
    [[3, 5, 6, 1, 3, 3], [2, 6, 6, 1, 3, 3], [2, 4, 8, -1, 3, 3], [2, 5, 6, 1, 2, 3], [0, 5, 6, 1, 3, 3]],
)
def test_a_bad_layout_never_reaches_the_kernel(layout):
    qkv, weights = operands("cpu")
    with pytest.raises(ValueError, match=r"must|match|need"):
        torch.ops.lisa_models.attend("native", layout, qkv, *weights)


@fused
def test_strided_operands(backend, device):
    qkv, weights = operands(device)
    strided = [x if x is None else x.repeat_interleave(2, -1)[..., ::2] for x in (qkv, *weights)]
    expected = torch.ops.lisa_models.attend(backend, LAYOUT, qkv, *weights)[0]
    assert torch.equal(torch.ops.lisa_models.attend(backend, LAYOUT, *strided)[0], expected)


@targets("portable", "native", "triton")
def test_an_empty_batch(backend, device):
    layer, x, grad_y = built(device)
    results = layer_results(layer, x[:0], CASE.grid, grad_y[:0], backend)
    assert results["y"].shape == (0, 31, 16)
    assert not results["scale"].any()


@fused
@pytest.mark.parametrize(("dim", "heads", "side", "prefix"), [(192, 3, 14, 1), (64, 2, 56, 0)])
def test_little_is_kept_for_the_backward_pass(backend, device, dim, heads, side, prefix):
    layer = LiSAAttention(dim, heads, (side, side), prefix).to(device)
    x = torch.randn(1, prefix + side * side, dim, device=device, requires_grad=True)
    with use_backend(backend):
        assert 5 <= kept_bytes(lambda: layer(x, (side, side)), layer.parameters()) / x.nbytes <= 6.5


@targets("portable", "native", "triton")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_on_the_forward_backend(backend, device, reentrant):
    layer, x, grad_y = built(device)
    expected = layer_results(layer, x, CASE.grid, grad_y, backend)
    with use_backend(backend):
        y = checkpoint(layer, x.requires_grad_(), CASE.grid, use_reentrant=reentrant)
    with use_backend("reference"):
        y.backward(grad_y)
    assert torch.equal(x.grad, expected["x"])


@fused
def test_one_compiled_graph_serves_many_sizes(backend, device):
    torch.compiler.reset()
    layer, _, _ = built(device)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch._dynamo.config.patch(recompile_limit=3):
        for grid in [(5 + step, 20 - step) for step in range(10)]:
            x = torch.randn(2, 1 + grid[0] * grid[1], 16, device=device)
            grad_y = torch.randn_like(x)
            actual = {
                name.removeprefix("_orig_mod."): value
                for name, value in layer_results(compiled, x, grid, grad_y, backend).items()
            }
            assert_agree(actual, layer_results(layer, x, grid, grad_y, backend), 1e-4)


@fused
def test_compiled_code_keeps_the_fused_kernel(backend, device):
    torch.compiler.reset()
    layer, x, _ = built(device)
    graphs = []
    compiled = torch.compile(
        layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with use_backend("auto"):
        compiled(x, CASE.grid)
    assert f"lisa_models.attend('{backend}'" in graphs[0]


@fused
def test_second_derivatives(backend, device):
    layer, x, _ = built(device)

    def penalty_gradient(name):
        with use_backend(name):
            y = layer(x.requires_grad_(), CASE.grid)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return {"weight": torch.autograd.grad(slope.square().sum(), layer.qkv.weight)[0]}

    assert_agree(penalty_gradient("auto"), penalty_gradient("reference"), 1e-3)
    with pytest.raises(RuntimeError, match="no second derivative"):
        penalty_gradient(backend)


@fused
def test_results_repeat_exactly_in_deterministic_mode(backend, device):
    """That mode also fills fresh memory with NaN, which exposes anything read before it is written."""
    case = Case((61, 47), width=32, prefix=1, table=(14, 14))
    layer, x, grad_y = built(device, case)
    expected = layer_results(layer, x, case.grid, grad_y, backend)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (layer_results(layer, x, case.grid, grad_y, backend) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert_agree(first, expected, 1e-3)

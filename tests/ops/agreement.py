"""Comparing a backend with the dense formulas in fp64: the output and every gradient."""

import copy
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import strategies as st

from lisa_models import LiSAAttention, use_backend
from lisa_models.ops import lisa_attention


@dataclass
class Case:
    grid: tuple[int, int]
    heads: int = 2
    width: int = 8
    prefix: int = 0
    batch: int = 2
    table: tuple[int, int] | None = None
    options: dict = field(default_factory=dict)

    def __str__(self):
        options = "".join(f"-{name}={value}" for name, value in self.options.items())
        return f"{self.batch}x{self.grid[0]}x{self.grid[1]}+{self.prefix}-{self.heads}x{self.width}{options}"

    def build(self):
        """A layer in which no parameter is at its zero start, and an input for it."""
        dim = self.heads * self.width
        layer = LiSAAttention(dim, self.heads, self.table or self.grid, self.prefix, **self.options)
        for parameter in layer.parameters(recurse=False):
            torch.nn.init.normal_(parameter, std=0.5)
        return layer, torch.randn(self.batch, self.prefix + self.grid[0] * self.grid[1], dim)


# Between them: every option, ragged and multiple tiles, and head widths on and off the vector size.
CASES = [
    Case((14, 14), heads=3, width=64, prefix=1, batch=1),
    Case((11, 19), width=32, table=(4, 5)),
    Case((1, 1), prefix=2),
    Case((1, 37), heads=3, width=5, batch=3),
    Case((23, 1), heads=1, width=20, prefix=3),
    Case((5, 6), options={"truncation": 1}),
    Case((5, 6), options={"truncation": 2, "local_window": 5, "dwc_kernel_size": 3}),
    Case((5, 6), prefix=1, options={"truncation": 5, "lepe": True, "use_key_pos": False}),
    Case((5, 6), options={"alpha": 0, "focus_power": 1}),
    Case((5, 6), prefix=1, options={"alpha": 1, "dwc_kernel_size": 0, "focus_power": 4}),
    Case((5, 6), options={"alpha": 0, "truncation": 1, "dwc_kernel_size": 7}),
    Case((5, 6), options={"alpha": 0, "dwc_kernel_size": 0, "truncation": 4}),
    Case((5, 6), prefix=1, options={"alpha": 0.3, "hop_weighting": "geometric", "feature_map": "elu"}),
]


@st.composite
def random_cases(draw):
    def maybe(**choices):
        drawn = {name: draw(st.sampled_from([None, None, *values])) for name, values in choices.items()}
        return {name: value for name, value in drawn.items() if value is not None}

    options = maybe(
        alpha=[0, 0.3, 1],
        feature_map=["elu"],
        focus_power=[1, 2, 2.5],
        dwc_kernel_size=[0, 1, 3, 7],
        use_key_pos=[False],
        lepe=[True],
    )
    if options.get("alpha") != 1:
        options |= maybe(truncation=[1, 2, 4, 6], hop_weighting=["geometric"])
    if options.get("alpha") != 0:
        options |= maybe(local_window=[1, 5, 7])
    sides = st.tuples(st.integers(1, 19), st.integers(1, 19))
    return Case(
        grid=draw(sides),
        heads=draw(st.integers(1, 3)),
        width=draw(st.sampled_from([3, 8, 17, 32, 48, 64])),
        prefix=draw(st.integers(0, 5)),
        batch=draw(st.integers(1, 3)),
        table=draw(st.none() | sides),
        options=options,
    )


def layer_results(layer, x, grid, grad_y, backend):
    x = x.detach().requires_grad_()
    with use_backend(backend):
        y = layer(x, grid)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    grads = torch.autograd.grad(y, [x, *parameters], grad_y.to(y))
    return dict(zip(["y", "x", *names], [y, *grads], strict=True))


def relative_errors(actual, expected):
    """Relative to each tensor's norm. The floor is for gradients that are exactly zero."""
    return {
        name: ((actual[name].to(truth) - truth).norm() / truth.norm().clamp_min(0.05)).item()
        for name, truth in expected.items()
    }


def assert_agree(actual, expected, tolerance):
    for name, error in relative_errors(actual, expected).items():
        assert error < tolerance, f"{name} is off by {error:.1e}"


def check_layer(case, backend, device="cpu", dtype=torch.float32, tolerance=1e-4):
    torch.manual_seed(0)
    layer, x = case.build()
    layer, x, grad_y = layer.to(device, dtype), x.to(device, dtype), torch.randn_like(x).to(device, dtype)
    exact = copy.deepcopy(layer).double()
    # On any backend, the projection's rounding flips the gate's ReLUs, and a query whose only positive
    # channel is near zero magnifies it a thousandfold. So the oracle starts from the same rounded qkv.
    rounded = layer.qkv(x).detach()
    exact.qkv.register_forward_hook(lambda _, __, qkv: qkv + (rounded - qkv.detach()))
    expected = layer_results(exact, x.double(), case.grid, grad_y, "reference")
    if dtype != torch.float32:  # one token's gradient, which a single ReLU flipped by rounding can swing
        expected.pop("key_pos_prefix", None)
    assert_agree(layer_results(layer, x, case.grid, grad_y, backend), expected, tolerance)


def check_operator(backend, device="cpu", hops=3, prefix=2, window=3):
    """The bare operator, on inputs that are not contiguous."""
    grid, shape = (4, 7), (2, 28 + prefix, 3, 12)
    inputs = [torch.rand(shape), torch.rand(shape), torch.randn(shape), torch.rand(*shape[:3], 2 * hops)]
    inputs = [x.transpose(1, 2)[..., ::2].to(device) for x in inputs] + [torch.tensor(0.3, device=device)]
    grad_y = torch.randn(inputs[0].shape[::-1], device=device).permute(3, 2, 1, 0)

    def results(backend, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        with use_backend(backend):
            y = lisa_attention(*leaves[:4], grid, leaves[4], num_prefix_tokens=prefix, local_window=window)
        grads = torch.autograd.grad(y, leaves, grad_y.to(dtype))
        return dict(zip(["y", "q", "k", "v", "hop_weights", "alpha"], [y, *grads], strict=True))

    assert_agree(results(backend, torch.float32), results("reference", torch.float64), 1e-4)


def targets(*names):
    """Parametrises `backend` and `device`. `portable-gpu` and `triton` need a GPU."""
    on_gpu = {"portable-gpu": "portable", "triton": "triton"}
    choices = [
        pytest.param(on_gpu[name], "cuda", marks=pytest.mark.gpu, id=name)
        if name in on_gpu
        else pytest.param(name, "cpu", id=name)
        for name in names
    ]
    return pytest.mark.parametrize(("backend", "device"), choices)

"""Each private name of PyTorch that the package relies on still means what it did."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lisa_models.ops import torch_internals


def answers_under(run, question):
    """What `question` answers inside the function that `run` is given, and then in a plain call."""
    answers = []

    def function(x):
        answers.append(question(x))
        return x * 2

    run(function)
    function(torch.ones(2))
    return answers


def test_is_exported():
    def export(function):
        module = type("Module", (nn.Module,), {"forward": lambda _, x: function(x)})
        torch.export.export(module(), (torch.ones(2),))

    assert answers_under(export, lambda _: torch_internals.is_exported()) == [True, False]


def test_is_transformed():
    def forward_mode(function):
        with forward_ad.dual_level():
            function(torch.ones(2))

    for run in (forward_mode, lambda function: torch.func.vmap(function)(torch.ones(2))):
        assert answers_under(run, lambda _: torch_internals.is_transformed()) == [True, False]


def test_is_intercepted():
    with FlopCounterMode(display=False):
        assert torch_internals.is_intercepted()
    assert not torch_internals.is_intercepted()


def test_is_in_backward_pass():
    def backward(function):
        x = torch.ones(2, requires_grad=True)
        x.register_hook(function)
        x.sum().backward()

    assert answers_under(backward, lambda _: torch_internals.is_in_backward_pass()) == [True, False]


def test_is_batched():
    def batched_backward(function):
        x = torch.ones(2, requires_grad=True)
        y = x.sin()
        y.register_hook(function)
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)

    for run in (batched_backward, lambda function: torch.func.vmap(function)(torch.ones(2))):
        assert answers_under(run, torch_internals.is_batched) == [True, False]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # which is never reset
    module = nn.Sequential(nn.Sequential(nn.ReLU()))
    for register in (
        getattr(module, f"register_{kind}_hook"),
        getattr(module[0][0], f"register_{kind}_hook"),
        getattr(nn.modules.module, f"register_module_{kind}_hook"),
    ):
        with register(lambda *_: None):
            assert torch_internals.has_hooks(module)
        assert not torch_internals.has_hooks(module)


def test_parts_of():
    module = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Tanh()), None)
    assert torch_internals.parts_of(module) == list(module.children())


def test_has_own_hooks():
    module = nn.Identity()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not torch_internals.has_own_hooks(module)
    with module.register_forward_hook(lambda *_: None):
        assert torch_internals.has_own_hooks(module)


def test_backward_step():
    x, steps = torch.ones(2, requires_grad=True), []
    y = x.sin()
    z = y.sin()
    for tensor in (y, z):
        tensor.register_hook(lambda _: steps.append(torch_internals.backward_step()))
    for _ in range(2):
        z.sum().backward(retain_graph=True)
    assert len(set(steps) - {None}) == 4 and torch_internals.backward_step() is None


def test_never_compiled_alone():
    @torch_internals.never_compiled_alone
    def mark(x):
        return x + torch.compiler.is_compiling()

    def caller(x):
        return mark(x)

    assert torch.compile(mark, backend="eager")(torch.zeros(1)) == 0
    assert torch.compile(caller, backend="eager")(torch.zeros(1)) == 1


def test_a_mode_sees_fused_attention_inside_a_compiled_checkpoint():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 2 * args[0] if func is torch_internals.FUSED_ATTENTION else func(*args, **(kwargs or {}))

    def attend(x):
        with Doubling():
            return nn.functional.scaled_dot_product_attention(x, x, x)

    def block(x):
        return checkpoint(lambda x: torch_internals.call_with_side_effects(attend, x), x, use_reentrant=False)

    x = torch.randn(1, 1, 3, 4, requires_grad=True)
    assert torch.equal(torch.compile(block, backend="eager", fullgraph=True)(x), 2 * x)

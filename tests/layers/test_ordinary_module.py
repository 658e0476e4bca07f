"""Tools that wrap, replace or hook modules, each as its own library applies it."""

import copy

import pytest
import timm
import torch
from timm.layers import Mlp
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from lisa_models import use_backend
from lisa_models.ops.lisa import fused
from tests.ops.agreement import CASES, assert_agree, layer_results

PYRAMID = {"depths": (1, 1), "embed_dims": (32, 64)}
MODELS = {
    "lisa": ("lisa_deit_tiny", {}),
    "flatten": ("lisa_deit_tiny", {"attention": "flatten"}),
    "lisa_angular": ("lisa_deit_tiny", {"attention": "lisa_angular"}),
    "agent": ("lisa_deit_tiny", {"attention": "agent"}),
    "pola": ("lisa_deit_tiny", {"attention": "pola"}),
    "biformer": ("lisa_biformer_tiny", PYRAMID),
}


@pytest.fixture(params=MODELS)
def model(request):
    name, options = MODELS[request.param]
    layout = {"depth": 2, "embed_dim": 24, "patch_size": 8} if "deit" in name else {}
    model = timm.create_model(name, img_size=32, num_classes=5, **layout, **options).eval()
    with torch.no_grad():  # far enough from the start for every part to matter
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture
def images():
    return torch.randn(2, 3, 32, 48)


def test_every_lora_adapter_learns_and_merging_changes_nothing(model, images):
    peft = pytest.importorskip("peft")
    keys, before = list(model.state_dict()), model(images)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    y = adapted(images)
    y.square().sum().backward()
    adapters = {name: p for name, p in adapted.named_parameters() if p.requires_grad}
    assert any("gate.fc2" in name for name in adapters) == any(".gate." in key for key in keys)
    assert [name for name, p in adapters.items() if p.grad is None or not p.grad.any()] == []
    with adapted.disable_adapter():
        torch.testing.assert_close(adapted(images), before, rtol=1e-4, atol=1e-4)
    merged = adapted.merge_and_unload()
    assert list(merged.state_dict()) == keys
    torch.testing.assert_close(merged(images), y, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@torch.no_grad()
def test_dynamic_quantisation(model, images):
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not any(type(module) is nn.Linear for module in quantised.modules())
    y, expected = quantised(images), model(images)
    assert 0 < (y - expected).norm() < 0.1 * expected.norm()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantised_layer_scripts():
    layer, x = CASES[7].build()
    quantised = torch.ao.quantization.quantize_dynamic(layer.eval(), {nn.Linear})
    with torch.no_grad():
        y, expected = torch.jit.script(quantised)(x), quantised(x)
    assert (y - expected).norm() < 0.01 * expected.norm()


def test_a_pruned_model_trains_and_keeps_its_output_once_pruning_is_final(model, images):
    pruned = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    prune.global_unstructured([(module, "weight") for module in pruned], prune.L1Unstructured, amount=0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
    assert all(module.weight_orig.grad is not None for module in pruned)
    y = model(images)
    for module in pruned:
        prune.remove(module, "weight")
    torch.testing.assert_close(model(images), y, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_offloading(model, images):
    accelerate = pytest.importorskip("accelerate")
    expected = model(images)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert all(parameter.is_meta for parameter in model.parameters())
    for _ in range(2):
        torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gate", "gate.fc1", "gate.act", "gate.fc2", "dwc"])
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_a_hook_sees_its_module_and_can_change_the_result(name, backend):
    case = CASES[6]
    layer, x = case.build()
    grad_y, seen = torch.randn_like(x), []
    expected = layer_results(layer, x, case.grid, grad_y, backend)
    with layer.get_submodule(name).register_forward_hook(lambda *_: seen.append(name)):
        assert_agree(layer_results(layer, x, case.grid, grad_y, backend), expected, 1e-4)
    assert seen == [name]
    with layer.get_submodule(name).register_forward_hook(lambda _, __, y: 3 * y), use_backend(backend):
        assert not torch.allclose(layer(x, case.grid), expected["y"], atol=1e-4)


def convolution(layer, *arguments, **options):
    return nn.Conv2d(layer.dwc.groups, layer.dwc.groups, *arguments, **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.gate, "act", nn.Tanh()),
        lambda layer: setattr(layer.gate.drop1, "p", 1.0),
        lambda layer: setattr(layer.gate.fc2, "bias", None),
        lambda layer: setattr(layer.dwc, "padding_mode", "circular"),
        lambda layer: setattr(layer, "dwc", convolution(layer, 3, padding=1)),
        lambda layer: setattr(layer, "dwc", convolution(layer, (1, 5), 1, (0, 2), groups=layer.dwc.groups)),
        lambda layer: setattr(layer, "gate", Mlp(layer.gate.fc1.in_features, 7, 3, act_layer=nn.ReLU)),
        lambda layer: parametrizations.orthogonal(layer.gate.fc1),
    ],
)
def test_an_edited_part_acts_as_it_does_when_called(change):
    layer, x = CASES[6].build()
    change(layer)
    y = layer(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        torch.testing.assert_close(y, layer(x))


def test_the_kernel_does_everything_when_nothing_is_wrapped(monkeypatch):
    layer, x = CASES[6].build()
    layer.gate.register_forward_hook(lambda *_: None).remove()
    calls, forward = [], fused._forward
    monkeypatch.setattr(fused, "_forward", lambda *call: calls.append(call[3]) or forward(*call))
    copy.deepcopy(layer)(x)
    (weights,) = calls
    assert all(part is not None for part in (weights.scale, weights.fc1_weight, weights.conv_weight))


@pytest.mark.parametrize("case", CASES[4:], ids=str)
def test_the_flop_counter_counts_the_same_on_every_backend(case):
    layer, x = case.build()

    def counted(backend, calls_parts):
        counter = FlopCounterMode(display=False)
        with use_backend(backend), counter:
            if not calls_parts:  # its hooks, which follow the modules, would keep the gate out of the kernel
                counter.mod_tracker.__exit__()
            layer(x, case.grid)
        return counter.get_total_flops()

    assert counted("native", True) == counted("native", False) == counted("portable", True)


def test_the_flop_counter_counts_the_fused_backward_pass():
    layer, x = CASES[6].build()
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    counts, operators = counter.get_flop_counts()["Global"], torch.ops.lisa_models
    assert counts[operators.attend_backward] == 2 * counts[operators.attend] > 0

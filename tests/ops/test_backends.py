import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from lisa_models import LiSAAttention, use_backend
from lisa_models.ops import lisa_attention
from lisa_models.ops.dispatch import requested_backend
from lisa_models.ops.lisa.attention import backend_for, explain_choice
from lisa_models.ops.lisa.operands import Settings, Weights
from lisa_models.ops.native import library

SETTINGS = Settings(2, 2, 3, 0, 3)
QKV = torch.zeros(1, 6, 24)


def test_auto_takes_native_on_a_cpu():
    assert backend_for("auto", QKV, Weights(), SETTINGS) == "native"


@pytest.mark.parametrize(
    ("qkv", "settings", "reason"),
    [
        (QKV.double(), SETTINGS, "float64"),
        (QKV.to("meta"), SETTINGS, "runs on the CPU"),
        (QKV, SETTINGS._replace(infinite_beta=0.5), "infinite walk"),
    ],
)
def test_auto_falls_back_where_a_named_backend_raises(qkv, settings, reason):
    assert backend_for("auto", qkv, Weights(), settings) == "portable"
    with pytest.raises(RuntimeError, match=reason):
        backend_for("native", qkv, Weights(), settings)


def test_a_missing_kernel_is_explained(monkeypatch):
    monkeypatch.setattr(library, "INSTRUCTION_SET", "unbuilt")
    monkeypatch.setattr(library, "UNAVAILABLE", library._load()[1])
    backend, reason = explain_choice("cpu")
    assert backend == "portable"
    assert "install a C++ compiler" in reason


def test_windows_is_not_told_to_install_a_compiler(monkeypatch):
    monkeypatch.setattr(library, "INSTRUCTION_SET", "unbuilt")
    monkeypatch.setattr(library, "sys", SimpleNamespace(platform="win32"))
    reason = library._load()[1]
    assert "WSL" in reason and "install" not in reason


def test_a_block_inside_a_compiled_function_outlasts_a_graph_break():
    def run(x):
        with use_backend("reference"):
            x = x + 1
            torch._dynamo.graph_break()
            return x + 1, requested_backend()

    assert torch.compile(run, backend="eager")(QKV)[1] == "reference"
    assert requested_backend() == "auto"


def test_a_block_overrides_the_variable_and_ends_on_an_error(monkeypatch):
    monkeypatch.setenv("LISA_BACKEND", "portable")
    with pytest.raises(KeyError), use_backend("reference"):
        assert requested_backend() == "reference"
        raise KeyError
    assert requested_backend() == "portable"


def test_an_unknown_backend_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"'cuda'.*triton"), use_backend("cuda"):
        pass
    monkeypatch.setenv("LISA_BACKEND", "fast")
    with pytest.raises(ValueError, match="LISA_BACKEND 'fast'"):
        requested_backend()


def test_function_transforms_work_on_auto():
    layer, x = LiSAAttention(8, 2, (2, 3)), torch.randn(4, 6, 8, requires_grad=True)
    per_image = torch.func.vmap(torch.func.grad(lambda image: layer(image[None], (2, 3)).square().sum()))(x)
    torch.testing.assert_close(per_image, torch.autograd.grad(layer(x, (2, 3)).square().sum(), x)[0])


def test_an_export_holds_standard_operators_only():
    layer, x = LiSAAttention(8, 2, (2, 3)), torch.randn(2, 6, 8)
    program = torch.export.export(layer, (x, (2, 3)))
    assert not any("lisa_models" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x, (2, 3)), layer(x, (2, 3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": (3, 3)}, "3x3 grid .* 6 tokens"),
        ({"k": torch.ones(1, 2, 5, 4)}, "share one shape"),
        ({"hop_weights": torch.ones(1, 6, 3)}, "hop_weights must be"),
        ({"v": torch.ones(1, 2, 6, 4, dtype=torch.int64)}, "floating-point"),
        ({"alpha": 1.5}, "between 0 and 1"),
        ({"alpha": torch.ones(2)}, "one number"),
        ({"local_window": 2}, "odd"),
        ({"num_prefix_tokens": -3, "grid": (3, 3)}, "negative"),
    ],
)
def test_the_operator_names_a_bad_argument(changes, message):
    arguments = dict.fromkeys("qkv", torch.ones(1, 2, 6, 4)) | {
        "hop_weights": torch.ones(1, 2, 6, 3),
        "grid": (2, 3),
    }
    with pytest.raises(ValueError, match=message):
        lisa_attention(**arguments | changes)


def test_the_import_adds_nothing_heavy_to_torch_and_timm():
    program = (
        "import sys, timm; before = set(sys.modules); import lisa_models; print(*set(sys.modules) - before)"
    )
    added = {
        name.split(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    }
    assert "lisa_models" in added
    assert not added & {"triton", "matplotlib", "mmengine", "mmcv", "mmseg", "mmdet", "mhla", "typer"}


def test_a_named_backend_that_cannot_run_is_explained():
    with use_backend("native"):
        assert "cannot run: it runs on the CPU" in explain_choice("meta")[1]


def test_a_layer_used_twice_has_the_right_differentiable_gradients():
    layer, x = LiSAAttention(16, 2, (4, 5), 1), torch.randn(2, 21, 16)

    def gradients(backend):
        with use_backend(backend):
            loss = layer(layer(x, (4, 5)), (4, 5)).square().sum()
        return torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)

    torch.testing.assert_close(gradients("auto"), gradients("reference"), rtol=1e-3, atol=1e-4)


def test_tensors_without_memory_never_reach_the_kernel():
    layer, (x, other) = LiSAAttention(16, 2, (2, 3)), torch.randn(2, 1, 6, 16)

    def run(x):
        return layer(x, (2, 3))

    torch.testing.assert_close(make_fx(run)(x)(other), run(other))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert run(torch.randn(3, 6, 16)).shape == (3, 6, 16)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(run, x, vectorize=True), jacobian(run, x))

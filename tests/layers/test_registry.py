"""An attention from outside the package: the manual's own example."""

import inspect
import json
import sys
from unittest import mock

import pytest
import timm
import torch
from torch import nn

from lisa_models import linearize, register_attention
from lisa_models.errors import InputError
from lisa_models.layers import registry
from lisa_models.layers.agent import AgentAttention
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.folder import load_model_folder, read_model_config, save_model_folder
from tests.manual import commands, snippets
from tests.models.small import LAYOUTS, create, perturbed, without_gradient
from tests.training.commands import TINY, lisa, metrics, refusal
from tests.training.folders import write_classes

PAGE = "docs/attentions.md"


def forget():
    """As in a new process."""
    registry._LAYERS.pop("split", None)
    registry._OPTIONS.pop("temperature", None)
    sys.modules.pop("mine", None)


@pytest.fixture(autouse=True)
def example(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(snippets(PAGE)[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(registry._LAYERS), mock.patch.dict(registry._OPTIONS):
        yield
    forget()


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return __import__("mine")


def test_the_example_fits_in_20_lines():
    assert len(snippets(PAGE)[0].splitlines()) <= 20


def test_it_trains_saves_reloads_and_is_timed(tmp_path):
    write_classes(tmp_path / "photos", 10)
    train, score, bench = (words for words in commands(PAGE) if "--import" in words)
    lisa(*train, *TINY)
    history = metrics(tmp_path / "runs/split")
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert read_model_config("runs/split")["model_args"]["temperature"] == 0.5
    forget()
    assert "--import MODULE" in refusal("eval", "runs/split", "photos")
    assert json.loads(lisa(*score, "--json", "--precision=fp32").out)["top1"] == pytest.approx(
        history[-1]["val_top1"], abs=0.01
    )
    forget()
    lisa(*bench, "--subject=deit-layer", "--size=32", "--seconds=0", "--device=cpu", "--output=timed")
    found = json.loads((tmp_path / "timed/bench.json").read_text())["results"][-1]["rivals"]["split"]
    assert found["milliseconds"] > 0 and found["macs"] == 5 * 192 * (4 * 192 + 2 * 64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_host_takes_it(layout, mine, tmp_path):
    model, images = create(layout, attention="split", temperature=0.5), torch.randn(2, 3, 96, 64)
    assert {m.temperature for m in model.modules() if isinstance(m, mine.SplitSoftmax)} == {0.5}
    model(images).sum().backward()
    assert not without_gradient(model)
    save_model_folder(model, tmp_path / "saved")
    torch.testing.assert_close(load_model_folder(tmp_path / "saved")(images), model(images))


def test_linearize_puts_it_in_timms_vit(mine):
    model = timm.create_model("test_vit", depth=1, img_size=32)
    qkv = model.blocks[0].attn.qkv
    linearize(model, "split")(torch.randn(1, 3, 32, 32))
    assert [m.qkv for m in model.modules() if isinstance(m, mine.SplitSoftmax)] == [qkv]


@pytest.mark.parametrize("target", ["mine", "mine:SplitSoftmax"])
def test_an_entry_point_needs_no_import(target, tmp_path, monkeypatch):
    package = tmp_path / "mine-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[lisa_models.attentions]\nsplit = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "split" in registry.attention_names() and "mine" not in sys.modules
    assert create("deit", attention="split", temperature=2).blocks[0].attn.temperature == 2
    forget()
    rivals = ["--rival=lisa", "--rival=split", "--model-kwargs=temperature=2"]
    lisa("bench", *rivals, "--subject=deit-layer", "--size=32", "--seconds=0", "--device=cpu")


def test_what_cannot_be_registered_is_named(mine):
    with pytest.raises(ValueError, match="taken by lisa_models"):
        register_attention("lisa", mine.SplitSoftmax)
    with pytest.raises(TypeError, match="must take"):
        register_attention("other", nn.ReLU)
    with pytest.raises(TypeError, match="subclass"):
        register_attention("other", nn.ReLU())
    with pytest.raises(TypeError, match="takes temperature"):
        AttentionFactory("split", {"temprature": 2})


@pytest.mark.parametrize(("module", "message"), [("absent.py", "existing"), ("absent", "No module")])
def test_a_module_that_is_not_there_is_named(module, message):
    assert message in refusal("info", "lisa_deit_tiny", "--import", module)


def test_an_option_derived_from_each_stages_width_is_derived_again_on_loading(mine, tmp_path):
    class Derived(mine.SplitSoftmax):
        def __init__(self, dim, num_heads, grid, prefix, temperature=None):
            super().__init__(dim, num_heads, grid, prefix, temperature or 1 / dim)
            self.options = {"temperature": self.temperature}

    register_attention("derived", Derived)
    save_model_folder(create("pvt", attention="derived"), tmp_path / "saved")
    stages = load_model_folder(tmp_path / "saved").stages
    assert [stage.blocks[0].attn.temperature for stage in stages] == [1 / 8, 1 / 16, 1 / 24, 1 / 32]
    assert create("deit", attention="derived").resolved_options()["temperature"] == 1 / 16


def test_a_layer_keeps_its_own_defaults_and_its_tuples(mine, tmp_path):
    class Local(mine.SplitSoftmax):
        def __init__(self, dim, num_heads, grid, prefix, taps=(3, 5), lepe=True):
            super().__init__(dim, num_heads, grid, prefix)
            self.given = taps, lepe

    register_attention("local", Local)
    save_model_folder(create("deit", attention="local"), tmp_path / "saved")
    assert read_model_config("saved")["model_args"]["taps"] == [3, 5]
    assert load_model_folder(tmp_path / "saved").blocks[0].attn.given == ((3, 5), True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layers_own_start_outlasts_the_hosts(layout, mine):
    class Quiet(mine.SplitSoftmax):
        def reset_parameters(self):
            nn.init.constant_(self.proj.weight, 0.25)

    def starts():
        return {w for m in model.modules() if isinstance(m, Quiet) for w in m.proj.weight.unique().tolist()}

    register_attention("quiet", Quiet)
    model = create(layout, attention="quiet")
    assert starts() == {0.25}
    perturbed(model).init_weights()
    assert starts() == {0.25}


def test_linearize_leaves_a_complex_buffer_complex(mine):
    class Turning(mine.SplitSoftmax):
        def __init__(self, *layout):
            super().__init__(*layout)
            self.register_buffer("turn", torch.tensor([1j]))

    register_attention("turning", Turning)
    for model in (timm.create_model("test_vit", depth=1), create("deit")):
        assert linearize(model, "turning").blocks[0].attn.turn.tolist() == [1j]


def test_our_vit_refuses_a_qkv_of_another_width(mine):
    class Narrow(mine.SplitSoftmax):
        def __init__(self, dim, *layout):
            super().__init__(dim, *layout)
            self.qkv = nn.Linear(dim, 3 * dim // 2)

    register_attention("narrow", Narrow)
    with pytest.raises(InputError, match="weights would be lost"):
        linearize(create("deit"), "narrow")


def test_a_subclass_of_ours_can_add_an_option():
    class Scaled(AgentAttention):
        def __init__(self, *layout, gain=1, **options):
            super().__init__(*layout, **options)
            self.gain = gain

    register_attention("scaled", Scaled)
    layer = create("deit", attention="scaled", gain=2, num_agents=4).blocks[0].attn
    assert (layer.gain, layer.agents_per_side) == (2, 2)


def test_an_option_that_a_host_would_take_is_refused(mine):
    class Windowed(mine.SplitSoftmax):
        def __init__(self, *layout, window_size=3): ...

    with pytest.raises(InputError, match="rename it, as in windowed_window_size"):
        register_attention("windowed", Windowed)
    for layout in LAYOUTS:
        hosts = [kind for kind in type(create(layout)).__mro__ if kind.__module__.startswith("lisa_models")]
        parameters = [p for host in hosts for p in inspect.signature(host).parameters.values()]
        keywords = {p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD}
        assert {"img_size", "num_heads"} <= keywords <= set(registry.HOST_OPTIONS)

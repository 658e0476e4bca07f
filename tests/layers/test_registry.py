"""An attention from outside the package: the manual's own example."""

import json
import sys

import pytest
import timm
import torch
from torch import nn

from lisa_models import linearize, register_attention
from lisa_models.layers import registry
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.folder import load_model_folder, read_model_config, save_model_folder
from tests.manual import snippets
from tests.models.small import LAYOUTS, create, without_gradient
from tests.test_manual import commands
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
    assert json.loads(lisa(*score, "--json").out)["top1"] == pytest.approx(history[-1]["val_top1"], abs=0.01)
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

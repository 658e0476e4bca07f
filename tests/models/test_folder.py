import json
import os
from itertools import product

import pytest
import timm
import torch

from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTIONS
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import amended_options, load_model_folder, read_model_config, save_model_folder
from tests.models.small import LAYOUTS, create, perturbed, two_levels

NAMES = ["tench", "église", "[b]", "$x$", "a/b", " ", "0"]


@pytest.fixture
def folder(tmp_path):
    save_model_folder(create("deit"), tmp_path / "saved model", class_names=NAMES, extra={"teacher": "dino"})
    return tmp_path / "saved model"


@pytest.mark.parametrize(
    ("layout", "attention"),
    sorted({*product(["pvt"], ATTENTIONS), *product(LAYOUTS, ["lisa", "softmax", "landmark", "agent"])}),
)
def test_timm_opens_a_saved_model(layout, attention, tmp_path):
    model = perturbed(two_levels(layout, attention=attention, in_chans=1, img_size=(32, 64)))
    save_model_folder(model, tmp_path, class_names=NAMES, preprocessing={"mean": (0.3,), "std": (0.2,)})
    opened = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    x = torch.randn(2, 1, 32, 64)
    assert torch.equal(opened(x), model(x))
    assert opened.pretrained_cfg["label_names"] == NAMES
    settings = timm.data.resolve_model_data_config(opened)
    assert (tuple(settings["input_size"]), tuple(settings["mean"])) == ((1, 32, 64), (0.3,))


def test_defaults_are_saved_too(folder):
    config = read_model_config(folder)
    assert config["format_version"] == 1 and config["extra"] == {"teacher": "dino"}
    assert config["model_args"].items() >= {"attention": "lisa", "truncation": 3, "local_window": 3}.items()


def test_changes_after_construction_are_saved(tmp_path):
    model = perturbed(create("deit", attention="softmax"))
    model.reset_classifier(2, "avg")
    model.set_input_size((32, 128))
    save_model_folder(model, tmp_path)
    x = torch.randn(1, 3, 64, 64)
    assert torch.equal(load_model_folder(tmp_path)(x), model(x))
    torch.testing.assert_close(load_model_folder(tmp_path, img_size=64)(x), model(x))


def test_a_new_head_drops_the_class_names(folder):
    assert "label_names" not in load_model_folder(folder, num_classes=3).pretrained_cfg


def test_options_that_no_shape_reveals_are_reported(tmp_path, caplog):
    save_model_folder(create("pvt", feature_map="elu", local_window=5), tmp_path)
    load_model_folder(tmp_path)
    assert not caplog.records
    assert load_weights(create("pvt"), tmp_path).other_options == ("feature_map=elu", "local_window=5")
    assert "it was saved with feature_map=elu, local_window=5" in caplog.text


def test_timms_own_export_opens(tmp_path):
    model, x = perturbed(create("swin", truncation=2)), torch.randn(1, 3, 64, 64)
    timm.models.save_for_hf(model, tmp_path, model_args=model.resolved_options(), safe_serialization=False)
    assert torch.equal(load_model_folder(tmp_path)(x), model(x))


def test_a_folder_without_pretrained_warns(folder, caplog):
    timm.create_model(f"local-dir:{folder}")
    assert "pretrained=True was not given" in caplog.text


def test_a_newer_format_is_refused_on_both_routes(folder):
    config = read_model_config(folder)
    config["model_args"]["option_of_the_future"] = 1
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        load_model_folder(folder)
    with pytest.raises(InputError, match="format version 2"):
        timm.create_model(f"local-dir:{folder}", pretrained=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "not a model folder"),
        ("config.json", "{", "damaged"),
        ("config.json", '{"model_type": "vit"}', "not a timm model config"),
        ("config.json", '{"architecture": "lisa_next", "pretrained_cfg": {}}', "unknown model 'lisa_next'"),
        ("model.safetensors", None, "no weights at"),
        ("model.safetensors", "cut short", "damaged"),
    ],
)
def test_bad_folders(folder, name, content, message):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_model_folder(folder)


def test_a_failed_save_leaves_the_old_model(folder, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left on device")

    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match="7 classes, but 1 names"):
        save_model_folder(create("pvt"), folder, class_names=["one"])
    with pytest.raises(InputError, match="whole model"):
        save_model_folder(create("pvt", features_only=True).model, folder)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        save_model_folder(create("pvt"), folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("family", "shared", "name", "value"),
    [
        ("swin", {}, "window_size", 7),
        ("pvt", {}, "attention", "flatten"),
        ("swin", {}, "linear_stages", [0, 1]),
        ("pvt", {}, "hop_weighting", "geometric"),
        ("biformer", {"attention": "softmax"}, "n_win", 8),
        ("deit", {}, "norm_eps", 1e-5),
    ],
)
def test_another_layout_is_reported(family, shared, name, value, tmp_path):
    model = create(family, **shared, **{name: value})
    save_model_folder(model, tmp_path)
    assert not load_weights(model, tmp_path).other_options
    assert f"{name}={value}" in load_weights(create(family, **shared), tmp_path).other_options


@pytest.mark.parametrize(
    ("name", "chosen", "changes"),
    [
        ("lisa_pvt_tiny", {"depths": [1, 1]}, {"linear_stages": [0]}),
        ("lisa_pvt_tiny", {"depths": [1, 1], "num_heads": [4, 4]}, {"linear_stages": [0]}),
        ("lisa_pvt_tiny", {"depths": [1, 1], "linear_stages": [0]}, {"linear_stages": [0, 1]}),
        ("lisa_biformer_tiny", {"depths": [1, 1], "attention": "softmax"}, {"attention": "lisa"}),
        ("lisa_swin_tiny", {"depths": [1, 1], "attention": "agent"}, {"attention": "lisa"}),
        ("lisa_deit_tiny", {"depth": 1}, {"attention": "softmax"}),
    ],
)
def test_amending_keeps_choices_and_reopens_defaults(name, chosen, changes):
    def resolved(options):
        return json.loads(json.dumps(timm.create_model(name, **options, device="meta").resolved_options()))

    assert resolved(amended_options(name, resolved(chosen), changes)) == resolved(chosen | changes)

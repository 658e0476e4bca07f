"""Folders whose parts disagree or are damaged, and folders as other programs write them."""

import json
import shutil

import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from lisa_models.errors import InputError
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.models.small import FAMILIES, create, perturbed
from tests.training.commands import files_of, lisa, refusal

NAMES = ["cat", "dog", "yak"]
ROUTES = [
    load_model_folder,
    lambda folder: timm.create_model(f"local-dir:{folder}", pretrained=True),
    lambda folder: load_weights(create("deit", num_classes=3), folder),
]


@pytest.fixture
def model():
    return perturbed(create("deit", num_classes=3))


@pytest.fixture
def folder(model, tmp_path):
    save_model_folder(model, tmp_path / "saved", class_names=NAMES)
    return tmp_path / "saved"


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", (64, 64), "teal").save(tmp_path / "teal.png")
    return tmp_path / "teal.png"


@pytest.fixture
def x():
    return torch.randn(1, 3, 64, 64)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def guesses(folder, picture):
    (answer,) = json.loads(lisa("predict", folder, picture, "--json", "--device=cpu").out)
    return {guess["class"]: guess["probability"] for guess in answer["predictions"]}


def assert_refused(folder, message):
    for route in ROUTES:
        with pytest.raises(InputError, match=message):
            route(folder)


@pytest.mark.parametrize(
    "other",
    [{"num_classes": 4}, {"num_classes": 0}, {"attention": "softmax"}, {"truncation": 2}, {"img_size": 32}],
    ids=str,
)
def test_weights_that_the_config_does_not_describe_are_refused(other, folder, picture):
    state = create("deit", **{"num_classes": 3} | other).state_dict()
    safetensors.torch.save_file(state, folder / "model.safetensors")
    assert_refused(folder, "not those that its config.json describes")
    assert "not those that" in refusal("predict", folder, picture)


def test_another_models_weights_are_refused_even_if_they_fit(model, folder, tmp_path):
    save_model_folder(model, tmp_path / "other", class_names=NAMES[::-1])
    shutil.copy(tmp_path / "other/model.safetensors", folder)
    assert_refused(folder, "saved with another config.json.*delete weights_id")
    edit_config(folder, lambda config: config.pop("weights_id"))
    assert load_model_folder(folder).pretrained_cfg["label_names"] == NAMES


def test_classes_may_be_renamed_by_hand(folder):
    edit_config(folder, lambda config: config.update(label_names=["a", "b", "c"]))
    assert load_model_folder(folder).pretrained_cfg["label_names"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "change",
    [{"label_names": NAMES[:2]}, {"label_names": {"1": "a", "2": "b", "3": "c"}}, {"num_classes": 4}],
    ids=str,
)
def test_a_config_that_disagrees_with_itself_is_refused(change, folder):
    edit_config(folder, lambda config: config.update(change))
    assert_refused(folder, "disagrees with itself")


@pytest.mark.parametrize(
    "change", [{"std": [1, 0, 1]}, {"mean": [0.5, 0.5]}, {"crop_mode": "squish"}, {"crop_pct": 87.5}], ids=str
)
def test_senseless_preprocessing_is_named(change, folder, picture):
    edit_config(folder, lambda config: config["pretrained_cfg"].update(change))
    assert f"the model's {next(iter(change))} is" in refusal("predict", folder, picture)


@pytest.mark.parametrize("value", [4095, "0,4095", [4095, 0]], ids=str)
def test_a_senseless_pixel_range_is_named(value, folder, picture):
    edit_config(folder, lambda config: config.update(pixel_range=value))
    assert "the model's pixel_range is" in refusal("predict", folder, picture)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_zeros_inside_the_weights_are_noticed(name, model, folder):
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / name)
    content = bytearray((folder / name).read_bytes())
    start = content.index(model.patch_embed.proj.weight.detach().numpy().tobytes())
    content[start : start + 4096] = bytes(4096)
    (folder / name).write_bytes(content)
    assert_refused(folder, "damaged.*checksum")


def test_stale_weights_beside_timms_export_are_refused(folder, x):
    newer = perturbed(create("deit", num_classes=3))
    timm.models.save_for_hf(newer, folder, model_args=newer.resolved_options())
    assert_refused(folder, "holds two models.*Move model.safetensors away")
    (folder / "model.safetensors").unlink()
    assert torch.equal(load_model_folder(folder)(x), newer(x))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(encoding, folder, picture):
    before, path = guesses(folder, picture), folder / "config.json"
    path.write_text(path.read_text(), encoding)
    assert guesses(folder, picture) == before


def test_class_names_as_a_mapping(model, folder, picture):
    before = guesses(folder, picture)
    labels = {"label_names": dict(enumerate(NAMES)), "label_descriptions": {n: f"a {n}" for n in NAMES}}
    timm.models.save_for_hf(model, folder, labels, model.resolved_options(), safe_serialization=True)
    assert guesses(folder, picture) == before and set(before) == set(NAMES)


@pytest.mark.parametrize(
    ("family", "built", "pool"), [("deit", "token", "avg"), ("deit", "avg", "token"), ("pvt", "avg", "max")]
)
def test_timms_export_after_a_change_of_pooling(family, built, pool, tmp_path, x):
    model = create(family, global_pool=built)
    model.reset_classifier(4, pool)
    timm.models.save_for_hf(perturbed(model), tmp_path)
    for route in ROUTES[:2]:
        assert torch.equal(route(tmp_path).eval()(x), model(x))


@pytest.mark.parametrize(("built", "pool"), [("token", "avg"), ("avg", "avg"), ("avg", "token")])
def test_an_older_export_of_timms_own_vit_keeps_its_pooling(built, pool, tmp_path):
    model, x = timm.create_model("test_vit", global_pool=built).eval(), torch.randn(1, 3, 160, 160)
    model.reset_classifier(4, pool)
    timm.models.save_for_hf(model, tmp_path)
    edit_config(tmp_path, lambda config: config.pop("model_args", None))  # timm writes these from 1.0.32
    assert torch.equal(load_model_folder(tmp_path)(x), model(x))


def test_an_older_export_of_timms_own_vit_keeps_the_size_it_was_tuned_at(tmp_path):
    model, x = timm.create_model("test_vit", img_size=96).eval(), torch.randn(1, 3, 96, 96)
    timm.models.save_for_hf(model, tmp_path)
    edit_config(tmp_path, lambda config: config.pop("model_args", None))
    edit_config(tmp_path, lambda config: config["pretrained_cfg"].update(input_size=[3, 160, 160]))
    assert torch.equal(load_model_folder(tmp_path)(x), model(x))


def test_independent_labels_are_scored_each_by_itself(model, tmp_path, picture):
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias.fill_(5)
    save_model_folder(model, tmp_path / "first", class_names=NAMES, multi_label=True)
    save_model_folder(load_model_folder(tmp_path / "first"), tmp_path / "again")
    assert guesses(tmp_path / "again", picture) == pytest.approx(dict.fromkeys(NAMES, 0.9933), abs=1e-3)
    assert "multi_label" not in load_model_folder(tmp_path / "again", num_classes=2).pretrained_cfg


def test_the_pixel_range_survives_timms_route_and_another_save(model, tmp_path):
    save_model_folder(model, tmp_path / "first", preprocessing={"pixel_range": (0, 1023)})
    save_model_folder(ROUTES[1](tmp_path / "first"), tmp_path / "again")
    assert load_model_folder(tmp_path / "again").pretrained_cfg["pixel_range"] == [0, 1023]


def test_an_ordinary_timm_model_has_a_folder_too(tmp_path, x):
    model = timm.create_model("test_resnet", num_classes=3, global_pool="max").eval()
    save_model_folder(model, tmp_path, class_names=NAMES)
    for route in ROUTES[:2]:
        assert torch.equal(route(tmp_path).eval()(x), model(x))
    save_model_folder(load_model_folder(tmp_path), tmp_path)
    assert load_model_folder(tmp_path).pretrained_cfg["label_names"] == NAMES


def test_a_compiled_model_is_saved_as_itself(model, tmp_path, caplog, x):
    save_model_folder(torch.compile(model, backend="eager"), tmp_path)
    assert torch.equal(load_model_folder(tmp_path)(x), model(x)) and not caplog.records


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


WRAPPINGS = {
    "net": lambda model: under("net.", model),
    "backbone": lambda model: {"state_dict": under("backbone.", model)},
    "averaged": lambda model: AveragedModel(model).state_dict(),
    "compiled inside": lambda model: under("model._orig_mod.", model),
    "own key": lambda model: {"model_state_dict": model.state_dict(), "optimizer": {"lr": 0.1}, "epoch": 1},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_network_is_found_under_any_prefix(family, wrapping):
    source, target = perturbed(create(family)), create(family)
    load_weights(target, WRAPPINGS[wrapping](source))
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("beside", [{"neck.weight": torch.ones(1)}, None])
def test_a_choice_among_networks_is_left_to_the_user(beside, model, x):
    target = create("deit", num_classes=3)
    state = under("teacher.", model) | (beside or under("student.", target))
    with pytest.raises(InputError, match=r"prefix='teacher\.'"):
        load_weights(target, state)
    load_weights(target, state, prefix="teacher.")
    assert torch.equal(target(x), model(x))


def with_a_new_head(model):
    model.head = torch.nn.Sequential(model.head)
    return {}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_a_new_head, "would not load"),
        (lambda model: {"preprocessing": {"std": (1, 0, 1)}}, "the model's std is"),
        (lambda model: {"preprocessing": {"pixel_range": (4095, 0)}}, "the model's pixel_range is"),
    ],
)
def test_a_good_folder_is_not_replaced_by_one_that_would_not_load(spoil, message, model, folder):
    before = files_of(folder)
    with pytest.raises(InputError, match=message):
        save_model_folder(model, folder, **spoil(model))
    assert files_of(folder) == before


def test_no_model_is_saved_beside_an_adapter(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds an adapter"):
        save_model_folder(model, tmp_path)
    assert list(files_of(tmp_path)) == ["adapter_config.json"]

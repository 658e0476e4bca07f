"""A head that does not choose one class among several is never read as if it did."""

import json

import pytest
import timm
import torch
import transformers

from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.convert.teachers import SHAPE, save_transformers
from tests.models.small import create
from tests.sharing.cards import follow
from tests.training.commands import lisa, refusal
from tests.training.folders import CLASSES, write_classes

VALUES = [41.5, -3.0, 0.25]


@pytest.fixture
def picture(colours):
    return colours / "val/red/0.png"


@pytest.fixture
def regressor(tmp_path):
    model = create("deit", num_classes=3)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias.copy_(torch.tensor(VALUES))
    save_model_folder(model, tmp_path / "first", class_names=CLASSES, regression=True)
    save_model_folder(load_model_folder(tmp_path / "first"), tmp_path / "again")
    return tmp_path / "again"


def test_eval_refuses_every_other_head(regressor, colours, tmp_path):
    assert "predicts quantities" in refusal("eval", regressor, colours)
    save_model_folder(create("deit", num_classes=3), tmp_path / "tags", class_names=CLASSES, multi_label=True)
    assert "several labels" in refusal("eval", tmp_path / "tags", colours)
    save_model_folder(create("deit", num_classes=1), tmp_path / "one", class_names=["red"])
    assert "single output" in refusal("eval", tmp_path / "one", write_classes(tmp_path / "reds", 2, ["red"]))


def test_a_top5_that_no_model_could_miss_is_not_printed(trained, colours):
    assert "top-5" not in lisa("eval", trained, colours).out


def test_a_regressor_gives_its_values_on_every_route(regressor, picture):
    expected = dict(zip(CLASSES, VALUES, strict=True))
    assert lisa("predict", regressor, picture).out == f"{picture}: blue 41.5, green -3, red 0.25\n"
    (record,) = json.loads(lisa("predict", regressor, picture, "--json").out)
    assert {value["name"]: value["value"] for value in record["values"]} == expected
    assert follow((regressor / "README.md").read_text(), regressor, picture)[0].strip() == str(expected)
    guesses = transformers.pipeline("image-classification", str(regressor))(
        str(picture), function_to_apply="none"
    )
    assert {guess["label"]: guess["score"] for guess in guesses} == expected


def test_transformers_regressor_stays_one(picture, tmp_path):
    save_transformers(tmp_path / "theirs", problem_type="regression")
    shape = {"embed_dim": SHAPE["hidden_size"], "depth": 2, "num_heads": 2, "patch_size": 4, "mlp_ratio": 2}
    source = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(tmp_path / "theirs")}}
    model = timm.create_model(
        "lisa_vit_tiny", attention="softmax", img_size=16, num_classes=3, **source, **shape
    )
    save_model_folder(model, tmp_path / "ours")
    assert "values" in json.loads(lisa("predict", tmp_path / "ours", picture, "--json").out)[0]

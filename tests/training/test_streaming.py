"""`lisa predict` prints each result before it works on the next, and says what it leaves out."""

import json
import re
import sys

import pytest
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder, save_model_folder
from lisa_models.pictures import survey
from lisa_models.training import inference
from tests.training.commands import lisa, run_lisa


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_results_come_before_later_batches_and_the_survey(trained, colours, monkeypatch, form):
    printed = {"_logits": [], "_measure": []}
    for module, name in ((inference, "_logits"), (survey, "_measure")):

        def counting(*arguments, name=name, original=getattr(module, name)):  # noqa: B008
            printed[name].append(sys.stdout.getvalue().count(".png"))
            return original(*arguments)

        monkeypatch.setattr(module, name, counting)
    out = lisa("predict", trained, colours / "val", "--batch-size=4", *form).out
    assert printed == {"_logits": [0, 4, 8], "_measure": list(range(1, 10))}
    assert not form or out == json.dumps(json.loads(out), indent=2) + "\n"


def test_a_command_that_fails_midway_leaves_a_valid_array(trained, colours, monkeypatch):
    def refuse_the_short_batch(logits):
        if len(logits) < 4:
            raise InputError("not finite")

    monkeypatch.setattr(inference, "require_finite", refuse_the_short_batch)
    status, out, _ = run_lisa("predict", trained, colours / "val", "--batch-size=4", "--json")
    assert status == "error: not finite" and len(json.loads(out)) == 8


def test_a_crop_that_loses_much_gets_a_size_that_does_not(trained, tmp_path):
    Image.new("RGB", (300, 100), "red").save(tmp_path / "wide.png")
    Image.new("RGB", (100, 100), "red").save(tmp_path / "square.png")
    (note,) = lisa("predict", trained, tmp_path).err.splitlines()
    assert "leaves out 7" in note and "wide.png" in note and "`lisa features`" in note
    assert re.search(r"such as (\w+)", note)[1] == "16x48"
    assert not lisa("predict", trained, tmp_path / "wide.png", "--img-size=16x48").err
    assert not lisa("predict", trained, tmp_path / "square.png").err


def test_the_size_suggested_for_a_strip_is_one_that_is_taken(trained, tmp_path):
    Image.new("RGB", (4000, 10), "red").save(tmp_path / "strip.png")
    size = re.search(r"such as (\w+)", lisa("predict", trained, tmp_path).err)[1]
    assert size == "8x4096" and lisa("predict", trained, tmp_path, "--img-size", size).out


def test_a_feature_vector_points_to_the_patches(trained, colours, tmp_path):
    model = load_model_folder(trained)
    model.reset_classifier(0)
    save_model_folder(model, tmp_path)
    _, out, err = lisa("predict", tmp_path, colours / "val/red/0.png")
    assert len(out.split()) == 1 + model.num_features
    assert "--img-size HxW" in err.splitlines()[-1] and "`lisa features`" in err.splitlines()[-1]

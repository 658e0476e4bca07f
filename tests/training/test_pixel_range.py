"""A camera's 10 bits in 16-bit files give, with `--pixel-range`, just what their 8-bit originals give."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from lisa_models.training.loop import Trainer
from tests.pictures.forms import write_png
from tests.training.commands import TINY, assert_same_run, lisa, refusal, run_lisa

RANGE = "--pixel-range=0,1023"


@pytest.fixture(scope="module")
def deep(colours, tmp_path_factory):
    folder = shutil.copytree(colours, tmp_path_factory.mktemp("deep") / "data")
    for path in folder.rglob("*.png"):
        write_png(path, np.asarray(Image.open(path)).astype("u2") * 4)
    return folder


@pytest.fixture(scope="module")
def trained_deep(deep, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained-deep")
    assert "Warning" not in lisa("train", deep, *TINY, RANGE, "--output", run).err
    return run


def answers(*arguments):
    printed = json.loads(lisa(*arguments, "--json", "--device=cpu").out)
    return [record["predictions"] for record in printed] if arguments[0] == "predict" else printed


def test_training_gives_the_eight_bit_result(trained, trained_deep):
    assert_same_run(trained_deep, trained)


def test_without_a_range_each_command_names_the_range_found(trained, deep, tmp_path):
    for arguments in (
        ("train", deep, *TINY, "--epochs=1", "--output", tmp_path),
        ("eval", trained, deep),
        ("predict", trained, deep),
    ):
        said = lisa(*arguments).err
        assert "nearly black: their values run from 0 to 1020" in said and "--pixel-range 0,1023" in said


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_scoring_takes_the_saved_range_or_a_given_one(command, trained, trained_deep, colours, deep):
    expected = answers(command, trained, colours / "val")
    assert answers(command, trained_deep, deep / "val") == expected
    assert answers(command, trained_deep, colours / "val") == expected
    assert answers(command, trained, deep / "val", RANGE) == expected


def test_show_takes_the_saved_range(trained, trained_deep, colours, deep, tmp_path):
    pages = tmp_path / "deep.html", tmp_path / "plain.html"
    for model, data, page in zip((trained_deep, trained), (deep, colours), pages, strict=True):
        lisa("show", model, data / "val/red/0.png", "--html", "--output", page, "--device=cpu")
    assert pages[0].read_bytes() == pages[1].read_bytes()


def test_fine_tuning_inherits_the_range(trained, trained_deep, colours, deep, tmp_path):
    for init, data, name in ((trained_deep, deep, "deep"), (trained, colours, "plain")):
        lisa("train", data, "--init", init, "--epochs=1", "--device=cpu", "--output", tmp_path / name)
    assert_same_run(tmp_path / "deep", tmp_path / "plain")
    assert answers("eval", tmp_path / "deep", deep) == answers("eval", tmp_path / "plain", colours)


def test_a_resumed_run_keeps_its_range(trained, deep, tmp_path, monkeypatch):
    step = Trainer._step

    def interrupted(self, *batch):
        if self.position.step == 7:
            raise KeyboardInterrupt
        return step(self, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", interrupted)
        assert run_lisa("train", deep, *TINY, RANGE, "--output", tmp_path).status != 0
    resume = ("train", "--resume", "--output", tmp_path, "--device=cpu")
    assert "--pixel-range was [0, 1023]" in refusal(*resume, "--pixel-range=0,255")
    assert "after step 6" in lisa(*resume).err
    assert_same_run(tmp_path, trained)


@pytest.mark.slow
def test_an_export_records_the_range(trained_deep, tmp_path):
    import onnx

    lisa("export", trained_deep, "--output", tmp_path / "model.onnx")
    facts = {fact.key: fact.value for fact in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(facts["preprocessing"])["pixel_range"] == [0, 1023]


@pytest.mark.parametrize("text", ["255", "9,1", "0,inf", "a,b", "0,1,2"])
def test_a_malformed_range_is_refused(trained, deep, text):
    assert "takes LOW,HIGH" in refusal("eval", trained, deep, "--pixel-range", text)

"""A camera's 10 bits in 16-bit files need `--pixel-range`, and then give what all 16 bits would."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from lisa_models.training.loop import Trainer
from tests.pictures.forms import write_png
from tests.training.commands import TINY, assert_same_run, lisa, refusal, run_lisa

RANGE = "--pixel-range=0,1020"


def deepened(colours, folder, factor):
    for path in shutil.copytree(colours, folder).rglob("*.png"):
        write_png(path, np.asarray(Image.open(path)).astype("u2") * factor)
    return folder


@pytest.fixture(scope="module")
def deep(colours, tmp_path_factory):
    return deepened(colours, tmp_path_factory.mktemp("deep") / "data", 4)


@pytest.fixture(scope="module")
def whole(colours, tmp_path_factory):
    return deepened(colours, tmp_path_factory.mktemp("whole") / "data", 257)


@pytest.fixture(scope="module")
def trained(whole, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained-whole")
    lisa("train", whole, *TINY, "--output", run)
    return run


@pytest.fixture(scope="module")
def trained_deep(deep, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained-deep")
    assert "come out" not in lisa("train", deep, *TINY, RANGE, "--output", run).err
    return run


def answers(*arguments):
    printed = json.loads(lisa(*arguments, "--json", "--device=cpu").out)
    return [record["predictions"] for record in printed] if arguments[0] == "predict" else printed


def test_training_gives_the_result_of_the_whole_depth(trained, trained_deep):
    assert_same_run(trained_deep, trained)


def test_without_a_range_each_command_refuses_and_names_the_range_found(trained, deep, tmp_path):
    for arguments in (
        ("train", deep, *TINY, "--epochs=1", "--output", tmp_path),
        ("eval", trained, deep),
        ("predict", trained, deep),
        ("features", trained, deep, "--output", tmp_path / "features"),
    ):
        result = run_lisa(*arguments)
        said = f"{result.status} {result.err}"
        assert result.status and "run from 0 to 1020" in said and "--pixel-range 0,1023" in said
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_scoring_takes_the_saved_range_or_a_given_one(command, trained, trained_deep, whole, deep, colours):
    expected, plain = answers(command, trained, whole / "val"), colours / "val"
    assert answers(command, trained_deep, deep / "val") == expected
    assert answers(command, trained_deep, plain) == answers(command, trained, plain)
    assert answers(command, trained, deep / "val", RANGE) == expected


@pytest.mark.parametrize("factor", [1, 257])
def test_pictures_that_the_saved_range_does_not_suit_get_no_result(trained_deep, colours, tmp_path, factor):
    other = deepened(colours, tmp_path / "data", factor)
    for arguments in (
        ("eval", trained_deep, other),
        ("predict", trained_deep, other),
        ("features", trained_deep, other, "--output", tmp_path / "features"),
        ("train", other, "--init", trained_deep, "--output", tmp_path / "run"),
    ):
        status, out, _ = run_lisa(*arguments)
        assert "0 to 1020 is read as black to white" in status and not out
    assert bool(run_lisa("predict", trained_deep, other, RANGE).out) == (factor == 1)  # dark, but not clipped
    assert not list(tmp_path.rglob("*.safetensors"))


def test_show_takes_the_saved_range(trained, trained_deep, whole, deep, tmp_path):
    pages = tmp_path / "deep.html", tmp_path / "plain.html"
    for model, data, page in zip((trained_deep, trained), (deep, whole), pages, strict=True):
        lisa("show", model, data / "val/red/0.png", "--html", "--output", page, "--device=cpu")
    assert pages[0].read_bytes() == pages[1].read_bytes()


def test_fine_tuning_inherits_the_range(trained, trained_deep, whole, deep, tmp_path):
    for init, data, name in ((trained_deep, deep, "deep"), (trained, whole, "plain")):
        lisa("train", data, "--init", init, "--epochs=1", "--device=cpu", "--output", tmp_path / name)
    assert_same_run(tmp_path / "deep", tmp_path / "plain")
    assert answers("eval", tmp_path / "deep", deep) == answers("eval", tmp_path / "plain", whole)


def stop_after_six_steps(monkeypatch, *arguments):
    step = Trainer._step

    def interrupted(self, *batch):
        if self.position.step == 7:
            raise KeyboardInterrupt
        return step(self, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", interrupted)
        assert run_lisa("train", *arguments).status != 0


def test_a_run_without_a_range_may_go_on_with_the_whole_depth(trained, whole, tmp_path, monkeypatch):
    """Earlier releases began such runs on dark pictures too."""
    stop_after_six_steps(monkeypatch, whole, *TINY, "--output", tmp_path)
    lisa("train", "--resume", "--output", tmp_path, "--device=cpu", "--pixel-range=0,65535")
    assert_same_run(tmp_path, trained)
    assert json.loads((tmp_path / "config.json").read_text())["pixel_range"] == [0, 65535]


def test_a_resumed_run_keeps_its_range(trained, deep, tmp_path, monkeypatch):
    stop_after_six_steps(monkeypatch, deep, *TINY, RANGE, "--output", tmp_path)
    resume = ("train", "--resume", "--output", tmp_path, "--device=cpu")
    assert "--pixel-range 0,1020, not 0,255" in refusal(*resume, "--pixel-range=0,255")
    assert "after step 6" in lisa(*resume).err
    assert_same_run(tmp_path, trained)


@pytest.mark.slow
def test_an_export_records_the_range(trained_deep, tmp_path):
    import onnx

    lisa("export", trained_deep, "--output", tmp_path / "model.onnx")
    facts = {fact.key: fact.value for fact in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(facts["preprocessing"])["pixel_range"] == [0, 1020]


@pytest.mark.parametrize("text", ["255", "9,1", "0,inf", "a,b", "0,1,2"])
def test_a_malformed_range_is_refused(trained, deep, text):
    assert "takes LOW,HIGH" in refusal("eval", trained, deep, "--pixel-range", text)

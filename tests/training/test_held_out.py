"""Nothing that a model was trained on is scored. The oracle is the pixels that reach the trainer."""

import json
import shutil

import pytest
import timm
from PIL import Image

from lisa_models.models.folder import save_model_folder
from lisa_models.pictures.class_folders import read_splits
from lisa_models.training import loop
from tests.training.commands import TINY, assert_same_run, lisa, metrics, refusal, train_until_rename
from tests.training.folders import write_noise, write_splits

BRIEF = ["--epochs=1", "--batch-size=64", "--device=cpu"]


@pytest.fixture
def train(monkeypatch):
    """Runs `lisa train`, and returns the pictures that it learnt from and those that it scored."""
    build, sides = loop.Trainer.__init__, []

    def watched(self, model, train_set, val_set, *rest):
        sides[:] = ({Image.open(path).tobytes() for path in s.images.paths} for s in (train_set, val_set))
        build(self, model, train_set, val_set, *rest)

    monkeypatch.setattr(loop.Trainer, "__init__", watched)
    return lambda *arguments: lisa("train", *arguments, *BRIEF) and tuple(sides)


@pytest.fixture
def data(tmp_path):
    return write_noise(tmp_path / "data", 15, seed=0)


def held_out(root):
    return {path.read_bytes() for path in read_splits(root, 0.2, 0, print)[1].paths}


def scored(*arguments):
    return json.loads(lisa("eval", *arguments, "--json", "--device=cpu", "--precision=fp32").out)


def test_a_pictures_side_survives_new_pictures_and_new_names(tmp_path):
    data = write_noise(tmp_path, 100, seed=0)
    first, before = {path.read_bytes() for path in data.glob("*/*")}, held_out(data)
    assert 60 <= len(before) <= 100  # of 400: 80, give or take 2.5 standard deviations
    for number, path in enumerate(sorted(data.glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"renamed-{number}.png"))
    write_noise(data, 10, seed=1)
    assert held_out(data) & first == before


def test_copies_fall_on_one_side(data, train, tmp_path):
    for path in list(data.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    shutil.copytree(data / "a", data / "b/mislabelled")
    learnt, held = train(data, *TINY, "--output", tmp_path / "run")
    assert held and not learnt & held and len(learnt | held) == 60


@pytest.mark.parametrize("option", ["--seed=0", "--seed=1", "--val-share=0.5"])
def test_init_holds_out_nothing_that_any_ancestor_learnt(data, train, tmp_path, option):
    first, _ = train(data, *TINY, "--output", tmp_path / "one")
    second, _ = train(
        write_noise(tmp_path / "other", 3, 1), "--init", tmp_path / "one", "--output", tmp_path / "two"
    )
    shutil.rmtree(tmp_path / "one")
    write_noise(write_noise(data, 3, seed=1), 3, seed=2)
    third, held = train(data, "--init", tmp_path / "two", option, "--output", tmp_path / "three")
    assert len(held) >= 8 and not held & (first | second | third)
    assert f"on {len(held)} held-out images" in (tmp_path / "three/README.md").read_text()


@pytest.mark.parametrize("name", ["lisa_pvt_tiny", "test_resnet"])
def test_the_record_goes_wherever_the_weights_go(name, data, train, tmp_path):
    model, run = TINY if name in TINY else ["--model", name, "--img-size=32"], tmp_path / "run"
    learnt, held = train(data, *model, "--output", run)
    ignored = shutil.ignore_patterns("run.json", "checkpoint.pt")
    assert scored(shutil.copytree(run, tmp_path / "sent", ignore=ignored), data)["images"] == len(held)
    for file in ("model.safetensors", "checkpoint.pt"):
        _, later = train(data, *model, "--init", run / file, "--seed=1", "--output", tmp_path / file)
        assert later and not later & learnt
    if name in TINY:  # timm opens its own models without us
        save_model_folder(timm.create_model(f"local-dir:{run}", pretrained=True), tmp_path / "again")
        assert scored(tmp_path / "again", data)["images"] == len(held)


@pytest.mark.parametrize("inside", [".", "train"])
def test_eval_leaves_out_training_images_whatever_became_of_their_folder(inside, train, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_noise(data / inside, 15, seed=0)
    learnt, held = train(data, *TINY, "--output", run)
    scores = scored(run, data)
    assert (scores["images"], scores["loss"]) == (
        len(held),
        pytest.approx(metrics(run)[-1]["val_loss"], 1e-4),
    )
    moved = data.rename(tmp_path / "moved")
    write_noise(moved / inside, 2, seed=1)
    assert scored(run, moved)["images"] == len(held) + 8
    assert f"leaves out {len(learnt)} images" in lisa("eval", run, moved).err
    assert scored(run, moved / inside, "--include-trained")["images"] == 68


def test_a_picture_in_both_splits_is_left_out_and_counted(trained, tmp_path):
    data, run = write_splits(tmp_path / "data"), tmp_path / "run"
    shutil.copy(data / "train/red/0.png", data / "val/red/copied.png")
    (data / "val/blue/linked.png").symlink_to(data / "train/blue/0.png")
    (data / "val/blue/hard.png").hardlink_to(data / "train/blue/1.png")
    assert "leaves out 3 images" in lisa("train", data, *TINY, "--output", run).err
    assert_same_run(run, trained)
    assert scored(run, data)["images"] == 9


def test_with_nothing_left_to_score_there_is_no_score(trained, colours, tmp_path):
    assert "--include-trained" in refusal("eval", trained, colours / "train")
    assert "already trained on" in refusal(
        "train", colours / "train", "--init", trained, "--output", tmp_path
    )
    write_noise(tmp_path / "other/train", 1, seed=0, classes=["red"])
    assert "Name the split" in refusal("eval", trained, tmp_path / "other")


def test_a_resumed_run_keeps_the_split_that_its_init_forced(data, tmp_path, monkeypatch):
    lisa("train", data, *TINY, *BRIEF, "--output", tmp_path / "one")
    arguments = [data, "--init", tmp_path / "one", "--seed=1", "--epochs=2", "--device=cpu", "--output"]
    lisa("train", *arguments, tmp_path / "left-alone")
    train_until_rename(monkeypatch, 8, *arguments, tmp_path / "stopped")
    shutil.rmtree(tmp_path / "one")
    lisa("train", *arguments, tmp_path / "stopped", "--resume")
    assert_same_run(tmp_path / "stopped", tmp_path / "left-alone")

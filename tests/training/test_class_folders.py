import shutil

import pytest

from lisa_models.errors import InputError
from lisa_models.pictures.class_folders import read_evaluation_set, read_splits
from tests.training.folders import write_classes, write_splits


def split(root, seed=0):
    messages = []
    return *read_splits(root, 0.2, seed, messages.append), "\n".join(messages)


def test_labels_follow_the_folders_in_natural_order(tmp_path):
    train, val, said = split(write_splits(tmp_path, ["class10", "class2", "Zebra"]))
    assert train.class_names == val.class_names == ["class2", "class10", "Zebra"]
    assert (len(train.paths), len(val.paths), said) == (24, 9, "")
    for images in (train, val):
        assert [images.class_names[label] for label in images.labels] == [p.parent.name for p in images.paths]


@pytest.mark.parametrize("inside", [".", "train"])
def test_a_seeded_share_of_each_class_is_held_out(tmp_path, inside):
    write_classes(tmp_path / inside, 10)
    train, val, said = split(tmp_path)
    assert set(val.labels) == set(train.labels) == {0, 1, 2}
    assert len({*train.paths, *val.paths}) == len(train.paths) + len(val.paths) == 30
    assert f"{len(val.paths)} images are held out" in said
    assert split(tmp_path)[1] == val != split(tmp_path, seed=1)[1]


def test_a_class_may_be_called_train(tmp_path):
    assert split(write_classes(tmp_path, 2, ["bus", "train"]))[0].class_names == ["bus", "train"]


def test_clutter_changes_nothing_and_is_reported(tmp_path):
    clean = split(write_splits(tmp_path))[:2]
    (tmp_path / "train/empty").mkdir()
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "train/loose.png")
    shutil.copytree(tmp_path / "train/red", tmp_path / "val/.ipynb_checkpoints")
    (tmp_path / "train/red/notes.txt").touch()
    (tmp_path / "train/red/run.json").touch()
    *cluttered, said = split(tmp_path)
    assert tuple(cluttered) == clean
    assert "'empty'" in said and "'loose.png'" in said


def test_both_spellings_of_an_accent_are_one_class(tmp_path):
    write_classes(tmp_path / "train", 1, ["caf\u00e9", "tea"])
    write_classes(tmp_path / "val", 1, ["cafe\u0301", "tea"], seed=1)
    val = split(tmp_path)[1]
    assert (val.class_names, val.labels) == (["caf\u00e9", "tea"], [0, 1])


def test_splits_go_by_their_other_usual_names(tmp_path):
    write_classes(tmp_path / "Train", 2)
    write_classes(tmp_path / "validation", 1, seed=1)
    assert {path.parts[-3] for path in split(tmp_path)[1].paths} == {"validation"}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({}, "holds no class folders"),
        ({".": ["red"]}, "holds one class, 'red'"),
        ({".": ["train", "val"]}, "holds no class folders"),
        ({".": ["red", "blue"]}, "one image per class"),
        ({"val": ["red", "blue"]}, "no class folders in train/"),
        ({"train": ["red", "blue"], "val": ["red", "bleu"]}, "train has 'blue'; only .*val has 'bleu'"),
    ],
)
def test_unusable_layouts_are_explained(tmp_path, layout, message):
    for folder, classes in layout.items():
        write_classes(tmp_path / folder, 1, classes)
    with pytest.raises(InputError, match=message):
        split(tmp_path)


def test_evaluation_labels_by_name_even_when_classes_are_absent(tmp_path):
    write_classes(tmp_path, 1, ["blue", "red"])
    images = read_evaluation_set(tmp_path, ["red", "green", "blue"], 3, print)
    assert dict(zip((p.parent.name for p in images.paths), images.labels, strict=True)) == {
        "red": 0,
        "blue": 2,
    }
    with pytest.raises(InputError, match="the model lacks: 'blue'"):
        read_evaluation_set(tmp_path, ["red", "green"], 2, print)


def test_a_name_that_two_classes_share_gives_no_image_two_labels(tmp_path):
    write_classes(tmp_path, 1, ["crane", "é"])
    with pytest.raises(InputError, match="several classes named 'crane'"):
        read_evaluation_set(tmp_path, ["crane", "é", "crane"], 3, print)
    names = ["crane (bird)", "e\u0301", "crane", "unused", "unused"]
    assert read_evaluation_set(tmp_path, names, 5, print).labels == [1, 2]


def test_evaluation_of_unnamed_classes_needs_them_all(tmp_path):
    write_classes(tmp_path, 1)
    assert read_evaluation_set(tmp_path, None, 3, print).labels == [0, 1, 2]
    with pytest.raises(InputError, match="4 unnamed classes"):
        read_evaluation_set(tmp_path, None, 4, print)

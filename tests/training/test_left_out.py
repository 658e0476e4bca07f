"""Every picture under a dataset gets its one right label, or is counted and named."""

import io
import json
import os
import shutil
import sys

import pytest
from PIL import Image

from lisa_models.cli.app import main
from lisa_models.errors import InputError
from lisa_models.pictures.class_folders import read_evaluation_set, read_splits
from tests.training.commands import TINY, lisa, refusal
from tests.training.folders import write_classes, write_splits


def labelled(root):
    messages = []
    splits = read_splits(root, 0.2, 0, messages.append)
    pairs = [pair for split in splits for pair in zip(split.paths, split.labels, strict=True)]
    return {path.relative_to(root).as_posix(): splits[0].class_names[n] for path, n in pairs}, "\n".join(
        messages
    )


@pytest.fixture
def pets(tmp_path):
    return write_classes(tmp_path / "data", 2, ["cat", "dog"])


PETS = {"cat/0.png": "cat", "cat/1.png": "cat", "dog/0.png": "dog", "dog/1.png": "dog"}


def test_rarer_extensions_are_read_or_named(pets, tmp_path):
    readable = ["cat/a.jp2", "cat/a.jpe", "cat/a.TGA", "cat/a.pnm"]
    for name in readable:
        Image.open(pets / "cat/0.png").save(pets / name)
    assert labelled(pets)[0] == PETS | dict.fromkeys(readable, "cat")
    for name in ("a.heif", "b.HIF"):
        (pets / "dog" / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    message = refusal("train", pets, *TINY, "--output", tmp_path / "run")
    assert all(part in message for part in ("2 files", "a.heif", "b.HIF", "convert it to JPEG"))


def test_whatever_else_is_left_out_is_counted_with_its_reason(pets):
    for name in ("a.dcm", "b.jpg_large", "c", ".d.png", "0-attention.png", "._0.png", "a.txt", "Thumbs.db"):
        shutil.copy(pets / "cat/0.png", pets / "cat" / name)
    for name in (".more", "@eaDir"):
        shutil.copytree(pets / "dog", pets / name)
    (pets / "yak").symlink_to("unmounted")
    os.mkfifo(pets / "dog/pipe.png")
    found, said = labelled(pets)
    assert found == PETS
    assert set(said.replace(f" in {pets}", "").splitlines()[:-1]) == {
        "Skipping 3 files (not named as a picture format that is read): "
        "'cat/a.dcm', 'cat/b.jpg_large', 'cat/c'.",
        "Skipping 1 file and 1 folder (hidden): '.more', 'cat/.d.png'.",
        "Skipping 1 file (written by lisa): 'cat/0-attention.png'.",
        "Skipping 1 file (a broken link): 'yak'.",
        "Skipping 1 file (not a regular file): 'dog/pipe.png'.",
    }


def test_pictures_beside_the_splits_are_counted(tmp_path):
    write_classes(write_splits(tmp_path) / "test", 2)
    shutil.copy(tmp_path / "test/red/0.png", tmp_path / "loose.png")
    said = labelled(tmp_path)[1]
    assert "6 images in the folders beside it: 'test'" in said and "class folder): 'loose.png'" in said


@pytest.mark.parametrize(
    ("link", "target"), [("cat/all", ".."), ("cat/up", "../.."), ("all", "."), ("cat/me", ".")]
)
def test_a_link_back_up_is_skipped_and_named(pets, link, target):
    (pets / link).symlink_to(target)
    found, said = labelled(pets)
    assert found == PETS and f"(a link to a folder that holds it): {link!r}" in said


@pytest.mark.parametrize(("link", "target"), [("cat/more", "../dog"), ("kitten", "cat")])
def test_a_folder_in_two_classes_is_refused(pets, link, target):
    (pets / link).symlink_to(target)
    with pytest.raises(InputError, match="are one folder"):
        labelled(pets)
    with pytest.raises(InputError, match="are one folder"):
        read_evaluation_set(pets, ["cat", "dog", "kitten"], 3, print)


def test_links_from_elsewhere_are_followed_and_doubles_are_named(pets, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    (linked / "train").symlink_to(pets)
    assert set(labelled(linked)[0]) == {f"train/{name}" for name in PETS}
    (linked / "val").symlink_to(pets)
    with pytest.raises(InputError, match="every image to be scored"):
        labelled(linked)
    (pets / "cat/2.png").symlink_to("../dog/0.png")
    assert "1 image in two classes" in labelled(pets)[1]


@pytest.mark.parametrize(
    ("record", "picture"),
    [("conversion.json", "features.png"), ("model.safetensors", "curves.png"), ("bench.json", "bench.png")],
)
def test_a_commands_output_is_no_class(pets, record, picture):
    (pets / "converted").mkdir()
    (pets / "converted" / record).write_text("{}")
    shutil.copy(pets / "cat/0.png", pets / "converted" / picture)
    found, said = labelled(pets)
    assert found == PETS and f"(written by lisa): 'converted/{picture}'" in said


def test_classes_may_be_named_with_any_digits(tmp_path, monkeypatch):
    write_classes(tmp_path / "data", 4, ["10⁴", "10³", "②", "9"])
    lisa("train", tmp_path / "data", *TINY, "--epochs=1", "--output", tmp_path / "run")
    assert json.loads((tmp_path / "run/config.json").read_bytes())["label_names"] == ["9", "10³", "10⁴", "②"]

    # As when Windows sends the output to a file.
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setattr(sys, "argv", ["lisa", "eval", str(tmp_path / "run"), str(tmp_path / "data")])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"10\u2074" in sys.stdout.buffer.getvalue()


def test_a_run_that_never_saw_the_newer_extensions_keeps_its_images(trained, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    Image.open(data / "val/red/0.png").save(data / "val/red/a.jp2")
    run = shutil.copytree(trained, tmp_path / "run")
    said = lisa("train", data, "--resume", "--output", run, "--device=cpu").err
    assert "9 held-out images" in said and "'red/a.jp2'" in said


def test_predict_names_what_it_passes_over(trained, pets):
    (pets / "cat/scan.dcm").touch()
    assert "'cat/scan.dcm'" in lisa("predict", trained, pets, "--device=cpu").err

"""What reaches the teacher and the student."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from lisa_models.convert.fitting import Fitter
from lisa_models.convert.views import PictureFolder
from lisa_models.pictures import batches
from lisa_models.pictures.batches import Loader
from lisa_models.runtime.hardware import choose_hardware
from lisa_models.runtime.progress import Reporter
from tests.convert.outputs import BRIEF, compared
from tests.convert.teachers import write_pictures
from tests.training.commands import lisa, refusal


def hold_out(root, seed=0):
    loader = Loader({"input_size": (3, 16, 16)}, False, choose_hardware("cpu"), Reporter())
    return PictureFolder(root, loader.reporter).split(loader, 0.2, seed, 16)


def test_held_out_pictures_are_seeded_and_never_fitted_on(photos):
    (fitted, held), same, other = (hold_out(photos, seed) for seed in (0, 0, 1))
    assert len(held) == 12 and sorted(picture.path for picture in fitted + held) == sorted(photos.iterdir())
    assert same[1] == held != other[1]


def test_a_pictures_side_follows_from_its_content(photos, tmp_path):
    for number, path in enumerate(photos.iterdir()):
        for copy in "ab":
            shutil.copy(path, tmp_path / f"{copy}{number}.png")
    (fitted, held), (_, held_before) = (
        [{picture.path.read_bytes() for picture in side} for side in hold_out(root)]
        for root in (tmp_path, photos)
    )
    assert held == held_before and len(fitted) == 48 and not fitted & held


@pytest.mark.parametrize(("count", "parts"), [(1, 20), (3, 18)])
def test_a_few_large_pictures_are_cut_into_parts_that_share_no_pixel(count, parts, tmp_path):
    for number in range(count):
        Image.new("RGB", (560, 400), (number, 0, 0)).save(tmp_path / f"{number}.png")
    fitted, held = hold_out(tmp_path)
    assert (len(fitted), len(held)) == (parts - 4, 4)
    uses = {path: np.zeros((400, 560)) for path in tmp_path.iterdir()}
    for path, (left, top, right, bottom) in fitted + held:
        uses[path][top:bottom, left:right] += 1
    assert all((used == 1).all() for used in uses.values())


def test_crops_keep_the_pictures_own_scale_on_request(teacher, tmp_path, monkeypatch):
    """Stripes one pixel wide survive no resizing."""
    (photos := tmp_path / "photos").mkdir()
    for number in range(3):
        Image.fromarray(np.tile(np.uint8([0, 255]), (400, 280))).save(photos / f"{number}.png")
    seen = []
    monkeypatch.setattr(Fitter, "tuning_step", lambda fitter, images, progress: seen.append(images))
    lisa("linearize", teacher, photos, *BRIEF, "--own-scale", "--output", tmp_path / "own")
    lisa("linearize", teacher, photos, *BRIEF, "--output", tmp_path / "shrunk")
    own, shrunk = (images.diff(dim=-1).abs() for images in seen)
    assert (own == 2).all() and shrunk.max() < 0.1


@pytest.mark.usefixtures("blank_drawing")
def test_a_report_on_parts_of_the_fitted_pictures_says_so(teacher, tmp_path):
    Image.effect_mandelbrot((96, 96), (-2, -1.2, 0.6, 1.2), 30).save(tmp_path / "a.png")
    report = lisa("linearize", teacher, tmp_path, *BRIEF, "--report", "--output", tmp_path / "run").out
    assert "on other parts of the images that it was fitted on" in report and "held-out" not in report


def test_too_few_pixels_are_refused(teacher, tmp_path):
    Image.new("RGB", (80, 48)).save(tmp_path / "a.png")
    message = refusal("linearize", teacher, tmp_path, "--output", tmp_path / "run")
    assert "room for 16 crops of 16 pixels" in message


def test_dim_deep_pictures_are_refused_and_a_pixel_range_gives_the_eight_bit_result(teacher, tmp_path):
    for depth in (np.uint8, np.uint16):
        for path in write_pictures(tmp_path / depth.__name__, 16).iterdir():
            Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(depth)).save(path)
    clean, deep = tmp_path / "uint8", tmp_path / "uint16"
    assert "--pixel-range 0,255" in refusal(
        "linearize", teacher, deep, *BRIEF, "--output", tmp_path / "black"
    )
    assert "--pixel-range 0,255" in refusal("compare", teacher, "landmark", deep, "--img-size=16")

    lisa("linearize", teacher, clean, *BRIEF, "--output", tmp_path / "clean")
    run = tmp_path / "run"
    assert "black" not in lisa("linearize", teacher, deep, *BRIEF, "--pixel-range=0,255", "--output", run).err
    assert json.loads((run / "config.json").read_text())["pixel_range"] == [0, 255]

    def likeness(student, images, *options):
        return compared(teacher, student, images, "--img-size=16", "--max-images=3", *options)["rows"][0][
            "likeness"
        ]

    wanted = pytest.approx(likeness(tmp_path / "clean", clean), abs=0.01)  # 8 bits round as they are resized
    assert likeness(run, deep) == likeness(run, deep, "--pixel-range=0,255") == wanted
    assert likeness(tmp_path / "clean", deep, "--pixel-range=0,255") == wanted


@pytest.mark.parametrize("checked_bytes", [batches.CHECKED_BYTES, 0])
def test_every_picture_left_out_is_counted_with_its_reason(checked_bytes, teacher, tmp_path, monkeypatch):
    """A large folder is not read ahead, so its damage shows only as the pictures are drawn."""
    monkeypatch.setattr(batches, "CHECKED_BYTES", checked_bytes)
    photos = write_pictures(tmp_path / "photos", 40)
    for number in range(25):
        (photos / f"damaged-{number}.jpg").write_bytes(b"no image %d" % number)
    (photos / "cut.png").write_bytes((photos / "0.png").read_bytes()[:200])
    (photos / "raw.cr2").write_bytes(b"")
    options = [*BRIEF, "--batch-size=200", "--output", tmp_path / "run"]
    logs = [lisa("linearize", teacher, photos, *options).err]
    if checked_bytes:
        assert "36 to fit on and 4 held out" in logs[0]
        logs.append(lisa("compare", teacher, "landmark", photos, "--img-size=16", "--max-images=1").err)
    for log in logs:
        assert re.search(r"cannot be read: 26\n  25: .*not an image format.*\n  1: .*truncated", log)
        assert "raw.cr2" in log

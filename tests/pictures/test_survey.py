import re

import numpy as np
import pytest
from PIL import Image

from lisa_models.pictures.reading import read_image
from lisa_models.pictures.survey import survey
from tests.pictures.forms import as_rgb, write_png, write_tiff

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def ramp(low, high, dtype="u2"):
    return (low + RAMP * (high - low)).round().astype(dtype)


def said_of(paths, pixel_range=None):
    messages = []
    survey(paths, pixel_range, messages.append)
    return "\n".join(messages)


def advice_in(message):
    return [float(end) for end in re.search(r"--pixel-range (\S+?),(\S+?),", message).groups()]


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("low", "high", "shade", "advice"),
    [
        (0, 255, "black", [0, 255]),
        (12, 1000, "black", [0, 1023]),
        (0, 16383, "black", [0, 16383]),
        (32768, 33000, "flat", [32768, 33000]),
    ],
)
def test_a_narrow_range_is_named_and_the_advice_restores_the_picture(
    tmp_path, colour, low, high, shade, advice
):
    path = write_png(tmp_path / "a.png", as_rgb(ramp(low, high)) if colour else ramp(low, high))
    said = said_of([path])
    assert f"nearly {shade}: their values run from {low} to {high}" in said
    assert advice_in(said) == advice
    assert said_of([path], advice) == ""
    assert np.ptp(np.asarray(read_image(path, pixel_range=advice))) > 240


def test_a_hot_pixel_does_not_hide_a_dark_picture(tmp_path):
    values = ramp(0, 1000)
    values[5, 5] = 65535
    said = said_of([write_png(tmp_path / "a.png", values)])
    assert "from 0 to 65535" in said and advice_in(said) == [0, 1023]


@pytest.mark.parametrize(
    ("low", "high", "marker", "advice"), [(0, 1000, 65535, 1023), (29000, 31000, 0, 31000)]
)
def test_unmeasured_pixels_do_not_hide_a_narrow_range(tmp_path, low, high, marker, advice):
    values = ramp(low, high)
    values[20:24] = marker
    path = write_png(tmp_path / "a.png", values)
    assert advice_in(said_of([path])) == pytest.approx([low, advice], abs=2)
    assert said_of([path], advice_in(said_of([path]))) == ""


@pytest.mark.parametrize("ink", [0, 65535])
def test_a_deep_drawing_passes_in_silence(tmp_path, ink):
    assert said_of([write_png(tmp_path / "a.png", np.where(RAMP < 0.05, ink, 65535 - ink))]) == ""


def test_a_few_deep_pictures_are_seen_among_many_others(tmp_path):
    Image.fromarray(ramp(0, 255, "u1")).save(tmp_path / "a.jpg")
    paths = [tmp_path / "a.jpg"] * 5000 + [write_tiff(tmp_path / "a.tif", ramp(0, 4095))]
    assert advice_in(said_of(paths)) == [0, 4095]


def test_dark_pictures_beside_bright_ones_are_counted(tmp_path):
    paths = [write_png(tmp_path / f"{high}.png", ramp(0, high)) for high in (65535, 60000, 900)]
    assert re.search(r"1 of the 3 .*900\.png, come out nearly black: .* 0 to 900", said_of(paths))


def test_eight_bit_pictures_that_come_out_blank_are_named(tmp_path):
    assert "nearly black" in said_of([write_png(tmp_path / "labels.png", ramp(0, 3), 8)])
    unseen = np.dstack([as_rgb(ramp(0, 255)), np.zeros((64, 64))])
    assert "nearly white" in said_of([write_png(tmp_path / "transparent.png", unseen, 8)])


def test_a_range_that_does_not_suit_the_pictures_is_named(tmp_path):
    deep, shallow = (
        write_png(tmp_path / "a.png", ramp(0, 4095)),
        write_png(tmp_path / "b.png", ramp(0, 255), 8),
    )
    assert "mostly white" in said_of([deep], (0, 255))
    assert "nearly black" in said_of([deep], (0, 60000))
    assert "deeper pictures only" in said_of([shallow], (0, 4095))
    assert said_of([deep, shallow], (0, 4095)) == ""


def test_signed_pictures_get_one_range_for_all(tmp_path):
    paths = [write_tiff(tmp_path / f"{low}.tif", ramp(low, low + 2000, "i2")) for low in (-1000, 0)]
    assert advice_in(said_of(paths)) == [-1000, 2000]


def test_further_pages_are_not_dropped_without_a_word(tmp_path):
    first, second = (Image.fromarray(ramp(0, high, "u1")) for high in (255, 200))
    for name in ("a.tif", "a.gif", "a.png", "a.mpo"):
        first.save(tmp_path / name, save_all=True, append_images=[second])
    assert "3 of the 4 files checked" in said_of(sorted(tmp_path.iterdir()))


def test_photographs_pass_in_silence(real_data):
    assert said_of(sorted((real_data / "imagenette-160/val").rglob("*.*"))) == ""

import re

import numpy as np
import pytest
import tifffile
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.pictures.reading import read_image, read_picture
from lisa_models.pictures.survey import survey, survey_alongside
from tests.pictures.forms import as_rgb, write_png, write_tiff

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def ramp(low, high, dtype="u2"):
    return (low + RAMP * (high - low)).round().astype(dtype)


def said_of(paths, pixel_range=None):
    messages = []
    survey(paths, pixel_range, messages.append)
    return "\n".join(messages)


def refusal_of(paths, pixel_range=None, **options):
    with pytest.raises(InputError) as refusal:
        survey(paths, pixel_range, print, **options)
    return str(refusal.value)


def advice_in(message):
    return [float(end) for end in re.search(r"--pixel-range ([-\d.]+),([-\d.]+)", message).groups()]


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("low", "high", "advice"),
    [(0, 255, [0, 255]), (12, 1000, [0, 1023]), (0, 16383, [0, 16383]), (32768, 33000, [32768, 33000])],
)
def test_a_narrow_range_is_refused_and_the_advice_restores_the_picture(tmp_path, colour, low, high, advice):
    path = write_png(tmp_path / "a.png", as_rgb(ramp(low, high)) if colour else ramp(low, high))
    said = refusal_of([path])
    assert f"values run from {low} to {high}" in said
    with pytest.raises(InputError, match=re.escape(said)):
        read_image(path)
    assert advice_in(said) == advice
    assert said_of([path], advice) == ""
    assert np.ptp(np.asarray(read_image(path, pixel_range=advice))) > 240


def test_a_hot_pixel_does_not_hide_a_dark_picture(tmp_path):
    values = ramp(0, 1000)
    values[5, 5] = 65535
    assert advice_in(refusal_of([write_png(tmp_path / "a.png", values)])) == [0, 1023]
    values[5, 5] = 60000  # or is it a star?
    said = refusal_of([write_png(tmp_path / "a.png", values)])
    assert said.endswith("0,65535 (if the brightest lone pixels are faults, --pixel-range 0,1023)")


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_the_advice_clips_no_tiny_cell(tmp_path, dtype):
    field = np.random.default_rng(0).normal(100, 5, (512, 512)).astype(dtype)
    field[70:72, 90:92] = 9000
    path = write_tiff(tmp_path / "a.tif", field)
    assert advice_in(refusal_of([path])) == [0, 16383]
    assert said_of([path], (0, 16383)) == ""


@pytest.mark.parametrize(("dtype", "marker"), [("f4", -9999), ("i2", -32768), ("u2", 65535), ("u2", 9999)])
def test_declared_no_data_is_black_and_no_part_of_the_range(tmp_path, dtype, marker):
    values = ramp(160, 240, dtype)
    values[8:40] = marker
    Image.fromarray(values).save(path := tmp_path / "a.tif", tiffinfo={42113: str(marker)})
    assert advice_in(refusal_of([path])) == [160, 240]
    shown = np.asarray(read_image(path, pixel_range=(160, 240)))
    assert not shown[8:40].any() and shown[-1, -1, 0] == 255


@pytest.mark.parametrize(
    ("low", "high", "marker", "advice"), [(0, 1000, 65535, 1023), (29000, 31000, 0, 31000)]
)
def test_unmeasured_pixels_do_not_hide_a_narrow_range(tmp_path, low, high, marker, advice):
    values = ramp(low, high)
    values[20:24] = marker
    path = write_png(tmp_path / "a.png", values)
    assert advice_in(refusal_of([path])) == pytest.approx([low, advice], abs=2)
    assert said_of([path], advice_in(refusal_of([path]))) == ""


@pytest.mark.parametrize("ink", [0, 65535])
def test_a_deep_drawing_passes_in_silence(tmp_path, ink):
    assert said_of([write_png(tmp_path / "a.png", np.where(RAMP < 0.05, ink, 65535 - ink))]) == ""


def test_a_few_deep_pictures_are_seen_among_many_others(tmp_path):
    Image.fromarray(ramp(0, 255, "u1")).save(tmp_path / "a.jpg")
    paths = [tmp_path / "a.jpg"] * 5000 + [write_tiff(tmp_path / "a.tif", ramp(0, 4095))]
    assert advice_in(refusal_of(paths)) == [0, 4095]


def test_dark_pictures_beside_bright_ones_get_the_range_of_all(tmp_path):
    paths = [write_png(tmp_path / f"{high}.png", ramp(0, high)) for high in (65535, 60000, 900)]
    assert re.search(r"900\.png: .* 0 to 900, .* --pixel-range 0,65535$", refusal_of(paths))
    assert said_of(paths, (0, 65535)) == ""


def test_eight_bit_pictures_that_come_out_blank_are_named(tmp_path):
    assert "nearly black" in said_of([write_png(tmp_path / "labels.png", ramp(0, 3), 8)])
    unseen = np.dstack([as_rgb(ramp(0, 255)), np.zeros((64, 64))])
    assert "nearly white" in said_of([write_png(tmp_path / "transparent.png", unseen, 8)])


def test_a_range_that_does_not_suit_the_pictures_is_refused(tmp_path):
    deep, shallow = (
        write_png(tmp_path / "a.png", ramp(0, 4095)),
        write_png(tmp_path / "b.png", ramp(0, 255), 8),
    )
    assert advice_in(refusal_of([deep], (0, 255))) == advice_in(refusal_of([deep], (5000, 9000))) == [0, 4095]
    assert "or --pixel-range 0,60000 if they should" in refusal_of([deep], (0, 60000), is_saved=True)
    assert "nearly black" in said_of([deep], (0, 60000))
    assert "deeper pictures only" in said_of([shallow], (0, 4095))
    assert said_of([deep, shallow], (0, 4095)) == ""


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_what_a_mask_page_hides_is_black_and_no_part_of_the_range(tmp_path, dtype):
    """GDAL writes such a page for a mosaic's edges, with one more for each preview."""
    values, valid = ramp(160, 240, dtype), RAMP > 0.3
    values[~valid] = 255
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(values, metadata=None, extratags=[(274, "H", 1, 3)])  # upside down
        file.write(values[::2, ::2], subfiletype=1, metadata=None)
        file.write(~valid[::2, ::2], subfiletype=5, photometric="mask", metadata=None)
        file.write(valid, subfiletype=4, photometric="mask", metadata=None)
    for read in (read_image, read_picture):
        shown = np.asarray(read(path, pixel_range=(0, 255)))[::-1, ::-1, 0]
        np.testing.assert_allclose(shown, values * valid, atol=1e-3)
    if dtype == "u2":
        assert "run from 184 to 240" in refusal_of([path])


def test_signed_pictures_get_one_range_for_all(tmp_path):
    paths = [write_tiff(tmp_path / f"{low}.tif", ramp(low, low + 2000, "i2")) for low in (-1000, 0)]
    assert advice_in(refusal_of(paths)) == [-1000, 2000]


def test_further_pages_are_not_dropped_without_a_word(tmp_path):
    first, second = (Image.fromarray(ramp(0, high, "u1")) for high in (255, 200))
    for name in ("a.tif", "a.gif", "a.png", "a.mpo"):
        first.save(tmp_path / name, save_all=True, append_images=[second])
    assert re.findall(r"a\.(\w+)'", said_of(sorted(tmp_path.iterdir()))) == ["gif", "png", "tif"]


def test_every_stack_is_named_however_many_files_there_are(tmp_path):
    page = Image.fromarray(ramp(0, 255, "u1"))
    paths = [tmp_path / f"{index}.tif" for index in range(120)]
    for index, path in enumerate(paths):
        page.save(path, save_all=True, append_images=[page] * (index % 8 == 0))
    alongside = []
    assert list(survey_alongside(range(120), paths, None, alongside.append)) == list(range(120))
    for said in (said_of(paths), *alongside):
        assert sorted(map(int, re.findall(r"(\d+)\.tif", said))) == list(range(0, 120, 8))
    assert len(alongside) == 1


def test_photographs_pass_in_silence(real_data):
    assert said_of(sorted((real_data / "imagenette-160/val").rglob("*.*"))) == ""


def test_one_shade_is_not_advised_to_be_black(tmp_path):
    assert advice_in(refusal_of([write_png(tmp_path / "a.png", ramp(3000, 3000))])) == [0, 4095]

"""Large pictures take little memory, and give the pixels that Pillow gives for the whole."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from lisa_models.pictures import reading
from lisa_models.pictures.reading import read_image, read_shrinking_huge

NOISE = np.random.default_rng(0).integers(256, size=(61, 83, 4), dtype=np.uint8)


@pytest.fixture
def all_are_huge(monkeypatch):
    monkeypatch.setattr(reading, "BAND_PIXELS", 700)
    monkeypatch.setattr(reading, "HUGE_PIXELS", 0)


def save(image, path, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif, **options)
    return path


def as_pillow_shows(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def a_tenth(size):
    return size[0] // 10, size[1] // 10


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_bands_give_the_pixels_of_the_whole(all_are_huge, tmp_path, mode, orientation):
    path = save(Image.fromarray(NOISE).convert(mode), tmp_path / "a.png", orientation)
    whole = as_pillow_shows(path)
    np.testing.assert_array_equal(read_image(path), whole)
    np.testing.assert_array_equal(read_image(path, 25), whole.resize(read_image(path, 25).size))
    for resample in Image.Resampling:
        shrunk, full = read_shrinking_huge(path, a_tenth, resample)
        assert full == whole.size
        np.testing.assert_array_equal(shrunk, whole.resize(a_tenth(full), resample))


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_deep_bands_give_the_top_bytes(all_are_huge, tmp_path, orientation):
    deep = save(Image.fromarray(NOISE.view(np.uint16)[..., 0]), tmp_path / "deep.png", orientation)
    high = (NOISE.view(np.uint16)[..., 0] >> 8).astype(np.uint8)
    plain = save(Image.fromarray(high), tmp_path / "plain.png", orientation)
    np.testing.assert_array_equal(read_image(deep), as_pillow_shows(plain))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_coarsely_decoded_jpeg_is_turned_and_not_shifted(all_are_huge, tmp_path, orientation):
    """Its sides are no multiples of 8, so the coarse picture ends in partial pixels."""
    path = save(Image.fromarray(NOISE[:9, :12, :3]).resize((1001, 753)), tmp_path / "a.jpg", orientation)
    shrunk, full = read_shrinking_huge(path, lambda size: (size[0] // 20, size[1] // 20))
    whole = as_pillow_shows(path)
    assert full == whole.size and shrunk.size == (full[0] // 20, full[1] // 20)
    assert np.abs(np.asarray(shrunk, int) - whole.resize(shrunk.size)).mean() < 1


def test_an_ordinary_picture_stays_whole(tmp_path):
    path = save(Image.fromarray(NOISE[..., :3]), tmp_path / "a.jpg", 1)
    np.testing.assert_array_equal(read_shrinking_huge(path, a_tenth)[0], as_pillow_shows(path))


MEASURE = """
import re, sys
from lisa_models.pictures.reading import read_shrinking_huge
from lisa_models.pictures.survey import survey

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before = kilobytes("VmRSS")
for path in sys.argv[1:]:
    survey([path], None, str)
    read_shrinking_huge(path, lambda size: (85, 64))
    print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_huge_picture_is_never_copied(tmp_path):
    size, paths = (8000, 6000), [tmp_path / name for name in ("a.jpg", "deep.png", "clear.png")]
    for path, mode in zip(paths, ["RGB", "I;16", "RGBA"], strict=True):
        Image.new(mode, size).save(path, compress_level=1)
    lines = subprocess.run([sys.executable, "-c", MEASURE, *paths], capture_output=True, check=True).stdout
    jpeg, deep, clear = (int(line) / (size[0] * size[1]) for line in lines.split())
    assert jpeg < 1 and deep < 6 and clear < 6  # bytes a pixel; Pillow's own copy has 4

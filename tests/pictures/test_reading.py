from configparser import ConfigParser
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import ExifTags, Image

from lisa_models.errors import InputError
from lisa_models.pictures import reading
from lisa_models.pictures.finding import find_images, gather_images
from lisa_models.pictures.reading import read_image
from tests.manual import run_snippets
from tests.pictures.forms import write_bare_tiff

GREY = np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)
AS_RGB = np.stack([GREY] * 3, axis=-1)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "a.PNG"),
        ("RGB", "a.bmp"),
        ("L", "a.png"),
        ("L", "a.gif"),
        ("LA", "a.png"),
        ("P", "a.png"),
        ("RGBA", "a.png"),
        ("CMYK", "a.tiff"),
    ],
)
def test_every_mode_gives_the_same_pixels(tmp_path, mode, name):
    Image.fromarray(GREY).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), AS_RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), AS_RGB)


def test_transparent_pixels_are_white_whatever_they_hide(tmp_path):
    Image.new("RGBA", (2, 2), (9, 99, 9, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("short_side", [None, 16])
def test_exif_rotation_is_honoured(tmp_path, short_side):
    upright = np.zeros((128, 64, 3), np.uint8)
    upright[:64] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # "turn clockwise to view"
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif)
    pixels = np.asarray(read_image(tmp_path / "a.jpg", short_side))
    assert pixels.shape[:2] == ((32, 16) if short_side else (128, 64))
    assert pixels[:8].min() > 240 and pixels[-8:].max() < 15


@pytest.mark.parametrize("keep", [0, 10, 700])
def test_a_damaged_file_is_named(tmp_path, keep):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"cannot read .*cut\.jpg"):
        read_image(path)


def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(InputError, match=r"huge\.pgm.*limit for this format. TIFF, PNG and JPEG may have"):
        read_image(tmp_path / "huge.pgm")
    write_bare_tiff(tmp_path / "huge.tif", b"", (30_000, 30_000), BitsPerSample=8)
    with pytest.raises(InputError, match="900,000,000 pixels, and the limit is 536,870,912; cut it"):
        read_image(tmp_path / "huge.tif")


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg", "a.jp2"])
@pytest.mark.filterwarnings("error")
def test_pillows_own_limit_does_not_apply_to_the_formats_of_large_pictures(tmp_path, monkeypatch, name):
    Image.new("L", (64, 64), 128).save(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(reading, "BAND_PIXELS", 500)
    assert read_image(tmp_path / name).getextrema() == ((128, 128),) * 3


def test_a_strip_too_thin_to_resize_is_refused(tmp_path):
    Image.new("L", (1, 60_000)).save(tmp_path / "strip.png")
    with pytest.raises(InputError, match=r"strip\.png.*1,000 times"):
        read_image(tmp_path / "strip.png")


def test_pillows_lower_bound_has_what_the_reader_uses():
    """`has_transparency_data` came with 10.1, named tiles with 11.0 and AVIF's wheels with 11.3."""
    setup = ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    needed = map(Requirement, setup["options"]["install_requires"].strip().splitlines())
    (pillow,) = (requirement for requirement in needed if requirement.name == "pillow")
    assert list(pillow.specifier.filter(["10.0.0", "11.2.1", "11.3.0"])) == ["11.3.0"]


def test_the_search_skips_clutter_runs_and_cycles(tmp_path):
    wanted = ["2.JPG", "10.jpeg", "deep/er/1.webp"]
    clutter = ["._2.JPG", "Thumbs.db", ".cache/1.png", "__MACOSX/1.png", "run/run.json", "run/curves.png"]
    for name in wanted + clutter:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep/back").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in wanted]


def test_gathering_refuses_missing_and_empty_paths(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        gather_images([tmp_path / "absent.png"])
    with pytest.raises(InputError, match="holds no images"):
        gather_images([tmp_path])


def test_the_manuals_example_reads_twelve_bits_as_mid_grey(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_snippets("docs/pictures.md")["picture"].getextrema() == ((128, 128),) * 3

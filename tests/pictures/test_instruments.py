"""What GDAL, ImageJ and microscopes write by default is read as they mean it."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from lisa_models.pictures.picture import to_array
from lisa_models.pictures.reading import read_image, read_picture
from lisa_models.pictures.survey import survey
from tests.pictures.forms import as_rgb, write_png, write_tiff

COLOUR = np.random.default_rng(0).integers(1, 256, size=(32, 48, 3), dtype=np.uint8)
DEEP = COLOUR * np.uint16(257)


def said_of(path):
    messages = []
    survey([path], None, messages.append)
    return "\n".join(messages)


@pytest.mark.parametrize("name", ["a.tif", "a.jp2"])
def test_infrared_that_is_tagged_as_alpha_is_not_laid_over_white(tmp_path, name):
    infrared = 50 + COLOUR[..., 1] // 2
    infrared[:20], infrared[-1] = 0, 255  # outside the survey, and saturated
    Image.fromarray(np.dstack([COLOUR, infrared])).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), COLOUR)
    assert "tagged as alpha" in said_of(tmp_path / name)


@pytest.mark.parametrize(("values", "opaque"), [(COLOUR, 255), (DEEP, 65535), (DEEP, 255)])
def test_a_true_alpha_band_still_is(tmp_path, values, opaque):
    alpha = np.full(values.shape[:2], opaque, values.dtype)
    alpha[:20] = 0
    path = write_tiff(tmp_path / "a.tif", np.dstack([values, alpha]), extrasamples=["unassalpha"])
    for read in (read_image, read_picture):
        np.testing.assert_allclose(to_array(read(path)), np.where(alpha[..., None], COLOUR, 255), atol=1e-3)
    assert said_of(path) == ""


def test_bands_come_in_the_order_that_gdal_notes(tmp_path):
    items = "".join(
        f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{name}</Item>'
        for band, name in enumerate(["Blue", "Green", "Red", "Undefined"])
    )
    tags = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    bands = np.dstack([DEEP[..., ::-1], DEEP[..., 0]])
    tifffile.imwrite(
        tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig", extratags=tags
    )
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), COLOUR)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "webp", "compressionargs": {"lossless": True}},
        {"compression": "lerc"},
        {"compression": "jpeg2000", "ome": True, "tile": (16, 16)},
        {"bigtiff": True, "byteorder": ">"},
    ],
)
def test_newer_kinds_of_tiff(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", COLOUR, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), COLOUR)


@pytest.mark.parametrize(
    ("kind", "axes"),
    [("imagej", "CYX"), ("imagej", "ZCYX"), ("ome", "CYX"), ("ome", "CZYX"), ("ome", "TCYX")],
)
def test_a_microscopes_channels_are_one_picture(tmp_path, kind, axes):
    channels = np.moveaxis(DEEP, -1, 0)
    if is_stack := len(axes) == 4:
        channels = np.stack([channels, channels // 2], 1 - axes.index("C"))
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, channels, photometric="minisblack", metadata={"axes": axes}, **{kind: True})
    np.testing.assert_array_equal(read_image(path), COLOUR)
    assert ("several pages" in said_of(path)) == is_stack


def test_three_slices_are_no_colours(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(DEEP, -1, 0), imagej=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), as_rgb(COLOUR[..., 0]))
    assert "several pages" in said_of(tmp_path / "a.tif")


def test_an_ome_file_gives_its_own_channel_and_not_its_neighbours(tmp_path):
    plane = '<TiffData FirstC="{0}" PlaneCount="1"><UUID FileName="{0}.tif">urn:uuid:{0}</UUID></TiffData>'
    sizes = 'DimensionOrder="XYCZT" Type="uint16" SizeX="48" SizeY="32" SizeC="2" SizeZ="1" SizeT="1"'
    image = f"<Image><Pixels {sizes}>{plane.format(0)}{plane.format(1)}</Pixels></Image>"
    for channel in range(2):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{channel}">{image}</OME>'
        tifffile.imwrite(tmp_path / f"{channel}.tif", DEEP[..., channel], description=xml, metadata=None)
    np.testing.assert_array_equal(read_image(tmp_path / "1.tif"), as_rgb(COLOUR[..., 1]))


def srgb_of_linear(shares):
    """IEC 61966-2-1."""
    return 255 * np.where(shares <= 0.0031308, 12.92 * shares, 1.055 * shares ** (1 / 2.4) - 0.055)


def linear_profile(space):
    primaries = {"whitepoint": (0.3127, 0.329, 1), "primaries": (0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1)}
    return imagecodecs.cms_profile(space, gamma=1.0, **(primaries if space == "rgb" else {}))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_a_colour_profile_is_applied(tmp_path, name, mode):
    image = Image.fromarray(COLOUR).convert(mode)
    profile = linear_profile("gray" if mode == "L" and name != "a.webp" else "rgb")
    image.save(tmp_path / name, icc_profile=profile, lossless=True)
    expected = srgb_of_linear(np.asarray(image.convert("RGB")) / 255)
    # LittleCMS interpolates a table, which is coarse near black.
    assert np.quantile(np.abs(np.asarray(read_image(tmp_path / name)) - expected), 0.9) < 1


@pytest.mark.parametrize(("space", "values"), [("rgb", DEEP + 7), ("gray", DEEP[..., 0] + 7)])
def test_a_colour_profile_is_applied_at_full_depth(tmp_path, space, values):
    path = write_tiff(tmp_path / "a.tif", values, iccprofile=linear_profile(space))
    np.testing.assert_allclose(to_array(read_picture(path)), srgb_of_linear(as_rgb(values) / 65535), atol=0.1)


def test_an_srgb_profile_changes_no_pixel(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(COLOUR).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), COLOUR)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jp2", "a.avif"])
def test_every_level_of_a_deep_file_is_kept(tmp_path, name):
    values, path = np.arange(4096 * 3, dtype="u2").reshape(64, 64, 3) % 4096, tmp_path / name
    if name == "a.avif":
        path.write_bytes(imagecodecs.avif_encode(values, level=100, bitspersample=12, speed=10))
    elif name == "a.jp2":
        path.write_bytes(imagecodecs.jpeg2k_encode(values))
    else:
        (write_png if name == "a.png" else write_tiff)(path, values)
    found = to_array(read_picture(path, pixel_range=(0, 4095)))
    np.testing.assert_allclose(found * 4095 / 255, values, atol=0.01)

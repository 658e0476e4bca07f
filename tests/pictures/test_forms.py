"""One picture, written in many forms, reads as the same upright picture or is refused with its cause."""

import re
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from lisa_models.errors import InputError
from lisa_models.pictures.opening import upright_size
from lisa_models.pictures.reading import read_image
from lisa_models.pictures.survey import survey
from tests.pictures.forms import (
    STORED_FOR,
    as_rgb,
    exif,
    write_bare_tiff,
    write_netpbm,
    write_png,
    write_tiff,
)

COLOUR = np.random.default_rng(0).integers(256, size=(18, 20, 3), dtype=np.uint8)
COLOUR[0, :2] = [[0], [255]]
GREY = COLOUR[..., 0]
ORIENTATIONS = st.integers(1, 8)
# A type, its values for black and white, and whether the file declares them.
DEPTHS = [
    ("u1", (0, 255), True),
    ("u2", (0, 65535), True),
    ("u2", (0, 255), False),
    ("u2", (0, 1023), False),
    ("u2", (30000, 31000), False),
    ("i1", (-128, 127), False),
    ("i2", (-32768, 32767), False),
    ("i2", (-1024, 3071), False),
    ("u4", (0, 2**32 - 1), False),
    ("i4", (-(2**31), 2**31 - 1), False),
    ("i4", (0, 255), False),
    ("f4", (0, 1), False),
    ("f4", (-0.5, 200.25), False),
    ("f8", (0, 1), False),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("forms")


def stretched(picture, dtype, ends):
    values = ends[0] + picture / 255 * (ends[1] - ends[0])
    return (values if dtype[0] == "f" else values.round()).astype(dtype)


def with_opaque_alpha(values):
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return np.dstack([values, np.full(values.shape[:2], opaque, values.dtype)])


def assert_reads_as(path, picture, pixel_range=None):
    np.testing.assert_array_equal(read_image(path, pixel_range=pixel_range), as_rgb(picture))
    assert upright_size(path) == picture.shape[1::-1]


@settings(max_examples=200)
@given(
    depth=st.sampled_from(DEPTHS),
    kind=st.sampled_from(["minisblack", "miniswhite", "rgb", "unassalpha", "assocalpha", "unspecified"]),
    orientation=ORIENTATIONS,
    byteorder=st.sampled_from("<>"),
    compression=st.sampled_from([None, "zlib", "lzw", "zstd"]),
    bigtiff=st.booleans(),
    planes=st.booleans(),
    pieces=st.sampled_from([{}, {"rowsperstrip": 5}, {"tile": (16, 16)}]),
)
def test_any_tiff(folder, depth, kind, orientation, byteorder, compression, bigtiff, planes, pieces):
    dtype, ends, declared = depth
    if dtype not in ("u1", "u2") and kind == "assocalpha":
        kind = "unassalpha"
    picture = GREY if kind.startswith("min") else COLOUR
    values = stretched(255 - picture if kind == "miniswhite" else picture, dtype, ends)
    options = {"photometric": kind}
    if kind not in ("minisblack", "miniswhite", "rgb"):
        values, options = with_opaque_alpha(values), {"photometric": "rgb", "extrasamples": [kind]}
    options |= {"byteorder": byteorder, "compression": compression, "bigtiff": bigtiff, **pieces}
    path = write_tiff(folder / "a.tif", STORED_FOR[orientation](values), orientation, planes, **options)
    assert_reads_as(path, picture, None if declared else ends)


@given(depth=st.sampled_from(DEPTHS[:5]), colour=st.booleans(), alpha=st.booleans(), orientation=ORIENTATIONS)
def test_any_png(folder, depth, colour, alpha, orientation):
    dtype, ends, declared = depth
    picture = COLOUR if colour else GREY
    values = STORED_FOR[orientation](stretched(picture, dtype, ends))
    values = with_opaque_alpha(values) if alpha else values
    path = write_png(folder / "a.png", values, 8 * values.itemsize, eXIf=exif(orientation)[6:])
    assert_reads_as(path, picture, None if declared else ends)


@given(
    top=st.sampled_from([255, 1000, 4095, 65535]),
    colour=st.booleans(),
    plain=st.booleans(),
    dim=st.booleans(),
)
def test_any_netpbm(folder, top, colour, plain, dim):
    picture = COLOUR if colour else GREY
    values = picture if dim else stretched(picture, "u2", (0, top))
    assert_reads_as(write_netpbm(folder / "a.pnm", values, top, plain), picture, (0, 255) if dim else None)


TIFF_MODES = ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I;16B"]
WRITTEN_BY_PILLOW = [
    *(("tif", mode, {"compression": c}) for mode in TIFF_MODES for c in ("raw", "tiff_lzw", "packbits")),
    *(("png", mode, {}) for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16")),
    *(("webp", mode, {"lossless": True}) for mode in ("RGB", "RGBA")),
    *(("jpg", mode, {"quality": 100, "subsampling": 0}) for mode in ("L", "RGB", "CMYK")),
    *(("avif", mode, {"quality": 100, "speed": 10}) for mode in ("RGB", "RGBA")),
    *(("jp2", mode, {}) for mode in ("L", "LA", "RGB", "RGBA", "I;16")),
    *((suffix, "RGB", {}) for suffix in ("bmp", "dib", "tga", "pcx", "qoi", "j2k")),
    ("gif", "P", {}),
]


@settings(max_examples=200)
@given(form=st.sampled_from(WRITTEN_BY_PILLOW), orientation=ORIENTATIONS)
def test_whatever_pillow_writes(folder, form, orientation):
    suffix, mode, options = form
    pixels = GREY
    if suffix in ("tif", "png", "webp", "jpg", "avif"):
        pixels, options = STORED_FOR[orientation](GREY), options | {"exif": exif(orientation)}
    if mode.startswith("I"):
        image = Image.fromarray((pixels * np.uint16(257)).astype(">u2" if mode == "I;16B" else "<u2"))
    else:
        image = Image.fromarray(pixels).convert(mode)
    image.save(path := folder / f"a.{suffix}", **options)
    lossy = suffix in ("jpg", "avif")
    np.testing.assert_allclose(np.asarray(read_image(path), int), as_rgb(GREY), atol=2 * lossy)
    assert upright_size(path) == (20, 18)


def test_twelve_bits_are_the_depth_that_the_file_declares(tmp_path):
    bits = np.unpackbits(stretched(GREY, ">u2", (0, 4095)).view("u1")).reshape(-1, 16)[:, 4:]
    tags = {"BitsPerSample": 12, "PhotometricInterpretation": 1}
    assert_reads_as(write_bare_tiff(tmp_path / "a.tif", np.packbits(bits).tobytes(), (20, 18), **tags), GREY)


@pytest.mark.parametrize(("dtype", "ends"), [depth[:2] for depth in DEPTHS[5:]])
def test_pixels_without_a_depth_are_refused_with_advice_that_works(tmp_path, dtype, ends):
    path = write_tiff(tmp_path / "a.tif", stretched(GREY, dtype, ends))
    with pytest.raises(InputError, match=f"run from {ends[0]} to {ends[1]}") as refusal:
        read_image(path)
    advice = re.search(r"--pixel-range (\S+),(\S+)", str(refusal.value))
    assert_reads_as(path, GREY, [float(end) for end in advice.groups()])


@pytest.mark.parametrize(("dtype", "photometric"), [("u1", 0), ("u2", 1)])
def test_a_single_plane_keeps_its_depth_and_its_sense(tmp_path, dtype, photometric):
    values = stretched(GREY if photometric else 255 - GREY, dtype, (0, np.iinfo(dtype).max))
    tags = {"BitsPerSample": 8 * values.itemsize, "PhotometricInterpretation": photometric}
    path = write_bare_tiff(tmp_path / "a.tif", values.tobytes(), (20, 18), PlanarConfiguration=2, **tags)
    assert_reads_as(path, GREY)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("YCbCr", "raw"), ("YCbCr", "jpeg"), ("LAB", "raw"), ("CMYK", "jpeg"), ("PA", "raw")],
)
def test_other_colour_models_read_as_libtiff_reads_them(tmp_path, mode, compression):
    Image.fromarray(COLOUR).convert(mode).save(tmp_path / "a.tif", compression=compression)
    expected = Image.open(tmp_path / "a.tif").convert("RGB")
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / "a.tif"), int), expected, atol=1)


@pytest.mark.parametrize("compression", [None, "zlib", "jpeg"])
def test_a_truncated_tiff_is_not_filled_in(tmp_path, compression):
    path = write_tiff(tmp_path / "a.tif", COLOUR, compression=compression)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"a\.tif: it is truncated"):
        read_image(path)


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_is_turned_and_not_scrambled(tmp_path, mode):
    Image.fromarray(np.rot90(GREY)).convert(mode).save(tmp_path / "a.tif", exif=exif(6))
    assert_reads_as(tmp_path / "a.tif", GREY)


def test_sixteen_bits_with_white_as_zero_are_not_inverted(tmp_path):
    values = stretched(255 - GREY, "u2", (0, 65535))
    assert_reads_as(write_tiff(tmp_path / "a.tif", values, photometric="miniswhite"), GREY)


def test_a_tiff_may_give_its_orientation_in_xmp_alone(tmp_path):
    xmp = b'<x tiff:Orientation="6"/>'
    tifffile.imwrite(tmp_path / "a.tif", np.rot90(GREY), extratags=[(700, "B", len(xmp), xmp)])
    assert_reads_as(tmp_path / "a.tif", GREY)


def test_a_maps_missing_data_is_no_part_of_the_advised_range(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.array([[np.finfo("f4").min, 0, 255, 255]], "f4"))
    with pytest.raises(InputError, match=r"--pixel-range 0,255$"):
        read_image(path)
    assert_reads_as(path, np.array([[0, 0, 255, 255]]), (0, 255))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [2, 3, 5])
def test_several_grey_bands_are_red_green_and_blue(tmp_path, channels, dtype, planes, compression):
    """As GDAL tags all but 8-bit bands by default."""
    picture = np.dstack([COLOUR, COLOUR])[..., :channels]
    values = stretched(picture, dtype, (0, np.iinfo(dtype).max))
    options = {"photometric": "minisblack", "planarconfig": "contig", "compression": compression}
    path, said = write_tiff(tmp_path / "a.tif", values, planes=planes, **options), []
    assert_reads_as(path, COLOUR * (np.arange(3) < channels))
    survey([path], None, said.append)
    assert ["more bands than" in line and "a.tif" in line for line in said] == [True] * (channels > 3)


def test_a_preview_before_the_picture_is_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(COLOUR[::4, ::4], subfiletype=1)
        file.write(stretched(GREY, "u2", (0, 65535)))
    assert_reads_as(tmp_path / "a.tif", GREY)


@pytest.mark.parametrize("scale", [1, 257])
def test_a_tiff_palette_may_hold_eight_or_sixteen_bits(tmp_path, scale):
    colours = np.tile(np.arange(255, -1, -1, dtype="u2") * scale, (3, 1))
    assert_reads_as(write_tiff(tmp_path / "a.tif", 255 - GREY, photometric="palette", colormap=colours), GREY)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"PhotometricInterpretation": 6}, "subsampling"),
        ({"PhotometricInterpretation": 2, "DNGVersion": 1}, "raw"),
    ],
)
def test_a_tiff_that_would_read_as_something_else_is_refused(tmp_path, tags, cause):
    tags = tags | {"BitsPerSample": 8, "SamplesPerPixel": 3}
    with pytest.raises(InputError, match=f"a.tif: .*{cause}"):
        read_image(write_bare_tiff(tmp_path / "a.tif", COLOUR.tobytes(), (20, 18), **tags))


def test_jpeg_2000_gives_its_stored_values(tmp_path):
    Image.fromarray(GREY.astype("u2")).save(tmp_path / "grey.jp2")
    assert_reads_as(tmp_path / "grey.jp2", GREY, (0, 255))
    values = stretched(COLOUR, "u2", (0, 4095))
    (tmp_path / "colour.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, bitspersample=12))
    assert_reads_as(tmp_path / "colour.jp2", COLOUR)


@pytest.mark.parametrize(
    ("values", "bits", "key", "expected"),
    [
        ([[0x1234, 0x1235]], 16, [0x1234], [255, 0x12]),
        ([[[0x1200] * 3, [0x1201] * 3]], 16, [0x1200] * 3, [255, 0x12]),
        ([[0b00011001]], 2, [1], [0, 255, 170, 255]),
        ([[0x12]], 4, [2], [17, 255]),
    ],
)
def test_a_pngs_transparent_value_is_white_at_any_depth(tmp_path, values, bits, key, expected):
    path = write_png(tmp_path / "a.png", np.array(values), bits, tRNS=np.array(key, ">u2").tobytes())
    assert_reads_as(path, np.array([expected]), (0, 65535))


def test_deep_alpha_is_laid_over_white(tmp_path):
    straight, premultiplied = (np.array([[[grey] * 3 + [0x3333]]], "u2") for grey in (500, 100))
    expected = np.array([[round(0.2 * 100 + 0.8 * 255)]])
    assert_reads_as(write_png(tmp_path / "a.png", straight), expected, (0, 1275))
    assert_reads_as(
        write_tiff(tmp_path / "a.tif", premultiplied, extrasamples=["assocalpha"]), expected, (0, 1275)
    )


def test_a_range_clips_and_leaves_eight_bits_alone(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.array([[np.nan, -np.inf, 5, 12, 25, np.inf]], "f4"))
    assert_reads_as(path, np.array([[0, 0, 0, 51, 255, 255]]), (10, 20))
    assert_reads_as(write_png(tmp_path / "a.png", GREY, 8), GREY, (0, 4095))


def test_a_tag_of_the_wrong_type_does_not_stop_the_turn(tmp_path):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack(
        "<HHI4s", 282, 2, 3, b"72"
    )  # XResolution as text
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.jpg", exif=tags, quality=100)
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / "a.jpg"), int), as_rgb(GREY), atol=2)


def test_bulky_or_damaged_metadata_does_not_stop_the_reading(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>' + " " * 3_000_000, zip=True)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "xmp.png", pnginfo=text, icc_profile=bytes(2_000_000))
    assert_reads_as(tmp_path / "xmp.png", GREY)
    assert_reads_as(write_png(tmp_path / "exif.png", GREY, 8, eXIf=b"not EXIF at all"), GREY)


@pytest.mark.parametrize("value", [(5, 5), (9, 1), (0, np.inf), (0, np.nan), (1,), 255, "01", ("0", "9")])
def test_a_range_is_two_rising_numbers(value):
    with pytest.raises(InputError, match="two numbers"):
        read_image("a.png", pixel_range=value)


@pytest.mark.parametrize("suffix", ["bmp", "dib"])
def test_a_bitmap_of_two_colours_may_spend_eight_bits_on_each(suffix, tmp_path):
    image = Image.fromarray(GREY // 128)
    image.putpalette([0, 0, 0, 255, 255, 255])
    for form in (image, image.convert("1")):
        form.save(tmp_path / f"a.{suffix}")
        assert_reads_as(tmp_path / f"a.{suffix}", GREY // 128 * 255)


def test_a_bitmap_of_sixteen_greys_keeps_its_four_bits(tmp_path):
    header = struct.pack("<IiiHH24x", 40, 8, 1, 1, 4)
    palette = bytes(np.repeat(np.arange(16, dtype=np.uint8), 4))
    (tmp_path / "a.dib").write_bytes(header + palette + bytes.fromhex("0123cdef"))
    assert_reads_as(tmp_path / "a.dib", np.array([[0, 1, 2, 3, 12, 13, 14, 15]]))

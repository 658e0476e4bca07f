"""Which pixels each patch stands for: padding, turns, resizing and tiles."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from lisa_models import FeatureExtractor, extract_features
from lisa_models.errors import InputError
from lisa_models.features.maps import Mosaic, cut
from tests.features.support import by_transformers, close, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*no preprocessor_config")


def test_a_partial_patch_is_filled_by_mirroring(dino, original):
    picture = noise(9, 14)
    rows, columns = [*range(9), 8, 7, 6], [*range(14), 13, 12]
    found, record = extract_features(dino, picture)
    close(found, by_transformers(original, Image.fromarray(np.asarray(picture)[rows][:, columns])))
    assert record["picture_size"] == record["input_size"] == [9, 14] and record["padding"] == [3, 2]
    assert extract_features(dino, noise(1, 1))[0]["patches"].shape == (1, 1, 32)


def test_the_map_is_of_the_upright_picture(dino, original, tmp_path):
    picture, exif = noise(12, 20), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.rotate(90, expand=True).convert("RGBA").save(tmp_path / "turned.PNG", exif=exif)
    with Image.open(tmp_path / "turned.PNG") as opened:
        for source in (tmp_path / "turned.PNG", opened):
            found, record = extract_features(dino, source)
            close(found, by_transformers(original, picture))
            assert record["picture_size"] == [12, 20]


@pytest.mark.parametrize(
    ("options", "size", "cell"),
    [
        ({"img_size": 8}, (8, 8), [12, 20]),
        ({"img_size": (12, 80)}, (12, 80), [8, 2]),
        ({"scale": 0.5}, (12, 20), [8, 8]),
    ],
)
def test_resizing_is_recorded_in_the_pictures_own_pixels(options, size, cell, dino, original):
    picture = noise(24, 40)
    found, record = extract_features(dino, picture, **options)
    close(found, by_transformers(original, picture.resize(size[::-1], Image.Resampling.BICUBIC)))
    assert record["input_size"] == list(size) and record["maps"]["patches"]["cell_size"] == cell


def test_deep_pixels_take_their_range(dino, original, tmp_path):
    grey = noise(8, 12).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 16)
    deep.save(tmp_path / "cell.png")
    found = extract_features(dino, tmp_path / "cell.png", pixel_range=(0, 4080))[0]
    close(found, by_transformers(original, grey.convert("RGB")))
    shades = np.asarray(deep) + np.uint16(7)  # under half of one of 256 levels
    Image.fromarray(shades).save(tmp_path / "lighter.png")
    lighter = extract_features(dino, tmp_path / "lighter.png", pixel_range=(0, 4080))[0]
    assert (lighter["patches"] - found["patches"]).abs().max() > 1e-3
    with pytest.raises(InputError, match=r"pixel_range=\(0, 4095\)"):
        extract_features(dino, tmp_path / "cell.png")
    close(extract_features(dino, deep, pixel_range=(0, 4080))[0], found)
    with pytest.raises(InputError, match="uint16 pixels have no fixed black and white"):
        extract_features(dino, deep)


def test_one_extractor_takes_files_images_and_arrays(dino, original, tmp_path):
    extractor = FeatureExtractor(shutil.copytree(dino, tmp_path / "model"), pixel_range=(0, 1))
    shutil.rmtree(tmp_path / "model")
    picture = noise(8, 12)
    picture.save(tmp_path / "a.png")
    with pytest.warns(UserWarning, match="deeper pictures only"):
        close(extractor(tmp_path / "a.png")[0], wanted := by_transformers(original, picture))
    values, grey = np.asarray(picture), picture.convert("L")
    for form in (picture, values, values / 255, values[..., ::-1].copy()[..., ::-1]):
        close(extractor(form)[0], wanted)
    for form in (np.asarray(grey), np.asarray(grey)[..., None] / np.float32(255)):
        close(extractor(form)[0], by_transformers(original, grey.convert("RGB")))
    for wrong in (values.transpose(2, 0, 1), values[None], values[:0], np.zeros((8, 8, 4), np.uint8)):
        with pytest.raises(InputError, match="must have the shape"):
            extractor(wrong)
    with pytest.raises(TypeError, match="not a Tensor"):
        extractor(torch.zeros(3, 8, 8))


def test_tiles_are_run_alone_and_fade_into_one_another(dino, original):
    picture = noise(16, 24)
    left, right = (by_transformers(original, picture.crop((x, 0, x + 16, 16))) for x in (0, 8))
    found, record = extract_features(dino, picture, tile=18, overlap=7)
    fade = torch.tensor([0.75, 0.25])[:, None]
    shared = fade * left["patches"][:, 2:] + (1 - fade) * right["patches"][:, :2]
    close(found["patches"], torch.cat([left["patches"][:, :2], shared, right["patches"][:, 2:]], 1))
    close(found["pooled"], (left["pooled"] + right["pooled"]) / 2)
    assert record["tiles"] == {"size": [16, 16], "tops": [0], "lefts": [0, 8]}
    close(extract_features(dino, picture, tile=24)[0], by_transformers(original, picture))


@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 12), st.floats(0, 0.5), st.sampled_from([2, 8]))
def test_tiles_cut_from_a_map_make_that_map_again(rows, columns, tile, share, stride):
    overlap = 8 * int(tile * share)
    down, across = (cut(8 * side, 8 * tile, overlap, 8) for side in (rows, columns))
    whole, mosaic = torch.randn(8 * rows // stride, 8 * columns // stride, 2), Mosaic(down, across, stride)
    for row, top in enumerate(down.starts):
        for column, left in enumerate(across.starts):
            part = whole[top // stride :, left // stride :][
                : down.length // stride, : across.length // stride
            ]
            mosaic.add(row, column, part)
    close(mosaic.map, whole)
    assert all(0 < gap <= down.length - overlap for gap in np.diff(down.starts))


def test_the_limit_applies_to_what_is_run_at_once(dino):
    picture = noise(40, 41)
    with pytest.raises(InputError, match=r"110 patches, and the limit is 100\. Cut tiles with tile=40"):
        extract_features(dino, picture, max_patches=100)
    assert extract_features(dino, picture, max_patches=100, tile=40)[0]["patches"].shape == (10, 11, 32)
    with pytest.raises(InputError, match="resized to over"):
        extract_features(dino, picture, scale=1e300, tile=40)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_dtype_only_rounds_the_result(name, dtype, dino):
    exact, found = (extract_features(dino, noise(8, 8), dtype=choice)[0] for choice in ("fp32", name))
    torch.testing.assert_close(
        found, {key: tensor.to(dtype) for key, tensor in exact.items()}, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [2]}, "0 to 1"),
        ({"layers": 1}, "layers= takes"),
        ({"layers": []}, "layers= takes"),
        ({"dtype": "int8"}, "dtype= takes"),
        ({"attention": "lisa"}, "landmark or softmax"),
        ({"attention": "softmax", "tolerance": 0.1}, "softmax takes none"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"model_kwargs": {"window": 8}}, "no longer has window. Give tolerance="),
        ({"model_kwargs": {"depth": 1}}, "tolerance and exact_below.*depth"),
        ({"img_size": (0, 4)}, "img_size= takes"),
        ({"img_size": 8, "scale": 2}, "not both"),
        ({"scale": float("nan")}, "scale= takes"),
        ({"overlap": 4}, "Give tile= too"),
        ({"tile": 16, "overlap": 9}, "0 to 8"),
        ({"tile": 7}, "at least 8"),
        ({"precision": "half"}, "precision= takes"),
    ],
)
def test_bad_options_are_named(options, cause, dino):
    with pytest.raises(InputError, match=cause):
        extract_features(dino, noise(8, 8), **options)

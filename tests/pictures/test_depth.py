"""Detail finer than one of 256 levels reaches the model, on each of the ways that lead there."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import create_transform

from lisa_models.analysis.attention_maps import attention_maps
from lisa_models.convert.plan import FOR_VITS, Plan
from lisa_models.convert.views import RandomViews
from lisa_models.errors import InputError
from lisa_models.pictures.batches import Loader, Picture
from lisa_models.pictures.class_folders import LabelledImages
from lisa_models.pictures.framing import read_input
from lisa_models.runtime.hardware import choose_hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.training.loading import PixelCache, training_dataset
from tests.pictures.forms import write_png

SETTINGS = {"input_size": (3, 24, 32), "mean": (0.4,) * 3, "std": (1,) * 3, "interpolation": "bicubic"}
SETTINGS |= {"crop_pct": 0.9, "crop_mode": "center"}
WHOLE = {"pixel_range": (0, 65535)}
PATTERN = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (7, 11, 3), dtype=np.uint8)).resize((67, 41))
)


@pytest.fixture
def files(tmp_path):
    """An ordinary picture, and the same in the low byte of a deep one, where 8 bits would show nothing."""
    return write_png(tmp_path / "plain.png", PATTERN, 8), write_png(tmp_path / "faint.png", PATTERN)


def assert_same_pattern(plain, faint):
    """But for the rounding of the ordinary picture."""
    torch.testing.assert_close((faint + 0.4) * 65535, (plain + 0.4) * 255, atol=2, rtol=0)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(24, 32), (33, 33)])
def test_a_deep_picture_is_framed_as_timm_frames_an_ordinary_one(files, size, crop_mode, channels):
    settings = SETTINGS | {"input_size": (3, *size), "crop_mode": crop_mode}
    expected = create_transform(**settings)(Image.fromarray(PATTERN))
    assert torch.equal(read_input(files[0], settings), expected)
    if channels == 1:
        settings |= {"input_size": (1, *size), "mean": (0.4,), "std": (1,)}
        expected = (expected * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(0, keepdim=True)
        if crop_mode == "border":  # for which timm takes three means
            return
    torch.testing.assert_close(read_input(files[1], settings, (0, 255)), expected, atol=1.5 / 255, rtol=0)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_crop_that_is_larger_than_the_picture_has_timms_margin(files, crop_mode):
    settings = SETTINGS | {"crop_pct": 1.15, "crop_mode": crop_mode}
    expected = create_transform(**settings)(Image.fromarray(PATTERN))
    torch.testing.assert_close(read_input(files[1], settings, (0, 255)), expected, atol=1.5 / 255, rtol=0)


@pytest.mark.parametrize("augment", ["none", "light"])
def test_training(files, augment):
    dataset = training_dataset(LabelledImages.unlabelled(files), SETTINGS | WHOLE, augment, flip=True)
    assert not dataset.preload(Reporter(quiet=True), check_all=True)
    for seed in range(4):
        assert_same_pattern(dataset[0, seed][0], dataset[1, seed][0])


def test_strong_augmentation(files):
    settings = SETTINGS | {"pixel_range": (0, 1000)}
    dataset = training_dataset(LabelledImages.unlabelled(files), settings, "strong", flip=True)
    levels = sorted(len(dataset[1, seed][0].unique()) for seed in range(20))
    assert levels[5] > 1000  # posterising and equalising leave few


def test_spawned_workers_get_the_cached_values():
    cache = PixelCache()
    cache.update({0: PATTERN[:1, :1], 1: PATTERN / np.float32(7)})
    np.testing.assert_array_equal(pickle.loads(ForkingPickler.dumps(cache))[1], PATTERN / np.float32(7))


@pytest.mark.parametrize(("own_scale", "side"), [(False, 32), (True, 32), (False, 128)])
def test_conversion(files, own_scale, side):
    loader = Loader(SETTINGS | WHOLE, own_scale, choose_hardware("cpu"), Reporter())
    assert_same_pattern(*next(loader.plain_batches([Picture(path) for path in files], side, 2)))
    plan = Plan("any", img_size=[side], batch_size=4)
    assert_same_pattern(*(RandomViews([Picture(path)], loader, plan, FOR_VITS)[0][0] for path in files))


def test_a_deep_pillow_image_is_not_clipped_on_its_way_to_an_attention_map():
    model = timm.create_model("lisa_deit_tiny", depth=1, img_size=32)
    with pytest.raises(InputError, match="over 8 bits"):
        attention_maps(model, Image.fromarray(PATTERN[..., 0] * np.uint16(257)))

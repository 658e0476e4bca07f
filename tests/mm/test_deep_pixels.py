"""Deep pictures keep their depth through mmseg's usual steps."""

import numpy as np
import pytest
from mmcv.transforms import Compose, LoadImageFromFile
from mmseg.datasets.transforms import PhotoMetricDistortion, Resize
from PIL import Image

from lisa_models.mm.pictures import upright_size
from tests.pictures.forms import write_png

PATTERN = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (7, 11, 3), dtype=np.uint8)).resize((67, 41))
)


@pytest.mark.parametrize("backend", ["cv2", "pillow"])
@pytest.mark.parametrize("keep_ratio", [False, True])
def test_a_deep_picture_is_changed_as_an_ordinary_one_and_not_rounded(tmp_path, backend, keep_ratio):
    load = LoadImageFromFile(imdecode_backend="lisa", pixel_range=(0, 4080))
    steps = Compose(
        [load, Resize(scale=(90, 50), keep_ratio=keep_ratio, backend=backend), PhotoMetricDistortion()]
    )
    paths = (
        write_png(tmp_path / "a.png", PATTERN, 8),
        write_png(tmp_path / "b.png", PATTERN * np.uint16(16) + 3),
    )
    np.testing.assert_allclose(load({"img_path": paths[1]})["img"], PATTERN[..., ::-1] + 3 / 16, atol=1e-4)
    for seed in range(10):
        results = []
        for path in paths:
            np.random.seed(seed)
            results.append(steps({"img_path": path})["img"])
        plain, deep = results
        assert np.abs(deep - plain).mean() < 2.5 and len(np.unique(deep)) > 1000


def test_damaged_exif_is_passed_over_as_in_every_command(tmp_path):
    assert upright_size(write_png(tmp_path / "a.png", PATTERN, 8, eXIf=b"not EXIF at all")) == (67, 41)

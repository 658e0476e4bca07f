"""What `lisa show` gives the model, and where a point falls on it."""

import pytest
from PIL import Image

from lisa_models.analysis.attention_maps import capture, figure
from lisa_models.models.folder import save_model_folder
from lisa_models.pictures import reading
from tests.models.small import create
from tests.training.commands import lisa


@pytest.mark.parametrize("huge_from", [0, 2**25])
@pytest.mark.parametrize(("size", "grid"), [("16", (2, 4)), ("16x16", (2, 2)), ("40x24", (5, 3))])
def test_a_point_is_a_pixel_of_the_file(tmp_path, monkeypatch, huge_from, size, grid):
    views = []
    monkeypatch.setattr(figure, "draw_png", lambda shown: views.append(shown) or b"")
    monkeypatch.setattr(reading, "HUGE_PIXELS", huge_from)
    monkeypatch.setattr(capture, "PHOTO_SIDE", 50)
    monkeypatch.chdir(tmp_path)
    save_model_folder(create("deit"), "model")
    Image.new("RGB", (800, 400), "red").save("photo.jpg")
    lisa("show", "model", "photo.jpg", "--img-size", size, "--point=790,10")
    (maps,) = views[0].layers.values()
    assert maps.grid == grid and views[0].token(maps) == maps.num_prefix_tokens + grid[1] - 1

"""Conversions and comparisons at sizes that are not square."""

import numpy as np
import torch
from PIL import Image

from lisa_models.convert.plan import FOR_VITS, Plan
from lisa_models.convert.views import RandomViews
from lisa_models.pictures import reading
from lisa_models.pictures.batches import Loader, Picture
from lisa_models.runtime.hardware import choose_hardware
from lisa_models.runtime.progress import Reporter
from tests.convert.outputs import compared, recorded, reported_sizes
from tests.training.commands import lisa, refusal, weights


def loader():
    return Loader(
        {"input_size": (3, 16, 16), "mean": (0,), "std": (1,)}, False, choose_hardware("cpu"), Reporter()
    )


def test_a_wide_conversion_is_fitted_resumed_and_compared(teacher, photos, tmp_path):
    arguments = ["linearize", teacher, photos, "--batch-size=2", "--device=cpu", "--output", tmp_path]
    assert "Use 16x24 or 16x28" in refusal(*arguments, "--img-size=16x26")
    report = lisa(*arguments, "--img-size=20,8x24", "--steps=1").out
    assert reported_sizes(report) == ["8x24", "20", "40"]
    assert recorded(tmp_path)["conversion"]["sizes"] == [[8, 24], 20]
    assert weights(tmp_path)["blocks.0.attn.key_pos"].shape[:2] == (2, 6)
    assert "8x24,20, not 24x8,20" in refusal(*arguments, "--resume", "--img-size=20,24x8")
    assert "Resuming" in lisa(*arguments, "--resume", "--img-size=8x24,20x20", "--steps=2", "--no-report").err
    assert [row["size"] for row in compared(teacher, tmp_path, photos, "--max-images=1")["rows"]] == [
        [8, 24],
        20,
        40,
        "own",
    ]


def test_wide_views_keep_a_disc_round(tmp_path):
    rows, columns = np.ogrid[-48:48, -144:144]
    Image.fromarray(np.uint8(255) * (rows**2 + columns**2 < 8**2)).save(tmp_path / "a.png")
    plan = Plan("", img_size=[(32, 96)], batch_size=20)
    images, _ = RandomViews([Picture(tmp_path / "a.png")], loader(), plan, FOR_VITS)[0]
    assert images.shape == (20, 3, 32, 96)
    bright = images[:, 0] > 0.5
    torch.testing.assert_close(bright.any(1).sum(1) / bright.any(2).sum(1), torch.ones(20), rtol=0, atol=0.6)


def test_a_part_of_a_huge_picture_is_cut_from_a_smaller_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "HUGE_PIXELS", 0)
    picture, box = Image.new("RGB", (400, 200)), (200, 0, 400, 100)
    picture.paste("red", box)
    picture.save(tmp_path / "a.png")
    part = loader().read(Picture(tmp_path / "a.png", box), short_side=10)
    assert part.size == (40, 20) and np.asarray(part)[..., 0].mean() > 250

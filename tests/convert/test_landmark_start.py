"""Conversions that start as near their teacher as landmark attention is."""

import pytest
import timm
import torch
import transformers

from lisa_models import linearize
from lisa_models.convert.fitting import Fitter
from tests.convert.outputs import BRIEF, COARSE, COARSE_FLAGS, cosines, recorded
from tests.training.commands import lisa, refusal, weights

LARGE = ["--img-size=100,104", "--steps=1", "--batch-size=1", "--device=cpu", "--no-report", *COARSE_FLAGS]


@pytest.mark.parametrize("attention", ["landmark", "lisa_landmark"])
def test_no_minutes_need_no_pictures(attention, teacher, tmp_path):
    lisa("linearize", teacher, "--attention", attention, "--minutes=0", *COARSE_FLAGS, "--output", tmp_path)
    student = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    original = linearize(transformers.ViTForImageClassification.from_pretrained(teacher), **COARSE)
    image = torch.randn(1, 3, 128, 96)
    wanted = original(image, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(student(image), wanted, rtol=1e-4, atol=1e-4)
    assert recorded(tmp_path)["teacher"]["name"] == teacher.name


def test_a_folder_that_was_never_fitted_can_be_fitted_later(teacher, photos, tmp_path):
    arguments = ["linearize", teacher, "--output", tmp_path]
    lisa(*arguments, "--attention=lisa_landmark", "--minutes=0", *COARSE_FLAGS)
    assert "name a folder of pictures" in refusal(*arguments, "--resume", "--minutes=1")
    lisa(*arguments, photos, "--resume", *LARGE, "--lr=3e-4")
    assert recorded(tmp_path)["conversion"]["sizes"] == [100, 104]
    assert torch.load(tmp_path / "checkpoint.pt")["model"]["blocks.0.attn.walk_gain"].any()


@pytest.mark.parametrize("attention", ["landmark", "lisa_landmark"])
def test_a_fit_never_ends_worse_than_its_start(attention, teacher, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Fitter, "tuning_step", lambda self, *_: self.student.blocks[0].attn.proj.weight.data.normal_()
    )
    arguments = ["linearize", teacher, "--attention", attention]
    log = lisa(*arguments, photos, *LARGE, "--output", tmp_path / "ruined").err
    assert sum(cosines(log)[-1]) < sum(cosines(log)[0]) and "the folder holds the start" in log
    lisa(*arguments, "--minutes=0", *COARSE_FLAGS, "--output", tmp_path / "start")
    torch.testing.assert_close(weights(tmp_path / "ruined"), weights(tmp_path / "start"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "lr"),
    [(["--attention=landmark"], 2e-5), (["--attention=landmark", "--lr=1e-4"], 1e-4), ([], 1e-4)],
)
def test_a_near_start_is_tuned_gently(options, lr, teacher, photos, tmp_path):
    coarse = COARSE_FLAGS if options else []
    lisa("linearize", teacher, photos, *BRIEF, "--img-size=100", *coarse, *options, "--output", tmp_path)
    groups = torch.load(tmp_path / "checkpoint.pt")["optimizer"]["param_groups"]
    assert min(group["peak"] for group in groups) == lr


def test_sizes_at_which_it_is_exact_are_named(teacher, photos, tmp_path):
    arguments = ["linearize", teacher, photos, "--attention=landmark", *BRIEF]
    log = lisa(*arguments, "--output", tmp_path / "small").err
    assert "At 16 and 20 pixels landmark attention is exact, so there is nothing to fit" in log
    assert len(cosines(log)) == 1
    mixed = [*COARSE_FLAGS, "--img-size=100", "--output", tmp_path / "mixed"]
    log = lisa(*arguments, *mixed).err
    assert (
        "At 16 and 20 pixels landmark attention is exact, so only the other" in log and len(cosines(log)) == 2
    )

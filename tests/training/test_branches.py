import math

import pytest
import timm
import torch

from lisa_models.training.loop import measure_local_branch
from tests.training.commands import metrics, weights


def deit(**options):
    return timm.create_model("lisa_deit_tiny", img_size=16, patch_size=4, depth=2, embed_dim=24, **options)


def test_a_box_blur_has_the_entropy_of_its_neighbours_count():
    model = deit()
    for block, logit in zip(model.blocks, (0.0, math.log(3)), strict=True):
        torch.nn.init.zeros_(block.attn.qkv.weight)
        torch.nn.init.constant_(block.attn.alpha_logit, logit)
    corners, edges, inner = 4 * math.log(4), 8 * math.log(6), 4 * math.log(9)
    expected = {"alpha": (0.5 + 0.75) / 2, "local_entropy": (corners + edges + inner) / 16 / math.log(9)}
    assert measure_local_branch(model, torch.randn(1, 3, 16, 16)) == pytest.approx(expected)


def test_a_sharp_softmax_has_next_to_none():
    model = deit()
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=30)
    assert measure_local_branch(model, torch.randn(1, 3, 16, 16))["local_entropy"] < 0.2


@pytest.mark.parametrize("options", [{"attention": "flatten"}, {"alpha": 0}, {"local_window": 1}], ids=str)
def test_nothing_is_measured_without_a_window(options):
    assert measure_local_branch(deit(**options), torch.randn(1, 3, 16, 16)) == {}


def test_a_run_records_each_epochs_alpha(trained):
    history = metrics(trained)
    logits = torch.cat([tensor for name, tensor in weights(trained).items() if name.endswith("alpha_logit")])
    assert history[-1]["alpha"] == pytest.approx(logits.sigmoid().mean().item(), rel=1e-5)
    assert history[0]["alpha"] != history[-1]["alpha"]

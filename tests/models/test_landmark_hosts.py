"""Landmark attention in every host, on softmax's weights."""

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from lisa_models.analysis.counts import count_model
from lisa_models.errors import InputError
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import save_model_folder
from tests.models.small import FAMILIES, PYRAMIDS, create, perturbed, two_levels, without_gradient
from tests.training.commands import lisa

COARSE = {"tolerance": 100.0, "exact_below": 0}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_softmax_model_loads_strictly_and_answers_as_before(family, tmp_path, caplog):
    softmax, x = perturbed(create(family, attention="softmax")), torch.randn(2, 3, 64, 96)
    model = create(family, attention="landmark")
    model.load_state_dict(softmax.state_dict())
    assert_close(model(x), softmax(x))
    assert count_model(model).macs == count_model(softmax).macs
    save_model_folder(softmax, tmp_path)
    caplog.clear()
    load_weights(model, tmp_path)
    assert not caplog.records


@pytest.mark.parametrize("family", ["deit", "pvt", "biformer"])
def test_large_grids_are_approximated_and_the_walk_starts_at_nothing(family):
    softmax, x = perturbed(two_levels(family, attention="softmax")), torch.randn(1, 3, 288, 320)
    landmark, walking = (
        two_levels(family, attention=name, **COARSE) for name in ("landmark", "lisa_landmark")
    )
    landmark.load_state_dict(softmax.state_dict())
    report = load_weights(walking, softmax.state_dict())
    assert not report.unused and all("gate" in name or "walk_gain" in name for name in report.fresh)
    exact, near = softmax.forward_features(x), landmark.forward_features(x)
    assert 1e-5 < (near - exact).norm() / exact.norm() < 0.2
    assert_close(walking.forward_features(x), near)
    walking(x).sum().backward()
    assert not without_gradient(walking)
    assert_close(torch.jit.script(landmark)(x), softmax(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["pvt", "biformer"])
def test_the_replaced_product_can_be_shown(family, tmp_path):
    model = perturbed(two_levels(family, attention="lisa_landmark", **COARSE))
    layer, caught = model.stages[-1].blocks[0].attn, []
    x = torch.randn(1, 1440 + model.num_prefix_tokens, 16)
    with layer.product.register_forward_hook(lambda module, inputs, y: caught.append(y)):
        layer(x, (36, 40))
    assert_close(layer.factors(x, (36, 40)).mixed.transpose(1, 2).flatten(2), caught[0])
    save_model_folder(model, tmp_path)
    Image.effect_noise((64, 64), 50).save(tmp_path / "noise.png")
    lisa("show", tmp_path, tmp_path / "noise.png", "--output", tmp_path / "maps.png")
    assert (tmp_path / "maps.png").exists()


def test_swin_says_that_it_has_nothing_to_replace(caplog):
    create("swin", attention="landmark")
    assert "replaces nothing in Swin" in caplog.text
    with pytest.raises(InputError, match="tolerance"):
        create("swin", attention="landmark", tolerance=-1)


@pytest.mark.parametrize("family", PYRAMIDS)
def test_linear_stages_become_global_landmark_attention(family):
    model = create(family, attention="lisa_landmark", linear_stages=[0, 1, 2, 3], **COARSE)
    assert {type(stage.blocks[0].attn).__name__ for stage in model.levels()} == {"LiSALandmarkAttention"}
    model(torch.randn(1, 3, 64, 64)).sum().backward()
    assert not without_gradient(model)

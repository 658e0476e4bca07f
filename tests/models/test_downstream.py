"""Libraries that take a timm backbone by name."""

import pytest
import segmentation_models_pytorch as smp
import torch
import transformers

from tests.models.small import LAYOUTS, PYRAMIDS, without_gradient


def assert_trains(model, loss):
    before = loss()
    before.backward()
    assert not without_gradient(model)
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert loss() < before


@pytest.mark.parametrize("family", PYRAMIDS)
def test_segmentation_models_unet(family):
    name, small = LAYOUTS[family]
    model = smp.Unet(f"tu-{name}", encoder_weights=None, classes=3, **({} if family == "pvt" else small))
    x, mask = torch.randn(2, 3, 64, 96), torch.randint(3, (2, 64, 96))
    assert_trains(model, lambda: torch.nn.functional.cross_entropy(model(x), mask))


def test_segmentation_models_dpt_on_deit():
    model = smp.DPT("tu-lisa_deit_tiny", encoder_weights=None, classes=3, decoder_fusion_channels=16)
    assert model(torch.randn(1, 3, 64, 96)).shape == (1, 3, 64, 96)


def test_deeplab_is_refused_with_a_reason():
    with pytest.raises(ValueError, match="no dilated form"):
        smp.DeepLabV3("tu-lisa_pvt_tiny", encoder_weights=None, **LAYOUTS["pvt"][1])


def test_transformers_backbone():
    config = transformers.TimmBackboneConfig(backbone="lisa_pvt_tiny", out_indices=[1, 3])
    model, x = transformers.TimmBackbone(config), torch.randn(2, 3, 64, 96)
    with_all = model(x, output_hidden_states=True)
    assert [y.shape[1] for y in with_all.hidden_states] == [64, 128, 320, 512]
    torch.testing.assert_close(model(x).feature_maps, with_all.feature_maps)
    assert model.channels == [128, 512]
    assert_trains(model, lambda: sum(y.square().mean() for y in model(x).feature_maps))


def test_transformers_wrapper():
    name, small = LAYOUTS["swin"]
    model = transformers.TimmWrapperModel(transformers.TimmWrapperConfig(architecture=name, model_args=small))
    model.gradient_checkpointing_enable()
    output = model(torch.randn(2, 3, 64, 64), output_hidden_states=True)
    assert output.pooler_output.shape == (2, 64) and len(output.hidden_states) == 4

"""From one name or folder to a segmentor or a detector."""

import re

import pytest
import timm
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner

from lisa_models.errors import InputError
from lisa_models.mm import LiSABackbone, describe_backbone
from lisa_models.models.folder import save_model_folder
from tests.mm.starting import FirstStep, start
from tests.mm.support import DET_CONFIGS, DET_TEMPLATE, SEG_CONFIGS, SEG_TEMPLATE, copy_template, write_masks

SHALLOW = {"depths": (1, 1, 1, 1), "img_size": 64}
SAVED = {
    "swin": ("lisa_swin_tiny", SHALLOW | {"embed_dim": 16, "focus_power": 2}),
    "three stages": ("lisa_pvt_tiny", {"depths": (1, 1, 1), "embed_dims": (16, 32, 48), "patch_size": 2}),
    "biformer": ("lisa_biformer_tiny", SHALLOW),
    "vit": ("lisa_vit_tiny", {"depth": 2, "embed_dim": 24, "patch_size": 14}),
}


def saved(folder, name, options, **preprocessing):
    model = timm.create_model(name, num_classes=3, **options).eval()
    save_model_folder(model, folder, preprocessing=preprocessing)
    return model


def built(config):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = revert_sync_batchnorm(MODELS.build(config.model)).eval()
        model.backbone.init_weights()
    return model


@pytest.mark.parametrize(
    ("name", "widths", "strides", "norms"),
    [
        ("lisa_pvt_small", [64, 128, 320, 512], [4, 8, 16, 32], (False, False)),
        ("lisa_swin_base", [128, 256, 512, 1024], [4, 8, 16, 32], (True, False)),
        ("lisa_biformer_base", [96, 192, 384, 768], [4, 8, 16, 32], (True, True)),
        ("lisa_deit_small", [384], [16], (True, False)),
        ("lisa_vit_base_patch14_dinov2", [768], [14], (True, False)),
    ],
)
def test_a_name_gives_the_published_widths_and_norms(name, widths, strides, norms):
    host = describe_backbone(name)
    assert (host["widths"], host["strides"]) == (widths, strides)
    assert (host["backbone"]["out_norm"], host["backbone"].get("sync_bn", False)) == norms


@pytest.mark.parametrize("template", [SEG_TEMPLATE, DET_TEMPLATE], ids=["seg", "det"])
@pytest.mark.parametrize("kind", SAVED)
def test_a_template_takes_a_folder(kind, template, tmp_path):
    source = saved(tmp_path / "model", *SAVED[kind], mean=[0.5] * 3)
    model = built(Config.fromfile(copy_template(template, tmp_path, model_name=tmp_path / "model")))
    assert model.data_preprocessor.mean.flatten().tolist() == [127.5] * 3
    images = torch.randn(1, 3, *[112 if kind == "vit" else 64] * 2)
    with torch.no_grad():
        wanted = source.forward_intermediates(images, model.backbone.out_indices, intermediates_only=True)
        normalised = [norm(level) for norm, level in zip(model.backbone.out_norms, wanted, strict=True)]
        torch.testing.assert_close(list(model.backbone(images)), normalised)
        levels = model.extract_feat(images)
        if template == SEG_TEMPLATE:
            assert model.decode_head(levels).shape == (1, 2, *levels[0].shape[2:])
            return
    true = [images.shape[-1] / level.shape[-1] for level in levels]
    assert [stride for stride, _ in model.rpn_head.prior_generator.strides] == true
    assert list(model.roi_head.mask_roi_extractor.featmap_strides) == true[:4]


@pytest.mark.parametrize(
    "path",
    [*SEG_CONFIGS.glob("upernet_lisa-swin-t_*"), *DET_CONFIGS.glob("mask-rcnn_lisa-swin-t_*")],
    ids=["seg", "det"],
)
def test_a_papers_config_takes_a_folder_in_one_option(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = saved("swin", "lisa_swin_tiny", SHALLOW | {"focus_power": 2})
    config = Config.fromfile(path)
    config.merge_from_dict({"model.backbone.model_name": "swin"})
    with DefaultScope.overwrite_default_scope(config.default_scope):
        backbone = MODELS.build(config.model.backbone).eval()
    backbone.init_weights()
    images = torch.randn(1, 3, 64, 96)
    found, wanted = (
        m.forward_intermediates(images, intermediates_only=True) for m in (backbone.model, source)
    )
    torch.testing.assert_close(found, wanted)


def test_a_folder_that_is_missing_is_not_taken_for_a_name():
    with pytest.raises(InputError, match="runs/gone is not a model folder"):
        LiSABackbone("runs/gone")


def test_another_hosts_folder_in_an_option_is_named(tmp_path):
    saved(tmp_path / "swin", *SAVED["swin"])
    config = copy_template(SEG_TEMPLATE, tmp_path, data_root=write_masks(tmp_path / "data"), size=64)
    with pytest.raises(InputError, match=r"in_channels is \[64, 128, 320, 512\].*\[16, 32, 64, 128\] wide"):
        start(config, tmp_path, {"model.backbone.model_name": str(tmp_path / "swin")})


def test_statistics_left_at_imagenets_stop_a_backbone_that_has_others(tmp_path):
    saved(tmp_path / "pvt", "lisa_pvt_tiny", SHALLOW, mean=[0.5] * 3)
    config = copy_template(SEG_TEMPLATE, tmp_path, data_root=write_masks(tmp_path / "data"), size=64)
    folder = {"model.backbone.model_name": str(tmp_path / "pvt")}
    with pytest.raises(InputError, match=r"Set model\.data_preprocessor\.mean=\[127\.5, 127\.5, 127\.5\]$"):
        start(config, tmp_path, folder)
    for mean in (127.5, 100):  # the second is the user's own choice
        with pytest.raises(FirstStep):
            start(config, tmp_path, folder | {"model.data_preprocessor.mean": [mean] * 3})


def test_a_checkpoint_is_not_tested_under_options_that_it_was_not_trained_with(tmp_path):
    settings = {"model_name": "lisa_pvt_tiny", "focus_power": 2, **SHALLOW}
    state = LiSABackbone(**settings).state_dict(prefix="backbone.")
    torch.save(
        {"state_dict": state, "meta": {"cfg": f"model = dict(backbone={settings})"}}, tmp_path / "a.pth"
    )
    config = copy_template(SEG_TEMPLATE, tmp_path, data_root=write_masks(tmp_path / "data"), size=64)
    load = {"load_from": str(tmp_path / "a.pth")}
    with pytest.raises(InputError, match=r"trained with focus_power=2.*config that training left"):
        start(config, tmp_path, load, Runner.test)
    for power in (2, 4):  # the second is the user's own choice
        with pytest.raises(FirstStep):
            start(config, tmp_path, load | {"model.backbone.focus_power": power}, Runner.test)


def test_without_weights_the_backbone_gives_the_command_that_makes_them(mm_log):
    command = r"`lisa linearize swin_tiny_patch4_window7_224\.ms_in1k PICTURES --output (\S+)`.*model_name=\1"
    with pytest.raises(InputError, match=command):
        LiSABackbone("lisa_swin_tiny", pretrained=True)
    LiSABackbone("lisa_swin_tiny", **SHALLOW).init_weights()
    assert re.search(command, mm_log[-1].getMessage())


def test_a_folder_brings_its_weights_unless_told_not_to(tmp_path):
    shape = {"embed_dim": 24, "depth": 4, "patch_size": 8, "pos_embed_grid": 7, "init_values": 0.5}
    model = saved(tmp_path, "lisa_vit_tiny", shape | {"reg_tokens": 2, "focus_power": 2})
    images = torch.randn(1, 3, 40, 56)
    wanted = tuple(model.forward_intermediates(images, [1, 3], intermediates_only=True))
    for pretrained in (None, False):
        backbone = LiSABackbone(f"local-dir:{tmp_path}", (1, 3), pretrained=pretrained).eval()
        backbone.init_weights()
        same = [torch.allclose(*pair, atol=1e-5) for pair in zip(backbone(images), wanted, strict=True)]
        assert same == [pretrained is None] * 2

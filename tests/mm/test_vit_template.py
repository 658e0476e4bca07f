"""The segmentation template for pretrained ViTs, and the two parts that it adds to mmseg."""

import numpy as np
import pytest
import timm
import torch
import transformers
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmseg.apis import inference_model
from timm.models import save_for_hf
from torch import nn

from lisa_models.errors import InputError
from lisa_models.mm import LiSABackbone, describe_vit
from lisa_models.mm.pictures import RandomScaledCrop
from lisa_models.models.folder import save_model_folder
from tests.mm.support import SEG_CONFIGS, VIT_TEMPLATE, copy_template, logged, run_tool, save_vit

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
HALVES = {"mean": [127.5] * 3, "std": [127.5] * 3}


def facts(name):
    return {key: value for key, value in describe_vit(name).items() if key != "backbone"}


def last_map(name, images):
    settings = describe_vit(name, out_indices=[-1])["backbone"]
    backbone = LiSABackbone(**{key: value for key, value in settings.items() if key != "type"}).eval()
    backbone.init_weights()
    return backbone(images)[0]


@pytest.mark.parametrize(
    ("name", "width", "patch", "statistics"),
    [
        ("lisa_vit_small_patch14_dinov2", 384, 14, IMAGENET),
        ("lisa_vit_base_patch16_224", 768, 16, HALVES),
        ("vit_base_patch16_siglip_224.webli", 768, 16, HALVES),
    ],
)
def test_a_name_gives_the_publishers_facts(name, width, patch, statistics):
    assert facts(name) == {"width": width, "patch": patch, "depth": 12, **statistics}


def test_a_folder_of_transformers_gives_its_own_facts_and_features(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**shape, image_size=32)).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')
    assert facts(tmp_path) == {"width": 16, "patch": 8, "depth": 2, **HALVES}
    images = torch.randn(1, 3, 40, 56)
    wanted = model(images, output_hidden_states=True).hidden_states[-1][:, 1:]
    torch.testing.assert_close(last_map(tmp_path, images).flatten(2).mT, wanted, atol=1e-4, rtol=0)


def test_a_folder_of_timms_gives_its_own_facts_and_features(tmp_path):
    shape = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 32}
    model, images = timm.create_model("vit_tiny_patch16_224", **shape).eval(), torch.randn(1, 3, 32, 32)
    save_for_hf(model, tmp_path, model_args=shape, safe_serialization=True)
    assert facts(tmp_path) == {"width": 16, "patch": 16, "depth": 2, **HALVES}
    wanted = model.forward_intermediates(images, 1, intermediates_only=True)[0]
    torch.testing.assert_close(last_map(tmp_path, images), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lisa_vit_small_patch14_dino", "Did you mean lisa_vit_small_patch14_dinov2"),
        ("lisa_deit_tiny", "no published weights"),
        ("resnet18", "not one of timm's plain ViTs"),
        ("local-dir:runs/gone", "no folder here"),
        ("pyramid", "is a pyramid"),
        ("grey", "does not take RGB"),
    ],
)
def test_what_is_no_pretrained_vit_is_named(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model_folder(timm.create_model("lisa_pvt_tiny", depths=(1, 1, 1, 1)), "pyramid")
    save_vit("grey", in_chans=1)
    with pytest.raises(InputError, match=message):
        describe_vit(name)


@pytest.mark.parametrize(
    ("ratio", "shape"), [(1, (56, 56)), (1.7, (56, 56)), (0.6, (54, 56)), (0.2, (18, 24))]
)
def test_a_crop_has_the_asked_scale_and_its_mask_stays_in_place(ratio, shape):
    columns = np.tile(np.arange(120, dtype=np.uint8), (90, 1))
    sample = {"img": np.dstack([2 * columns] * 3), "gt_seg_map": columns, "seg_fields": ["gt_seg_map"]}
    crop = RandomScaledCrop((56, 56), (ratio, ratio))(sample)
    seen, labelled = crop["img"][..., 0] / 2, crop["gt_seg_map"]
    assert seen.shape == labelled.shape == shape
    assert np.diff(seen[0, 2:-2]).mean() == pytest.approx(1 / ratio, rel=0.03)
    assert np.mean(seen - labelled) == pytest.approx(0, abs=0.1 / min(ratio, 1) + 0.1)


class Brightness(nn.Module):
    """A backbone that sees each whole patch and nothing else, so that the right mask is known."""

    def forward(self, images):
        return [nn.functional.avg_pool2d(images[:, :1], 8)]


@pytest.mark.parametrize("window", [None, 60])
def test_a_mask_lies_on_its_picture_whatever_the_size(window, tmp_path):
    save_vit(tmp_path / "vit")
    config = Config.fromfile(
        copy_template(VIT_TEMPLATE, tmp_path, model_name=tmp_path / "vit", window=window)
    )
    assert config.model.test_cfg.mode == ("slide" if window else "whole")
    with DefaultScope.overwrite_default_scope("mmseg"):
        model = revert_sync_batchnorm(MODELS.build(config.model)).eval()
        model.backbone, model.cfg = Brightness(), config
        model.decode_head.forward = lambda maps: torch.cat([-maps[0], maps[0]], 1)
        config.test_pipeline[0] = {"type": "LoadImageFromFile"}
        pixels = np.zeros((103, 151, 3), np.uint8)  # both sides end in a partial patch
        pixels[80:, 128:] = 255
        mask = inference_model(model, pixels).pred_sem_seg.data[0].numpy()
    assert mask.shape == (103, 151)
    assert mask[-1].argmax() == pytest.approx(128, abs=1) and mask[:, -1].argmax() == pytest.approx(80, abs=1)


@pytest.mark.slow
def test_dinov2_learns_camvid(benchmarks):
    output = run_tool("mmseg", "train.py", SEG_CONFIGS / "check_setr_dinov2-s_camvid.py", cwd=benchmarks)
    assert logged(output, "mIoU")[-1] >= 62

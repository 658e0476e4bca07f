import pytest
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmengine.utils import import_modules_from_strings

from tests.manual import snippets
from tests.mm.support import DET_CONFIGS, SEG_CONFIGS

ALL = sorted([*SEG_CONFIGS.glob("*.py"), *DET_CONFIGS.glob("*.py")])


def test_the_papers_settings_and_their_baselines_are_shipped():
    settings = {"_".join(path.name.split("_")[:2]) for path in ALL}
    hosts = ("fpn_{}-pvt-t", "upernet_{}-swin-t", "mask-rcnn_{}-pvt-t", "mask-rcnn_{}-swin-t")
    assert settings >= {host.format(kind) for host in hosts for kind in ("lisa", "flatten", "softmax")}
    assert settings >= {"fpn_lisa-biformer-s", "fpn_softmax-biformer-s"}


@pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)
def test_a_config_builds_and_runs_from_any_directory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = Config.fromfile(path)
    assert config.env_cfg.allow_tf32
    if is_published := "dinov2" in config.model.backbone.model_name:
        config.model.backbone.pretrained = False  # no download
    else:
        config.model.backbone.depths = (1, 1, 1, 1)  # later blocks repeat the first
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = revert_sync_batchnorm(MODELS.build(config.model)).eval()
    patch = 14 if is_published else 16
    images = torch.randn(1, 3, 4 * patch, 6 * patch)
    with torch.no_grad():
        if config.default_scope == "mmseg":
            output = model(images, mode="tensor")
            assert output.shape == (1, config.model.decode_head.num_classes, 16, 24)
        else:
            features = model.extract_feat(images)
            assert [level.shape[-1] for level in features] == [24, 12, 6, 3, 2]
            regions = torch.tensor([[0.0, 4, 4, 60, 60]])
            if "faster-rcnn" not in path.name:
                masks = model.roi_head._mask_forward(features, regions)["mask_preds"]
                assert masks.shape == (1, config.model.roi_head.bbox_head.num_classes, 28, 28)
                assert masks.isfinite().all()
            assert model.rpn_head(features)[0][0].isfinite().all()
            output = model.roi_head._bbox_forward(features, regions)["cls_score"]
    assert output.isfinite().all()
    default = "landmark" if is_published else "lisa"
    named = next((kind for kind in ("flatten", "softmax") if kind in path.name), default)
    assert model.backbone.model.resolved_options()["attention"] == named


@DefaultScope.overwrite_default_scope("mmseg")
def test_the_manuals_backbones_build():
    _, in_a_config, vits = snippets("docs/openmmlab.md")
    exec(in_a_config, config := {})
    settings = config["model"]["backbone"]
    assert settings.pop("_delete_")
    import_modules_from_strings(**config["custom_imports"])
    maps = MODELS.build(settings)(torch.randn(1, 3, 64, 64))
    assert [level.shape[1] for level in maps] == config["model"]["neck"]["in_channels"]
    for line in vits.splitlines():
        exec(line, config)
        vit = MODELS.build(config["backbone"] | {"pretrained": False})  # spares the download
        assert vit(torch.randn(1, 3, 28, 42))[-1].shape == (1, 384, 2, 3)

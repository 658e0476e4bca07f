import pytest
import timm
import torch
from mmengine import Config

from lisa_models.errors import InputError
from lisa_models.mm.backbone import LiSABackbone
from lisa_models.models.folder import save_model_folder
from tests.mm.support import (
    SEG_CONFIGS,
    copy_template,
    logged,
    run_tool_here,
    shrunk,
    write_masks,
)


@pytest.fixture
def saved(tmp_path):
    shape = {
        "embed_dim": 24,
        "depth": 10,
        "patch_size": 8,
        "img_size": 32,
        "pos_embed_grid": 7,
        "init_values": 0.5,
    }
    model = timm.create_model("lisa_vit_tiny", **shape, reg_tokens=2, focus_power=2, num_classes=3).eval()
    save_model_folder(model, tmp_path / "vit", preprocessing={"mean": [0.5] * 3})
    return model, tmp_path / "vit"


def test_a_folder_brings_its_options_and_weights(saved):
    model, folder = saved
    images = torch.randn(1, 3, 40, 56)
    wanted = tuple(model.forward_intermediates(images, [2, 9], intermediates_only=True))
    loaded, fresh = (
        LiSABackbone(f"local-dir:{folder}", (2, 9), pretrained=flag).eval() for flag in (None, False)
    )
    for backbone in (loaded, fresh):
        backbone.init_weights()
    torch.testing.assert_close(loaded(images), wanted)
    assert not torch.allclose(fresh(images)[0], wanted[0], atol=0.01)
    with pytest.raises(InputError, match=r"init_cfg\.checkpoint"):
        LiSABackbone(f"local-dir:{folder}", pretrained="mine.pth")


def test_the_template_fine_tunes_a_folder_under_its_own_statistics(saved, tmp_path):
    model, folder = saved
    template = SEG_CONFIGS / "template_converted-vit.py"
    mine = copy_template(template, tmp_path, data_root=write_masks(tmp_path / "data"), converted=folder)
    config = shrunk(mine, tmp_path, {"train_cfg": {"max_iters": 2, "val_interval": 2}})
    assert Config.fromfile(config).model.backbone.model_name == f"local-dir:{folder}"
    log = run_tool_here("mmseg", "train.py", config, cwd=tmp_path)
    assert len(logged(log, "mIoU")) == 1
    assert Config.fromfile(config).model.data_preprocessor.mean == [127.5] * 3
    trained = torch.load(tmp_path / "run/iter_2.pth", weights_only=False)["state_dict"]
    name = "blocks.3.attn.qkv.weight"
    assert 0 < (trained[f"backbone.model.{name}"] - model.state_dict()[name]).abs().max() < 1e-3

"""`lisa export` on a work directory, against the toolbox's own results."""

import numpy as np
import pytest
import timm
import torch
from mmdet.apis import init_detector
from mmengine import init_default_scope
from mmseg.apis import inference_model, init_model
from PIL import Image
from timm.models import save_for_hf

from tests.analysis.onnx_files import assert_standard, metadata, session_of
from tests.manual import snippets
from tests.mm import support
from tests.mm.support import VIT_TEMPLATE, copy_template, save_vit, shrunk, train
from tests.training.commands import lisa, refusal

SIZES = ((40, 48), (75, 107))  # one has partial patches
LANDMARKS = {"exact_below": 50}
BRIEF = {"train_cfg.max_iters": 2, "model.decode_head.channels": 8}


def segmentor_of(template, folder, changes=None, **settings):
    mine = copy_template(template, folder, data_root=support.write_masks(folder / "data"), **settings)
    return train("mmseg", shrunk(mine, folder, BRIEF | (changes or {})), folder)


def export(run, *options):
    path = run / "model.onnx"
    printed = lisa("export", run, "--output", path, "--img-size", 64, *options).out
    assert_standard(path)
    return path, printed


def noise(size):
    return np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)


def normalised(rgb, facts):
    assert facts["channel_order"] == "RGB"
    mean, std = (torch.tensor(facts["preprocessing"][name]) for name in ("mean", "std"))
    return ((torch.tensor(rgb) / 255 - mean) / std).permute(2, 0, 1)[None]


def mmsegs_own(run):
    return init_model(run / "small.py", str(run / "iter_2.pth"), device="cpu")


def assert_logits_are_mmsegs(run, path, sizes=SIZES):
    model, session, facts = mmsegs_own(run), session_of(path), metadata(path)
    for rgb in map(noise, sizes):
        wanted = inference_model(model, rgb[..., ::-1].copy()).seg_logits.data
        assert wanted.std((1, 2)).min() > 1e-3
        torch.testing.assert_close(session(normalised(rgb, facts))[0][0], wanted, rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def segmentor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmentor")
    save_vit(folder / "vit", **LANDMARKS)
    run = segmentor_of(VIT_TEMPLATE, folder, model_name=folder / "vit", classes=["sea", "ship"])
    return run, *export(run)


def test_a_vit_segmentor_takes_any_size(segmentor):
    run, path, printed = segmentor
    assert "(batch, 3, height, width) to logits" in printed and "Left out" not in printed
    assert_logits_are_mmsegs(run, path)
    facts = metadata(path)
    assert facts["class_names"] == ["sea", "ship"] and len(facts["palette"]) == 2
    assert [step["type"] for step in facts["pipeline"]] == ["Resize"]


def test_the_manuals_mask_is_mmsegs(segmentor, tmp_path, monkeypatch):
    run, path, _ = segmentor
    monkeypatch.chdir(tmp_path)
    (tmp_path / "masks.onnx").symlink_to(path)
    Image.fromarray(noise((75, 107))).save("photo.jpg")
    names = {}
    exec(next(code for code in snippets("docs/export.md") if "masks.onnx" in code), names)
    wanted = inference_model(mmsegs_own(run), "photo.jpg")
    np.testing.assert_allclose(names["scores"][0], wanted.seg_logits.data, atol=2e-5)
    assert (names["mask"] == wanted.pred_sem_seg.data[0].numpy()).mean() > 0.999


def test_a_run_has_no_patch_map(segmentor, tmp_path):
    assert "Leave it out" in refusal("export", segmentor[0], "--output", tmp_path / "a.onnx", "--patches")


@pytest.mark.slow
def test_a_linearized_timm_vit_takes_any_size(tmp_path):
    shape = {"embed_dim": 16, "depth": 1, "num_heads": 2, "img_size": 32}
    model = timm.create_model("eva02_tiny_patch14_224", **shape)
    save_for_hf(model, tmp_path / "vit", model_args=shape, safe_serialization=True)
    changes = {f"model.backbone.{name}": value for name, value in LANDMARKS.items()}
    run = segmentor_of(VIT_TEMPLATE, tmp_path, changes, model_name=tmp_path / "vit")
    assert_logits_are_mmsegs(run, export(run)[0], ((40, 48), (120, 150)))


@pytest.mark.slow
@pytest.mark.parametrize("head", ["FPNHead", "UPerHead"])
def test_a_pyramid_segmentor_takes_any_size(head, tmp_path):
    changes = {**support.SLIM, "model.backbone.attention": "softmax"}
    if head == "UPerHead":  # which pools adaptively
        settings = {"in_channels": [256] * 4, "in_index": [0, 1, 2, 3], "channels": 8, "num_classes": 2}
        changes["model.decode_head"] = {"_delete_": True, "type": head, **settings}
    run = segmentor_of(support.SEG_TEMPLATE, tmp_path, changes)
    path, model = export(run)[0], mmsegs_own(run)
    for size in ((64, 96), (288, 160)):
        images = torch.randn(2, 3, *size)
        wanted = model.inference(images, [{"img_shape": size, "ori_shape": size}] * 2).detach()
        torch.testing.assert_close(session_of(path)(images)[0], wanted, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_sliding_window_is_said_to_be_left_out(tmp_path):
    save_vit(tmp_path / "vit", attention="softmax", depth=1)
    run = segmentor_of(VIT_TEMPLATE, tmp_path, model_name=tmp_path / "vit", window=64)
    path, printed = export(run, "--fixed-size")
    assert "Left out: the sliding window (64x64, in steps of 48x48)" in printed
    assert_logits_are_mmsegs(run, path, [(64, 64)])


@pytest.mark.parametrize("backbone", ["vit", pytest.param("pyramid", marks=pytest.mark.slow)])
def test_a_detector_gives_the_maps_that_its_heads_read(backbone, tmp_path):
    settings, changes = {"data_root": support.write_coco(tmp_path / "data")}, {"train_cfg.max_epochs": 1}
    if backbone == "vit":
        save_vit(tmp_path / "vit", patch_size=14, img_size=28, depth=1, attention="softmax")
        mine = copy_template(support.VIT_DET_TEMPLATE, tmp_path, model_name=tmp_path / "vit", **settings)
        strides = [3.5, 7, 14, 28, 56]
    else:
        mine, strides = copy_template(support.DET_TEMPLATE, tmp_path, **settings), [4, 8, 16, 32, 64]
        changes |= {**support.SLIM, "model.backbone.attention": "softmax"}
    run = train("mmdet", shrunk(mine, tmp_path, changes), tmp_path)
    path, printed = export(run)
    assert "Left out: all that follows the neck (rpn_head, roi_head)" in printed
    facts = metadata(path)
    assert facts["strides"] == strides
    model = init_detector(str(run / "small.py"), str(run / "epoch_1.pth"), device="cpu")
    init_default_scope("mmdet")
    for rgb in map(noise, ((75, 107), (130, 64))):
        batch = model.data_preprocessor({"inputs": [torch.tensor(rgb).flip(2).permute(2, 0, 1)]})
        wanted = [level.detach() for level in model.extract_feat(batch["inputs"])]
        torch.testing.assert_close(session_of(path)(normalised(rgb, facts)), wanted, rtol=1e-4, atol=1e-4)

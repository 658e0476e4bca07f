"""The settings that the detection templates share, and whole runs of the pretrained ViT's."""

import math

import pytest
import timm
import torch
from mmengine.dataset import pseudo_collate
from mmengine.runner import Runner

from lisa_models.errors import InputError
from lisa_models.models.folder import save_model_folder
from tests.mm.starting import dataset_of, edited
from tests.mm.support import (
    DET_CONFIGS,
    DET_TEMPLATE,
    SLIM,
    VIT_DET_TEMPLATE,
    copy_template,
    logged,
    run_tool,
    shrunk,
    write_coco,
)

TEMPLATES = pytest.mark.parametrize("template", [DET_TEMPLATE, VIT_DET_TEMPLATE], ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A small ViT's name."""
    folder = tmp_path_factory.mktemp("small") / "vit"
    shape = {"embed_dim": 24, "depth": 12, "patch_size": 14, "attention": "landmark", "exact_below": 0}
    save_model_folder(timm.create_model("lisa_vit_tiny", **shape), folder, preprocessing={"mean": [0.5] * 3})
    return f"local-dir:{folder}"


def without_masks(content):
    for annotation in content["annotations"]:
        del annotation["segmentation"]


def bright_corners(sample):
    """Of the square that `write_coco` draws, as it reaches the model."""
    rows, columns = (sample["inputs"][0] > 125).nonzero().T
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


def runner_of(config, folder, changes=None):
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    config.model.train_cfg.rcnn.sampler.num = config.model.test_cfg.rpn.max_per_img = 4
    config.model.test_cfg.rcnn.score_thr = 0.0
    config.update(work_dir=str(folder / "run"), log_level="ERROR")
    config.merge_from_dict({"default_hooks.checkpoint": None, **(changes or {})})
    return Runner.from_cfg(config)


@TEMPLATES
def test_boxes_alone_need_no_segmentation_field(template, vit, tmp_path):
    root = write_coco(tmp_path, without_masks)
    settings, changes = ({}, SLIM) if template == DET_TEMPLATE else ({"model_name": vit}, {})
    with pytest.raises(InputError, match="masks = False"):
        dataset_of(edited(template, root, **settings))
    runner = runner_of(edited(template, root, masks=False, size=None, epochs=1, **settings), root, changes)
    assert not runner.train().with_mask
    assert 0 < runner.message_hub.get_scalar("train/loss").current() < math.inf
    assert 0 <= runner.message_hub.get_scalar("val/coco/bbox_mAP").current() <= 1


@TEMPLATES
@pytest.mark.parametrize(("size", "shape"), [(None, (64, 80)), ((500, 128), (128, 160)), (40, (32, 40))])
def test_size_scales_pictures_with_their_boxes(template, size, shape, tmp_path):
    config = edited(template, write_coco(tmp_path), size=size)
    trained, tested = dataset_of(config, "train")[0], dataset_of(config)[0]
    assert trained["inputs"].shape[1:] == tested["inputs"].shape[1:] == shape
    assert trained["data_samples"].gt_instances.bboxes.tensor.tolist() == [bright_corners(trained)]
    assert tested["data_samples"].scale_factor == (shape[1] / 80,) * 2


@TEMPLATES
@pytest.mark.parametrize("masks", [True, False])
def test_crops_keep_their_boxes_and_testing_is_whole(template, masks, tmp_path):
    config = edited(template, write_coco(tmp_path), size=None, crop=24, masks=masks)
    assert dataset_of(config)[0]["inputs"].shape[1:] == (64, 80)
    dataset, counts = dataset_of(config, "train"), set()
    for _ in range(100):
        sample = dataset[0]
        corners = bright_corners(sample)
        wanted = [corners] if corners and min(corners[2] - corners[0], corners[3] - corners[1]) > 1 else []
        assert sample["inputs"].shape[1:] == (24, 24)
        assert sample["data_samples"].gt_instances.bboxes.tensor.tolist() == wanted
        counts.add(len(wanted))
    assert counts == {0, 1}


def test_a_crop_with_no_objects_gives_every_weight_a_gradient(vit, tmp_path):
    """As DDP needs."""
    config = edited(VIT_DET_TEMPLATE, write_coco(tmp_path), model_name=vit, size=None, crop=24)
    model, dataset = runner_of(config, tmp_path).model, dataset_of(config, "train")
    empty = next(sample for sample in (dataset[0] for _ in range(100)) if not bright_corners(sample))
    batch = model.data_preprocessor(pseudo_collate([empty]), training=True)
    model.parse_losses(model(**batch, mode="loss"))[0].backward()
    for name, weight in model.named_parameters():
        assert weight.grad is not None and weight.grad.isfinite().all(), name


def test_the_pixel_statistics_are_the_vits(vit, tmp_path):
    assert edited(VIT_DET_TEMPLATE, tmp_path, model_name=vit).model.data_preprocessor.mean == [127.5] * 3


def test_earlier_blocks_learn_more_slowly(vit, tmp_path):
    runner = runner_of(edited(VIT_DET_TEMPLATE, tmp_path, model_name=vit), tmp_path)
    groups = runner.build_optim_wrapper(runner.cfg.optim_wrapper).optimizer.param_groups
    found = {group["params"][0]: (group["lr"], group["weight_decay"]) for group in groups}
    for name, wanted in {
        "backbone.model.pos_embed": (1e-4 * 0.7**13, 0),
        "backbone.model.blocks.1.attn.qkv.weight": (1e-4 * 0.7**11, 0),
        "backbone.model.blocks.11.attn.qkv.weight": (1e-4 * 0.7, 0),
        "neck.levels.2.0.weight": (1e-4, 0.1),
        "neck.levels.2.1.weight": (1e-4, 0),
    }.items():
        assert found[runner.model.get_parameter(name)] == pytest.approx(wanted), name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.rpn_head.anchor_generator.strides": [4, 7, 14, 28, 56]}, r"rpn_head has the strides \[4, 7"),
        (
            {"model.roi_head.mask_roi_extractor.featmap_strides": [4, 8, 16, 32]},
            r"gives \[3.5, 7.0, 14, 28\]",
        ),
    ],
)
def test_strides_of_another_patch_stop_the_run(changes, message, vit, tmp_path):
    config = edited(VIT_DET_TEMPLATE, write_coco(tmp_path), model_name=vit)
    with pytest.raises(InputError, match=message):
        runner_of(config, tmp_path, changes).train()


@pytest.mark.slow
def test_two_ranks_train_every_weight_of_the_vit_detector(vit, tmp_path):
    data = write_coco(tmp_path / "data")
    config = shrunk(
        copy_template(VIT_DET_TEMPLATE, tmp_path, data_root=data, model_name=vit, epochs=3), tmp_path
    )
    # DDP stops at the second step if any parameter went unused.
    log = run_tool("mmdet", "dist_train.sh", config, 2, cwd=tmp_path)
    assert "GPU number: 2" in log and len(logged(log, "loss_mask")) == len(logged(log, "coco/segm_mAP")) == 3
    assert torch.tensor(logged(log, "loss")).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("head", "scores"), [("mask", ["bbox", "segm"]), ("faster", ["bbox"])])
def test_dinov2_overfits_four_images(head, scores, benchmarks):
    config = DET_CONFIGS / f"check_{head}-rcnn_dinov2-s_overfit.py"
    log = run_tool("mmdet", "dist_train.sh", config, 1, cwd=benchmarks)
    assert all(logged(log, f"coco/{score}_mAP_50")[-1] >= 0.8 for score in scores)

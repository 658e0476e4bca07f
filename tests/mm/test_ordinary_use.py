"""Upstream's flags and tools on our templates, sparse labels, and faults that would wait for validation."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner
from mmengine.structures import InstanceData, PixelData
from mmseg.models.losses import CrossEntropyLoss
from mmseg.structures import SegDataSample
from PIL import Image, ImageCms

from lisa_models.cli.commands.mm import Toolbox, tools_folder
from lisa_models.errors import InputError
from lisa_models.mm import scripts
from tests.mm import support
from tests.mm.starting import FirstStep, dataset_of, edited, start
from tests.mm.support import (
    DET_CONFIGS,
    DET_TEMPLATE,
    SEG_CONFIGS,
    SEG_TEMPLATE,
    VIT_TEMPLATE,
    copy_template,
    run_tool_here,
    write_coco,
    write_masks,
)

SEG_TEMPLATES = pytest.mark.parametrize("template", [SEG_TEMPLATE, VIT_TEMPLATE], ids=lambda path: path.stem)


def small_segmentor(template, folder):
    support.save_vit(folder / "vit")
    settings = {"model_name": folder / "vit", "size" if template == SEG_TEMPLATE else "crop": 64}
    return copy_template(template, folder, data_root=write_masks(folder / "data"), **settings)


def head_losses(head, logits, labels):
    samples = [SegDataSample(gt_sem_seg=PixelData(data=mask[None])) for mask in labels]
    return {name: loss.mean() for name, loss in head.loss_by_feat(logits, samples).items() if "loss" in name}


@SEG_TEMPLATES
@pytest.mark.parametrize("labelled", [0, 1, 5])
def test_the_loss_is_the_mean_over_the_labelled_pixels(template, labelled, tmp_path):
    with DefaultScope.overwrite_default_scope("mmseg"):
        head = MODELS.build(Config.fromfile(small_segmentor(template, tmp_path)).model.decode_head)
    logits, labels = torch.randn(2, 2, 8, 8, requires_grad=True), torch.full((2, 8, 8), 255)
    labels[1, 0, :labelled] = torch.arange(labelled) % 2
    losses = head_losses(head, logits, labels)
    wanted = F.cross_entropy(logits, labels, ignore_index=255).item() if labelled else 0
    assert losses["loss_ce"].item() == pytest.approx(wanted, rel=1e-5)
    if "loss_lovasz" in losses and labelled < 2:  # for one pixel, it is the probability of the wrong class
        wanted = logits[1, :, 0, 0].softmax(0)[1].item() if labelled else 0
        assert losses["loss_lovasz"].item() == pytest.approx(wanted, rel=1e-5)
    sum(losses.values()).backward()
    assert logits.grad.isfinite().all()


def test_class_weights_go_with_ignored_pixels():
    logits, labels, weights = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4)), [1.0, 5.0, 0.5]
    labels[0, :2] = 255
    loss = CrossEntropyLoss(class_weight=weights, avg_non_ignore=True)(logits, labels, ignore_index=255)
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels, torch.tensor(weights), ignore_index=255))


class Brightness(torch.nn.Module):
    """A backbone that finds `write_masks`' squares, so that the right score is known."""

    def forward(self, images):
        return [images[:, :1]]


@SEG_TEMPLATES
def test_every_view_of_tta_lies_on_the_mask(template, tmp_path):
    config = Config.fromfile(small_segmentor(template, tmp_path))
    path = tmp_path / "data/annotations/validation/0.png"
    truth = np.array(Image.open(path))
    Image.open(path).convert("RGB").save(path)  # which mmseg's own loader would misread
    config.val_dataloader.dataset.pipeline = config.tta_pipeline
    views = dataset_of(config)[0]
    assert len({(view.shape, sample.flip) for view, sample in zip(*views.values(), strict=True)}) == 6
    with DefaultScope.overwrite_default_scope("mmseg"):
        model = revert_sync_batchnorm(MODELS.build(config.model)).eval()
    model.backbone, model.neck = Brightness(), None
    model.decode_head.forward = lambda maps: torch.cat([-maps[0], maps[0]], 1)
    for view, sample in zip(views["inputs"], views["data_samples"], strict=True):
        (found,) = model.test_step({"inputs": [view], "data_samples": [sample]})
        np.testing.assert_array_equal(found.gt_sem_seg.data[0], truth)
        assert (found.pred_sem_seg.data[0].numpy() == truth).mean() > 0.95


def test_tta_keeps_each_objects_own_mask():
    def view(flip, boxes, scores):
        masks = torch.zeros(len(boxes), 10, 20, dtype=torch.bool)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = True
        sample = DetDataSample(metainfo={"ori_shape": (10, 20), "flip": flip, "flip_direction": "horizontal"})
        labels = torch.zeros(len(boxes), dtype=torch.long)
        sample.pred_instances = InstanceData(
            bboxes=torch.tensor(boxes).float(), scores=torch.tensor(scores), labels=labels, masks=masks
        )
        return sample

    model = torch.nn.Module()
    model.test_step = None
    settings = Config(
        {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 1}
    )  # under a view's count
    tta = MODELS.build({"type": "mmdet.DetTTAModel", "tta_cfg": settings, "module": model})
    views = [view(True, [(14, 0, 20, 4)], [0.9]), view(False, [(0, 0, 6, 5), (10, 5, 14, 9)], [0.6, 0.7])]
    merged = tta.merge_preds([views])[0].pred_instances
    wanted = view(False, [(0, 0, 6, 4), (10, 5, 14, 9)], [0.9, 0.7]).pred_instances
    torch.testing.assert_close(dict(merged.items()), dict(wanted.items()))


def test_the_confusion_matrix_takes_many_classes_and_a_reduced_zero(tmp_path):
    root, names = write_masks(tmp_path, 0, 20), [f"class{index}" for index in range(20)]
    dataset = dataset_of(edited(SEG_TEMPLATE, root, classes=names, reduce_zero_label=True, size=64))
    (tmp_path / "out").mkdir()
    for index, label in enumerate((20, 20, 20, 3)):  # as in the masks, from 1
        Image.new("L", (80, 64), label).save(tmp_path / f"out/{index}.png")
    wanted = np.zeros((20, 20))
    wanted[19, [19, 2]] = 3 * 32**2, 32**2
    np.testing.assert_array_equal(scripts._confusion_matrix(dataset, tmp_path / "out"), wanted)


def test_without_its_data_a_script_says_where_it_goes_in_one_line(tmp_path):
    config = SEG_CONFIGS / "fpn_lisa-pvt-t_8xb4-40k_ade20k-512x512.py"
    command = [sys.executable, "-Wignore", tools_folder(Toolbox.mmseg) / "train.py", config]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert line.startswith("error: ") and "data/ade/ADEChallengeData2016/annotations/validation" in line
    assert result.returncode == 1 and not any(tmp_path.iterdir())


def test_testing_asks_for_the_test_data_alone(tmp_path):
    config = DET_CONFIGS / "mask-rcnn_lisa-pvt-t_fpn_1x_coco.py"
    with pytest.raises(
        InputError, match=r"at data/coco/val2017, data/coco/annotations/instances_val2017\.json,"
    ):
        run_tool_here("mmdet", "test.py", config, "a.pth", cwd=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val_evaluator.iou_metrics": ["miou"]}, "miou"),
        ({"val_dataloader.batch_size": 2}, r"validation/2\.png.*batch_size=1"),
        ({"model.test_cfg.mode": "slide"}, "stride"),
        ({"default_hooks.checkpoint.save_best": "mDice"}, "'mDice' is not among the scores.*'mIoU'"),
        ({"default_hooks.checkpoint.save_best": "mIoU"}, None),
    ],
)
def test_what_would_end_the_first_validation_is_found_before_the_first_step(changes, message, tmp_path):
    root = write_masks(tmp_path / "data")
    for path in root.glob("*/validation/2.png"):
        Image.open(path).resize((160, 64), Image.Resampling.NEAREST).save(path)
    with pytest.raises(InputError, match=message) if message else pytest.raises(FirstStep):
        start(copy_template(SEG_TEMPLATE, tmp_path, data_root=root, size=64), tmp_path, changes)


@pytest.mark.parametrize("template", [SEG_TEMPLATE, DET_TEMPLATE], ids=["seg", "det"])
def test_twenty_classes_can_be_told_apart(template, tmp_path):
    names = [f"class{index}" for index in range(20)]
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    write_coco(write_masks(tmp_path), lambda content: content.update(categories=categories))
    palette = dataset_of(edited(template, tmp_path, classes=names)).metainfo["palette"]
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = ImageCms.profileToProfile(Image.fromarray(np.uint8([palette])), *profiles, outputMode="LAB")
    points = np.array([lab.getpixel((x, 0)) for x in range(20)]) * (100 / 255, 1, 1)
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(points, 2)) > 30  # 2.3 is just seen


def test_a_configs_tf32_reaches_the_setting_that_the_kernels_read(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    runner, matmul = Runner.__new__(Runner), torch.backends.cuda.matmul
    runner._distributed, before = False, matmul.fp32_precision
    try:
        runner.setup_env({"allow_tf32": True})
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before

"""Mistakes in a user's data or config are named before the first step, and untidy files change nothing."""

import shutil

import pytest
import torch
from mmengine import Config
from mmengine.registry import DATASETS, PARAM_SCHEDULERS, DefaultScope
from mmengine.runner import Runner
from PIL import ExifTags, Image

from lisa_models.errors import InputError
from lisa_models.mm import LiSABackbone
from tests.mm.starting import FirstStep, dataset_of, edited, start
from tests.mm.support import (
    DET_CONFIGS,
    DET_TEMPLATE,
    SEG_CONFIGS,
    SEG_TEMPLATE,
    copy_template,
    write_coco,
    write_masks,
)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ((0, 255), {}, r"only the values \[0, 255\].*foreground as 1"),
        ((0, 255), {"reduce_zero_label": True}, r"only the values \[0, 255\]"),
        ((0, 7), {}, r"0\.png holds the label 7"),
        ((1, 2), {}, r"label 2.*reduce_zero_label=True"),
        ((0, 1), {"reduce_zero_label": True}, r"'foreground' without a pixel"),
        ((0, 1), {"checkpoint": "absent.pth"}, r"absent\.pth"),
        ((0, 1), {"data_root": "nowhere"}, r"nowhere/images/training does not exist"),
    ],
)
def test_mistakes_through_the_mask_template(labels, settings, message, tmp_path):
    settings = {"data_root": write_masks(tmp_path / "data", *labels), **settings}
    with pytest.raises(InputError, match=message):
        start(copy_template(SEG_TEMPLATE, tmp_path, **settings), tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda mask: mask.unlink(), r"2\.png has no mask"),
        (lambda mask: Image.new("L", (8, 8)).save(mask), r"\(80, 64\) and its mask .* \(8, 8\)"),
        (lambda mask: Image.new("RGB", (80, 64), (1, 0, 0)).save(mask), r"2\.png is a colour image"),
        (lambda mask: Image.new("I;16", (80, 64), 256).save(mask), r"2\.png holds the label 256"),
        (
            lambda mask: mask.write_bytes(mask.read_bytes()[:50]),
            r"cannot read .*annotations/validation/2\.png",
        ),
    ],
    ids=["absent", "size", "colour", "16-bit", "truncated"],
)
def test_one_bad_validation_mask_is_found(spoil, message, tmp_path):
    root = write_masks(tmp_path / "data")
    spoil(root / "annotations/validation/2.png")
    with pytest.raises(InputError, match=message):
        start(copy_template(SEG_TEMPLATE, tmp_path, data_root=root), tmp_path)


def test_untidy_files_give_the_same_samples(tmp_path):
    def samples(root):
        config = Config.fromfile(copy_template(SEG_TEMPLATE, tmp_path, data_root=root, size=64))
        with DefaultScope.overwrite_default_scope("mmseg"):
            dataset = DATASETS.build(config.val_dataloader.dataset)
        return [
            (dataset[i]["inputs"], dataset[i]["data_samples"].gt_sem_seg.data) for i in range(len(dataset))
        ]

    clean = write_masks(tmp_path / "clean")
    untidy = shutil.copytree(clean, tmp_path / "untidy")
    images, masks = untidy / "images/validation", untidy / "annotations/validation"
    for index, (image_mode, mask_mode) in enumerate(
        [("L", "RGB"), ("RGBA", "RGBA"), ("P", "P"), ("LA", "LA")]
    ):
        for path, mode in ((images / f"{index}.png", image_mode), (masks / f"{index}.png", mask_mode)):
            Image.open(path).convert("L").convert(mode).save(path.with_suffix(".PNG"))
            path.unlink()
    for stray in ("._0.PNG", "Thumbs.db", "notes.txt"):
        (images / stray).write_text("not a picture")
    torch.testing.assert_close(samples(untidy), samples(clean))
    with pytest.raises(FirstStep):
        start(copy_template(SEG_TEMPLATE, tmp_path, data_root=untidy, size=64), tmp_path)


def test_a_sideways_photograph_matches_its_upright_mask(tmp_path):
    root = write_masks(tmp_path / "data")
    path, exif = root / "images/validation/0.png", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).rotate(90, expand=True).convert("CMYK").save(path.with_suffix(".JPG"), exif=exif)
    path.unlink()
    config = Config.fromfile(copy_template(SEG_TEMPLATE, tmp_path, data_root=root, size=64))
    with DefaultScope.overwrite_default_scope("mmseg"):
        sample = DATASETS.build(config.val_dataloader.dataset)[0]["data_samples"]
    assert sample.ori_shape == sample.gt_sem_seg.shape == (64, 80)


def without_masks(content):
    del content["annotations"][2]["segmentation"]


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({"classes": ["cat", "dgo"]}, None, "'dgo' is not a category.*Did you mean 'dog'"),
        ({"classes": ["lion", "wolf"]}, None, r"'lion'.*from \['cat', 'dog'\]"),
        ({"classes": ["dog", "cat"]}, None, r"List the classes as \['cat', 'dog'\]"),
        ({"classes": "cat"}, None, "must be a list"),
        ({"val": {"ann_file": "absent.json"}}, None, r"absent\.json does not exist"),
        ({"train": {"ann_file": "train.json"}}, None, r"train2017/0\.jpg, which does not exist"),
        ({}, without_masks, r"2\.jpg has no segmentation"),
        ({}, lambda content: content["annotations"].clear(), "annotates no object"),
        ({}, lambda content: content["annotations"][1].pop("iscrowd"), r"val\.json.*id 2 lacks \['iscrowd"),
        ({}, lambda content: content.pop("categories"), r"train\.json lists no categories"),
        ({"val": {"ann_file": "val/0.jpg"}}, None, r"0\.jpg is not JSON in COCO's format"),
    ],
)
def test_mistakes_through_the_coco_template(settings, edit, message, tmp_path):
    root = write_coco(tmp_path / "data", *filter(None, [edit]))
    with pytest.raises(InputError, match=message):
        start(copy_template(DET_TEMPLATE, tmp_path, data_root=root, **settings), tmp_path)


def test_annotations_saved_on_windows_are_read(tmp_path):
    root = write_coco(tmp_path / "data")
    for path in root.glob("*.json"):
        path.write_text(path.read_text().replace('"cat"', '"chèvre"') + "\r\n", encoding="utf-8-sig")
    with pytest.raises(FirstStep):
        start(copy_template(DET_TEMPLATE, tmp_path, data_root=root, classes=["chèvre", "dog"]), tmp_path)


def test_the_coco_config_on_other_classes_lists_them(tmp_path):
    root = write_coco(tmp_path / "data")
    changes = {
        "train_dataloader.dataset.data_root": str(root),
        "train_dataloader.dataset.ann_file": "train.json",
    }
    with pytest.raises(InputError, match=r"'person' is not a category.*\['cat', 'dog'\]"):
        start(DET_CONFIGS / "mask-rcnn_lisa-pvt-t_fpn_1x_coco.py", tmp_path, changes)


def test_the_ade20k_config_names_a_label_past_its_classes(tmp_path):
    root = write_masks(tmp_path / "data", 150, 151)
    changes = {
        f"{split}_dataloader.dataset": {"data_root": str(root), "img_suffix": ".png"}
        for split in ("train", "val")
    }
    with pytest.raises(InputError, match=r"label 151.*1 to 150"):
        start(SEG_CONFIGS / "fpn_lisa-pvt-t_8xb4-40k_ade20k-512x512.py", tmp_path, changes)


def test_a_head_with_another_class_count_is_named(tmp_path):
    config = copy_template(DET_TEMPLATE, tmp_path, data_root=write_coco(tmp_path / "data"))
    with pytest.raises(InputError, match=r"model\.roi_head\.mask_head\.num_classes is 80"):
        start(config, tmp_path, {"model.roi_head.mask_head.num_classes": 80})


def test_a_classifier_in_load_from_is_refused(tmp_path):
    torch.save({"state_dict": {"head.weight": torch.zeros(3)}}, tmp_path / "classifier.pth")
    config = copy_template(SEG_TEMPLATE, tmp_path, data_root=write_masks(tmp_path / "data"))
    with pytest.raises(InputError, match=r"init_cfg\.checkpoint"):
        start(config, tmp_path, {"load_from": str(tmp_path / "classifier.pth")})


@pytest.mark.parametrize(
    ("use", "options", "message"),
    [
        ("test", {}, None),
        ("test", {"attention": "softmax", "class_token": False}, "it lacks"),
        ("test", {"attention": "flatten"}, "it also holds"),
        ("resume", {"img_size": 96}, "another shape"),
        ("load_from", {"depths": (2, 1, 1, 1)}, r"lacks backbone\.model\.stages\.0\.blocks\.1\."),
        ("load_from", {"attention": "flatten"}, None),
    ],
)
def test_another_backbones_checkpoint_is_refused(use, options, message, tmp_path):
    saved = LiSABackbone("lisa_pvt_tiny", depths=(1, 1, 1, 1), img_size=64).state_dict(prefix="backbone.")
    torch.save({"state_dict": saved}, tmp_path / "saved.pth")
    config = copy_template(SEG_TEMPLATE, tmp_path, data_root=write_masks(tmp_path / "data"), size=64)
    changes = {f"model.backbone.{name}": value for name, value in options.items()}
    changes |= {"load_from": str(tmp_path / "saved.pth"), "resume": use == "resume"}
    with pytest.raises(InputError, match=message) if message else pytest.raises(FirstStep):
        start(config, tmp_path, changes, Runner.test if use == "test" else Runner.train)


def test_some_masks_coded_0_255_are_refused_unless_255_is_meant(tmp_path):
    root = write_masks(tmp_path / "data")
    for path in root.glob("annotations/training/[123].png"):
        Image.open(path).point(lambda label: 255 * label).save(path)
    config = copy_template(SEG_TEMPLATE, tmp_path, data_root=root, size=64)
    with pytest.raises(InputError, match=r"3 of 4 masks.*custom_hooks\.0\.allow_0_255=True"):
        start(config, tmp_path)
    with pytest.raises(FirstStep):
        start(config, tmp_path, {"custom_hooks.0.allow_0_255": True})


def coco_dataset(root, **settings):
    return dataset_of(edited(DET_TEMPLATE, root, **settings))


def test_a_photograph_is_annotated_upright(tmp_path):
    path, exif = write_coco(tmp_path) / "val/2.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = Image.open(path).copy()
    upright.rotate(90, expand=True).save(path, exif=exif)
    assert coco_dataset(tmp_path)[2]["data_samples"].ori_shape == (64, 80)
    upright.save(path, exif=exif)
    with pytest.raises(InputError, match=r"2\.jpg loads as \(64, 80\).*size as \(80, 64\)"):
        coco_dataset(tmp_path)


def test_every_one_of_many_classes_has_a_colour(tmp_path):
    names = [f"class{index}" for index in range(100)]
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    write_coco(tmp_path, lambda content: content.update(categories=categories))
    assert len(coco_dataset(tmp_path, classes=names).metainfo["palette"]) == 100


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_warm_up_reaches_the_full_rate(steps, tmp_path):
    warm_up = Config.fromfile(copy_template(DET_TEMPLATE, tmp_path, warmup_steps=steps)).param_scheduler[0]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = PARAM_SCHEDULERS.build(warm_up, default_args={"optimizer": optimizer})
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1.0)

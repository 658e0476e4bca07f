"""What the COCO template's pipeline and evaluator make of an annotation file."""

import re

import numpy as np
import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.mm.scoring import check_evaluator
from tests.mm.starting import dataset_of, edited, said, start
from tests.mm.support import DET_TEMPLATE, VIT_DET_TEMPLATE, copy_template, picture, write_coco


def each(kind, **fields):
    """An edit that gives every entry these fields, each a value or a function of the entry."""

    def edit(content):
        for entry in content[kind]:
            entry.update({name: new(entry) if callable(new) else new for name, new in fields.items()})

    return edit


def second(kind, **fields):
    return lambda content: content[kind][1].update(fields)


def evaluator_of(config):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return Evaluator(config.val_evaluator)


def text_ids(content):
    each("annotations", image_id=lambda entry: f"p{entry['image_id']}", id=lambda e: f"a{e['id']}")(content)
    each("images", id=lambda entry: f"p{entry['id']}")(content)


@pytest.mark.parametrize(
    "edit",
    [
        each("annotations", id=lambda entry: entry["id"] - 1),
        each("annotations", id=1),
        text_ids,
        each("annotations", area=0),
        lambda content: content["annotations"].append(
            content["annotations"][0] | {"id": 9, "bbox": [60, 40, 7, 7], "ignore": 1}
        ),
        each("annotations", segmentation=lambda entry: [[1, 1, 2, 2], [], *entry["segmentation"]]),
        lambda content: content["annotations"].append(
            content["annotations"][0] | {"id": 9, "bbox": [90, 70, 7, 7]}
        ),
    ],
    ids=["ids from 0", "one id for all", "text ids", "no area", "one to ignore", "a sliver first", "outside"],
)
def test_every_object_is_trained_on_and_perfect_predictions_score_1(edit, tmp_path):
    scored = 3  # as `indices` leaves images out
    config = edited(DET_TEMPLATE, write_coco(tmp_path, edit))
    assert [len(record["instances"]) for record in dataset_of(config, "train").load_data_list()] == [1] * 4
    dataset, evaluator = dataset_of(config).get_subset([*range(scored)]), evaluator_of(config)
    evaluator.dataset_meta = dataset.metainfo
    check_evaluator(evaluator, dataset, None)
    for index in range(scored):
        image, corners = picture(index)
        found = {
            "bboxes": torch.tensor([corners], dtype=torch.float32),
            "masks": torch.from_numpy(np.asarray(image)[None, ..., 0] > 128),
            "labels": torch.tensor([index % 2]),
            "scores": torch.ones(1),
        }
        sample = {"img_id": dataset.get_data_info(index)["img_id"], "ori_shape": (64, 80)}
        evaluator.process([sample | {"pred_instances": found}])
    scores = evaluator.evaluate(scored)
    assert (scores["coco/bbox_mAP"], scores["coco/segm_mAP"]) == (1.0, 1.0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            second("annotations", segmentation=[[1, 1, 9, 9]]),
            r"annotation 2 of 1\.jpg has no polygon of three",
        ),
        (second("annotations", segmentation=[[]]), "no polygon of three"),
        (second("annotations", segmentation=[[1, 1], [9, 1], [9, 9]]), "no polygon of three"),
        (second("annotations", segmentation=[1, 1, 9, 1, 9, 9]), "not a list of polygons"),
        (second("annotations", segmentation=[[[1, 1], [9, 1], [9, 9]]]), "not a list of polygons"),
        (second("annotations", segmentation=[[1, 1, 9, 1, 9, 9, 1]]), "odd count"),
        (second("annotations", segmentation=[], bbox=[1, 1, 0, 0]), "no segmentation"),
        (second("annotations", segmentation={"size": [80, 64], "counts": [5120]}), r"size \[64, 80\]"),
        (second("annotations", segmentation={"size": [64, 80], "counts": [9]}), "does not cover"),
        (second("annotations", bbox=["1", "1", "9", "9"]), "has the bbox"),
        (second("annotations", bbox=[1, 1, 9, float("nan")]), "has the bbox"),
        (second("annotations", bbox=[30, 30, -9, -9]), "has the bbox"),
        (second("annotations", area=None), "has the area None"),
        (second("annotations", iscrowd="0"), "iscrowd '0'"),
        (second("annotations", category_id=6), "category_id 6, which none of the categories has"),
        (second("annotations", image_id="1"), "image_id '1', which none of the images has"),
        (second("images", id=0), "several images have the id 0"),
        (second("images", id="1"), "mix text and numbers"),
        (second("images", width=80.0), "must be integers"),
        (second("categories", id=3), "several categories have the id 3"),
        (lambda content: content["categories"].append({"id": 0, "name": "cat"}), "several categories named"),
        (each("annotations", iscrowd=1), "no object .* that is no crowd"),
        (each("annotations", bbox=[0.1, 0.1, 0.4, 0.5]), "4 boxes, such as .* in pixels"),
        (
            each("annotations", bbox=lambda entry: picture(entry["image_id"])[1]),
            r"boxes, such as .* do not fit.*\[x, y, width, height\]",
        ),
    ],
)
def test_what_would_fail_or_be_lost_is_refused(edit, message, template, tmp_path):
    with pytest.raises(InputError, match=message):
        dataset_of(template(write_coco(tmp_path, edit)), "train")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The template, read once, for any data folder."""
    config = edited(DET_TEMPLATE, tmp_path_factory.mktemp("template"))

    def at(root):
        config.train_dataloader.dataset.data_root = str(root)
        return config

    return at


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            second("annotations", bbox=[14, 9, 46, 41]),
            "1 objects, such as 2 in 1.jpg, have a box that does not",
        ),
        (second("annotations", bbox=[60, 40, 32, 32]), "past the image's edge"),
        (second("annotations", bbox=[14, 9, 0.5, 32]), "training skips them"),
    ],
)
def test_what_is_left_out_or_looks_misplaced_is_counted(edit, message, template, tmp_path, mm_log):
    dataset_of(template(write_coco(tmp_path / "clean")), "train")
    assert said(mm_log) == ""
    dataset_of(template(write_coco(tmp_path / "edited", edit)), "train")
    assert message in said(mm_log)


@pytest.mark.parametrize("path", [DET_TEMPLATE, VIT_DET_TEMPLATE], ids=lambda path: path.stem)
def test_an_image_without_objects_is_trained_on(path, tmp_path, mm_log):
    config = edited(path, write_coco(tmp_path, lambda content: content["annotations"].pop()))
    assert len(dataset_of(config, "train")[3]["data_samples"].gt_instances) == 0
    config.train_dataloader.dataset.filter_cfg = {"filter_empty_gt": True}
    assert len(dataset_of(config, "train")) == 3 and "leaves out 1 of the 4 images" in said(mm_log)


def test_a_category_that_is_not_a_class_is_counted(tmp_path, mm_log):
    dataset_of(edited(DET_TEMPLATE, write_coco(tmp_path), classes=["cat"]))
    assert "2 objects, such as 2 in 1.jpg, are left out, as the classes lack 'dog'" in said(mm_log)


def test_a_crowded_image_gets_the_limits_under_which_it_can_score_1(tmp_path):
    boxes = [[x, y, 4, 4] for x in range(0, 80, 5) for y in range(0, 60, 5)]

    def crowd(content):
        first = content["annotations"][0]
        content["annotations"] = [first | {"bbox": box, "area": 16} for box in boxes]

    config = edited(DET_TEMPLATE, write_coco(tmp_path, crowd), masks=False)
    dataset, evaluator = dataset_of(config).get_subset(1), evaluator_of(config)
    with pytest.raises(InputError, match=r"0\.jpg holds 192 objects.*at most 100") as refusal:
        check_evaluator(evaluator, dataset, config.model)
    config.merge_from_dict({key: int(value) for key, value in re.findall(r"(\S+)=(\d+)", str(refusal.value))})
    check_evaluator(evaluator, dataset, config.model)
    corners = torch.tensor([[x, y, x + 4.0, y + 4] for x, y, *_ in boxes])
    found = {"bboxes": corners, "labels": torch.zeros(192, dtype=torch.long), "scores": torch.ones(192)}
    evaluator.dataset_meta = dataset.metainfo
    evaluator.process([{"img_id": 0, "ori_shape": (64, 80), "pred_instances": found}])
    assert evaluator.evaluate(1)["coco/bbox_mAP"] == 1.0


def test_an_evaluator_that_would_fail_or_mislead_is_named(tmp_path):
    root = write_coco(tmp_path / "a", lambda content: content["categories"].reverse())
    config = edited(DET_TEMPLATE, root, classes=["dog", "cat"])
    dataset = dataset_of(config)
    config.val_evaluator.classwise = True
    with pytest.raises(InputError, match="wrong names"):
        check_evaluator(evaluator_of(config), dataset, None)
    other = write_coco(tmp_path / "b", second("images", file_name="other.jpg"))
    config.val_evaluator.ann_file = str(other / "val.json")
    with pytest.raises(InputError, match=r"does not list .*1\.jpg"):
        check_evaluator(evaluator_of(config), dataset, None)
    empty = write_coco(tmp_path / "c", lambda content: content["annotations"].clear())
    config.val_evaluator.update(ann_file=str(empty / "val.json"), classwise=False)
    with pytest.raises(InputError, match="nothing to score"):
        check_evaluator(evaluator_of(config), dataset, None)


def test_masks_cannot_be_scored_without_a_mask_head(tmp_path):
    config = copy_template(DET_TEMPLATE, tmp_path, data_root=write_coco(tmp_path), masks=False)
    with pytest.raises(InputError, match="metric to 'bbox'"):
        start(config, tmp_path, {"val_evaluator.metric": ["bbox", "segm"]})


def test_deep_pictures_take_the_pixel_range(tmp_path):
    root = write_coco(tmp_path, each("images", file_name=lambda entry: f"{entry['id']}.png"))
    for index in range(4):
        twelve_bits = np.asarray(picture(index)[0])[..., 0].astype(np.uint16) * 16
        Image.fromarray(twelve_bits).save(root / f"val/{index}.png")
    inputs = dataset_of(edited(DET_TEMPLATE, root, pixel_range=(0, 4080)))[0]["inputs"]
    assert (inputs.min(), inputs.max()) == (20, 230)

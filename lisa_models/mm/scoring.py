"""Repairs for upstream's evaluators and losses, which score some ordinary data wrongly or fail on it."""

import functools
from collections import Counter
from typing import Any

import pycocotools.coco
import torch
from mmdet.evaluation import CocoMetric
from mmengine.dataset import BaseDataset
from mmseg.evaluation import IoUMetric
from mmseg.models.losses import cross_entropy_loss, lovasz_loss
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.mm.coco import put_right
from lisa_models.mm.pictures import warn

_MOST_DETECTIONS = 100  # of one class in one image, in COCO's mAP


def repair() -> None:
    # pycocotools reads JSON in the locale's encoding, and stops at the byte-order mark that Windows adds.
    vars(pycocotools.coco)["open"] = functools.partial(open, encoding="utf-8-sig")
    set_up = CocoMetric.__init__

    @functools.wraps(set_up)
    def set_up_and_put_right(self: CocoMetric, *arguments: Any, **options: Any) -> None:
        set_up(self, *arguments, **options)
        if self._coco_api is not None:
            put_right(self._coco_api)

    CocoMetric.__init__ = set_up_and_put_right
    IoUMetric.intersect_and_union = staticmethod(_count_pixels)
    _repair_losses()


def _count_pixels(
    pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """mmseg counts in float32, which stops at 16.8 million pixels of a class: less than one photograph."""
    kept = label != ignore_index
    predicted, true = pred_label[kept].long(), label[kept].long()
    both, predicted, true = (
        torch.bincount(labels, minlength=num_classes)[:num_classes].cpu().double()
        for labels in (true[predicted == true], predicted, true)
    )
    return both, predicted + true - both, predicted, true


def _repair_losses() -> None:
    lovasz, cross_entropy = lovasz_loss.lovasz_softmax_flat, cross_entropy_loss.cross_entropy

    @functools.wraps(lovasz)
    def lovasz_of_any_count(probs: Tensor, labels: Tensor, **options: Any) -> Tensor:
        """mmseg returns an empty tensor for no pixel, whose mean is NaN, and loses an axis for one."""
        if not len(labels):
            return probs.sum()  # zero, and still in the graph, as DDP needs
        return lovasz(probs.reshape(len(labels), -1), labels, **options)

    @functools.wraps(cross_entropy)
    def weighted_cross_entropy(pred: Tensor, label: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """For its weighted mean, mmseg looks up a class weight for the ignored pixels too, and fails."""
        weights = options.get("class_weight")
        if weights is not None and options.get("reduction") == "mean" and options.get("avg_factor") is None:
            options["avg_factor"] = weights[label[label != options["ignore_index"]]].sum()
        return cross_entropy(pred, label, *arguments, **options)

    lovasz_loss.lovasz_softmax_flat = lovasz_of_any_count
    cross_entropy_loss.cross_entropy = weighted_cross_entropy


def check_evaluator(evaluator: Any, dataset: BaseDataset, model: Any) -> None:
    for metric in getattr(evaluator, "metrics", ()):
        if not isinstance(metric, CocoMetric):
            continue
        if "segm" in metric.metrics and not getattr(model, "with_mask", True):
            raise InputError("the model predicts no masks to score. Set the evaluator's metric to 'bbox'")
        if getattr(metric, "_coco_api", None) is not None and not metric.format_only:
            _check_ground_truth(metric, dataset)


def _check_ground_truth(metric: CocoMetric, dataset: BaseDataset) -> None:
    coco, classes = metric._coco_api, dataset.metainfo["classes"]
    for index in range(len(dataset)):
        record = dataset.get_data_info(index)
        listed = coco.imgs.get(record["img_id"])
        if listed is None or not record["img_path"].endswith(listed.get("file_name", "")):
            raise InputError(
                f"the evaluator's ann_file does not list {record['img_path']} under the id "
                f"{record['img_id']!r}. Give the evaluator and its dataloader the same ann_file"
            )
    # mmdet would count the objects of every image that the dataloader leaves out as missed.
    metric.img_ids = [dataset.get_data_info(index)["img_id"] for index in range(len(dataset))]
    ids = coco.get_cat_ids(cat_names=classes)
    if metric.classwise and ids != sorted(ids):
        raise InputError(
            "with classwise=True, mmdet would print scores beside the wrong names. Sort the categories by "
            "id in the annotation files, and list the classes in that order"
        )
    scored = set(ids)
    objects = Counter(
        (entry["image_id"], entry["category_id"])
        for entry in coco.anns.values()
        if entry["category_id"] in scored
    )
    if not objects:
        warn("The evaluator's ann_file annotates no object of these classes, so every score will be -1")
    elif crowded := {image for (image, _), count in objects.items() if count > _MOST_DETECTIONS}:
        warn(
            f"{len(crowded)} images hold over {_MOST_DETECTIONS} objects of one class, and COCO's mAP counts "
            f"only {_MOST_DETECTIONS} detections, so even perfect ones score below 1. Cut them into tiles"
        )

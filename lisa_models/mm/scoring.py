"""Upstream's evaluators: repairs for what they would score wrongly, and checks for what they would die on."""

import contextlib
import copy
import functools
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pycocotools.coco
import torch
from mmdet.evaluation import CocoMetric
from mmengine.dataset import BaseDataset
from mmengine.logging import MMLogger, print_log
from mmseg.evaluation import IoUMetric
from torch import Tensor
from torch.utils.data import DataLoader

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.mm.coco_annotations import put_right
from lisa_models.mm.survey import warn
from lisa_models.storage.repository import one_line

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


def rehearse_validation(model: Any, loader: DataLoader, evaluator: Any) -> None:
    """Score the largest picture now, so that what would end the first validation ends the run at once."""
    dataset: Any = loader.dataset
    records = map(dataset.get_data_info, range(len(dataset)))
    areas = [record.get("height", 0) * record.get("width", 0) for record in records]
    by_area = sorted(range(len(areas)), key=lambda index: -areas[index])
    # With the smallest beside it, since a batch may need pictures of one size.
    size = getattr(loader.batch_sampler, "batch_size", 1)
    indices = by_area[:1] + by_area[:0:-1][: size - 1]
    print_log("Trying a validation step", "current")
    try:
        with _silenced(), torch.no_grad():
            batch = loader.collate_fn([dataset[index] for index in indices])
            outputs = [output.to_dict() for output in model.eval().val_step(batch)]
            for metric in map(copy.copy, getattr(evaluator, "metrics", ())):
                if isinstance(metric, CocoMetric | IoUMetric):  # others may keep state that a copy shares
                    metric.results = []
                    metric.process(batch, outputs)
                    metric.compute_metrics(metric.results)
    except InputError:
        raise
    except Exception as error:  # the toolboxes raise many types
        remedy = "Correct val_dataloader, val_evaluator or model.test_cfg"
        if is_out_of_memory(error):
            remedy = "Test at a smaller size, or through a sliding window"
        elif size > 1:
            remedy += ", or set val_dataloader.batch_size=1"
        path = dataset.get_data_info(indices[0]).get("img_path")
        raise InputError(f"validation would fail on {path} ({one_line(error)}). {remedy}") from error
    finally:
        model.train()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """An untrained model's scores would be taken for the first validation's."""
    logger = MMLogger.get_current_instance()
    logger.disabled = True
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.disabled = False

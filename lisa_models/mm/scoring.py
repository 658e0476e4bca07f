"""Repairs for upstream's evaluators and losses, which score some ordinary data wrongly or fail on it."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pycocotools.coco
import torch
from mmdet.datasets.api_wrappers import COCOeval
from mmdet.evaluation import CocoMetric
from mmengine.dataset import BaseDataset
from mmengine.evaluator import DumpResults
from mmengine.logging import print_log
from mmseg.evaluation import IoUMetric
from mmseg.models.losses import cross_entropy_loss, lovasz_loss
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.mm.coco import correct_annotations
from lisa_models.mm.compat import replaces
from lisa_models.mm.pictures import records_of

TRAINED_ON = "trained_on"  # leads the name of a score that is not held out
_COCO_DETECTIONS = 100  # of one class in one image, which is all that COCO's mAP counts
_PROPOSALS_PER_OBJECT = 10  # as in mmdet's configs

# pycocotools reads JSON in the locale's encoding, and stops at the byte-order mark that Windows adds.
vars(pycocotools.coco)["open"] = functools.partial(open, encoding="utf-8-sig")


@replaces(CocoMetric, "__init__")
def _correct_ground_truth(set_up: Callable, metric: CocoMetric, /, *arguments: Any, **options: Any) -> None:
    set_up(metric, *arguments, **options)
    if metric._coco_api is not None:
        correct_annotations(metric._coco_api)


@replaces(COCOeval, "summarize")
def _summarize_crowded(summarize: Callable, scores: COCOeval) -> None:
    """Past COCO's limit, even perfect detections would score below 1. mmdet's other APs count 1,000."""
    summarize(scores)
    objects = scores.cocoGt.loadAnns(scores.cocoGt.getAnnIds(scores.params.imgIds, scores.params.catIds))
    counts = Counter((entry["image_id"], entry["category_id"]) for entry in objects)
    if scores.params.iouType != "keypoints" and max(counts.values(), default=0) > _COCO_DETECTIONS:
        precision = scores.eval["precision"][..., 0, -1]  # at any area, and the highest limit
        scores.stats[0] = precision[precision > -1].mean()
        print(f" The images are crowded, so mAP counts {scores.params.maxDets[-1]}: {scores.stats[0]:.3f}")


@replaces(IoUMetric, "process")
def _process_chosen(process: Callable, metric: IoUMetric, batch: Any, samples: Sequence[dict]) -> None:
    """With the `left_out` pictures all ignored, and each file of `--out` under one of `file_names`."""
    for sample in samples:
        path = sample.get("img_path")
        if path in getattr(metric, "left_out", ()):  # it keeps its place, by which ranks gather results
            ignored = torch.full_like(sample["pred_sem_seg"]["data"], metric.ignore_index, dtype=torch.long)
            sample = sample | {"gt_sem_seg": {"data": ignored}}
        process(metric, batch, [sample | {"img_path": getattr(metric, "file_names", {}).get(path, path)}])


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


IoUMetric.intersect_and_union = staticmethod(_count_pixels)


@replaces(lovasz_loss, "lovasz_softmax_flat")
def _lovasz_of_any_count(lovasz: Callable, probs: Tensor, labels: Tensor, **options: Any) -> Tensor:
    """mmseg returns an empty tensor for no pixel, whose mean is NaN, and loses an axis for one."""
    if not len(labels):
        return probs.sum()  # zero, and still in the graph, as DDP needs
    return lovasz(probs.reshape(len(labels), -1), labels, **options)


@replaces(cross_entropy_loss, "cross_entropy")
def _weighted_mean(loss: Callable, pred: Tensor, label: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """For its weighted mean, mmseg looks up a class weight for the ignored pixels too, and fails."""
    weights = options.get("class_weight")
    if weights is not None and options.get("reduction") == "mean" and options.get("avg_factor") is None:
        options["avg_factor"] = weights[label[label != options["ignore_index"]]].sum()
    return loss(pred, label, *arguments, **options)


def check_evaluator(evaluator: Any, dataset: BaseDataset, model: Any) -> None:
    for metric in getattr(evaluator, "metrics", ()):
        if not isinstance(metric, CocoMetric):
            continue
        if "segm" in metric.metrics and not getattr(model, "with_mask", True):
            raise InputError("the model predicts no masks to score. Set the evaluator's metric to 'bbox'")
        if not metric.format_only:
            _check_object_limit(metric, records := records_of(dataset), model)
            if getattr(metric, "_coco_api", None) is not None:
                _check_ground_truth(metric, records, dataset.metainfo["classes"])


def leave_out(evaluator: Any, dataset: BaseDataset, trained: Collection[str]) -> None:
    """Keep the pictures at the paths `trained` out of the scores. If no other is left, rename the scores."""
    records = records_of(dataset)
    kept = [record for record in records if record["img_path"] not in trained]
    which = f"{len(trained)} of the {len(records)} pictures to be scored, such as {min(trained)}"
    for metric in evaluator.metrics:
        if not kept:
            metric.prefix = f"{TRAINED_ON}/{metric.prefix}" if metric.prefix else TRAINED_ON
        elif isinstance(metric, IoUMetric):
            metric.left_out = trained
        elif isinstance(metric, CocoMetric):
            metric.img_ids = [record["img_id"] for record in kept]
        elif not isinstance(metric, DumpResults):
            raise InputError(f"the model is trained on {which}. Remove them from one of the two splits")
    outcome = "The scores leave them out" if kept else f"The scores are not held out, and named {TRAINED_ON}/"
    print_log(f"The model is trained on {which}. {outcome}", "current")


def object_limits(model: Any) -> tuple[dict, dict]:
    """A detector's settings for its proposals and for its objects. With one stage, they are the same."""
    settings = getattr(model, "test_cfg", None) or {}
    objects = settings.get("rcnn", settings)
    return settings.get("rpn", objects), objects


def proposals_for(count: int, proposals: dict) -> dict[str, int]:
    """The limits on proposals that must rise with that on objects. A limit of -1 is none."""
    wanted = _PROPOSALS_PER_OBJECT * count
    return {name: wanted for name in ("nms_pre", "max_per_img") if 0 < proposals.get(name, -1) < wanted}


def _check_object_limit(metric: CocoMetric, records: list[dict], model: Any) -> None:
    fullest = max(records, key=lambda record: record["objects"])
    count, (proposals, objects) = fullest["objects"], object_limits(model)
    limit = objects.get("max_per_img", -1)
    if 0 < limit < count:
        first, last = ("", "") if proposals is objects else ("rpn.", "rcnn.")
        wanted = {first + name: value for name, value in proposals_for(2 * count, proposals).items()}
        wanted[f"{last}max_per_img"] = 2 * count
        raise InputError(
            f"{fullest['img_path']} holds {count} objects, and the detector reports at most {limit}, so it "
            "would be scored as missing the rest. Add --cfg-options "
            + " ".join(f"model.test_cfg.{name}={value}" for name, value in wanted.items())
        )
    if count > _COCO_DETECTIONS:
        metric.proposal_nums[-1] = max(metric.proposal_nums[-1], limit, count)


def _check_ground_truth(metric: CocoMetric, records: list[dict], classes: Sequence[str]) -> None:
    coco = metric._coco_api
    for record in records:
        listed = coco.imgs.get(record["img_id"])
        if listed is None or not record["img_path"].endswith(listed.get("file_name", "")):
            raise InputError(
                f"the evaluator's ann_file does not list {record['img_path']} under the id "
                f"{record['img_id']!r}. Give the evaluator and its dataloader the same ann_file"
            )
    # mmdet would count the objects of every image that the dataloader leaves out as missed.
    metric.img_ids = [record["img_id"] for record in records]
    ids = coco.get_cat_ids(cat_names=classes)
    if metric.classwise and ids != sorted(ids):
        raise InputError(
            "with classwise=True, mmdet would print scores beside the wrong names. Sort the categories by "
            "id in the annotation files, and list the classes in that order"
        )
    if not ids or not coco.get_ann_ids(metric.img_ids, ids):
        raise InputError(
            "the evaluator's ann_file annotates no object of these classes, so there is nothing to score. "
            "Name a file that does, or give the evaluator format_only=True and an outfile_prefix"
        )

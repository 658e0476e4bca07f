"""Test-time augmentation, for `test.py --tta`: a segmentor's pipeline, and the merging of objects' masks."""

from collections.abc import Sequence

import torch
from mmcv.ops import batched_nms
from mmdet.models.test_time_augs import DetTTAModel
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

RATIOS = (0.75, 1.0, 1.25)  # within the scales that the templates train on
_FLIPPED_AXES = {"horizontal": [-1], "vertical": [-2], "diagonal": [-2, -1]}


def augmented(test_pipeline: Sequence[dict]) -> list[dict]:
    """A segmentor's `tta_pipeline`: its test pipeline at three scales, each plain and mirrored."""
    load, *steps = test_pipeline
    choices = []
    for step in steps:
        if step["type"] == "LoadAnnotations":  # after the flip, so that the mask stays as it is
            choices.append([{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)])
        choices.append([_scaled(step, ratio) for ratio in RATIOS] if step["type"] == "Resize" else [step])
    return [load, {"type": "TestTimeAug", "transforms": choices}]


def _scaled(resize: dict, ratio: float) -> dict:
    if "scale" in resize:
        return {**resize, "scale": tuple(round(side * ratio) for side in resize["scale"])}
    return {**resize, "scale_factor": resize["scale_factor"] * ratio}


def merge_masks_too() -> None:
    """mmdet refuses to merge the views of a detector with masks. Each box that survives keeps its mask."""
    merge_boxes = DetTTAModel._merge_single_sample

    def merge(self: DetTTAModel, views: list[DetDataSample]) -> DetDataSample:
        if "masks" not in views[0].pred_instances:
            return merge_boxes(self, views)
        found = InstanceData.cat([view.pred_instances for view in views])
        if len(found):
            boxes = [view.pred_instances.bboxes for view in views]
            found.bboxes = self.merge_aug_bboxes(boxes, None, [view.metainfo for view in views])
            found.masks = torch.cat([_unflipped_masks(view) for view in views])
            _, kept = batched_nms(found.bboxes, found.scores, found.labels, self.tta_cfg["nms"])
            views[0].pred_instances = found[kept[: self.tta_cfg["max_per_img"]]]
        return views[0]

    DetTTAModel._merge_single_sample = merge


def _unflipped_masks(view: DetDataSample) -> torch.Tensor:
    masks = view.pred_instances.masks
    return masks.flip(_FLIPPED_AXES[view.flip_direction]) if view.flip else masks

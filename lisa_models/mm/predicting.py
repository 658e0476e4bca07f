"""A trained segmentor's mask or a detector's objects, for one picture at its own size."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from pycocotools.mask import encode
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.mm.pictures import to_bgr
from lisa_models.mm.runs import Run, kind_of
from lisa_models.mm.scoring import object_limits, proposals_for
from lisa_models.pictures.picture import AnyImage

MAX_PIXELS = 2**25  # through the network at once
MAX_SCORES = 2**30  # a segmentor keeps one for each pixel and class
MASK_PIXELS = 2**27  # of the objects whose masks are made together, each at the picture's size
MIN_SCORE = 0.3
MOST_OBJECTS = 5000  # where the run's own limit stops growing


class Predictor:
    """Runs the pipeline that the run was tested with. `size`, as height and width, replaces its resizing."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        autocast: torch.autocast,
        size: tuple[int, int] | None = None,
        pixel_range: Sequence[float] | None = None,
    ) -> None:
        self.run, self._model = run, run.model.to(device)
        load, steps = run.test_steps()
        self.pixel_range = pixel_range or load.get("pixel_range")
        self._to_float32 = load.get("to_float32", False)
        if size:
            resize = {"type": "Resize", "scale": size[::-1], "backend": "pillow"}
            steps = [resize, *(step for step in steps if kind_of(step) != "Resize")]
        with DefaultScope.overwrite_default_scope(run.toolbox):
            self._pipeline = Compose(steps)
        # In bf16 a box would move in steps of 8 pixels, and mmcv's detection ops refuse that type.
        backbone = self._model.backbone
        backbone.forward = autocast(backbone.forward)
        backbone.register_forward_hook(lambda _, __, maps: tuple(level.float() for level in maps))
        if (head := getattr(self._model, "roi_head", None)) and head.with_mask:
            head.predict_mask = partial(_masks_in_turn, head.predict_mask)
        self._proposals, self._limits = object_limits(self._model)
        self._own_limits = [(part, dict(part)) for part in (self._proposals, self._limits)]

    def segment(self, path: Path, picture: AnyImage) -> np.ndarray:
        """Each pixel's class, as an index."""
        data, count = self._prepare(path, picture), self._model.out_channels
        sides = tuple(data["inputs"].shape[1:])
        if math.prod(sides) * count > MAX_SCORES:
            raise _too_large(path, math.prod(sides), MAX_SCORES // count, f"with {count} classes")
        if count > 1:
            data["data_samples"].set_metainfo({"ori_shape": sides})
        answer = self._answer(data)
        _require_finite([answer.seg_logits.data], path)
        if count == 1:  # a threshold decides
            return answer.pred_sem_seg.data[0].byte().cpu().numpy()
        return _best_classes(answer.seg_logits.data, picture.size[::-1], self._model.align_corners)

    def detect(
        self, path: Path, picture: AnyImage, min_score: float, max_objects: int | None
    ) -> tuple[list[dict[str, Any]], bool]:
        """The objects, the likeliest first, and whether the limit on their number has cut the list short.

        Each has a `class`, its `label`, a `score`, a `box` as left, top, right and bottom, and any `mask` in
        COCO's run lengths. Without `max_objects`, the run's own limit grows for a picture that reaches it.
        """
        for part, own in self._own_limits:  # so that no picture's result depends on those before it
            part.update(own)
        self._limits["score_thr"] = min_score  # so that no mask is made in vain
        may_grow = min_score and not max_objects  # a score of 0 asks for a ranking, which only the limit ends
        while True:
            if max_objects:
                self._proposals.update(proposals_for(max_objects, self._proposals))
                self._limits["max_per_img"] = max_objects
            found = [one for one in self._objects(path, picture) if one["score"] >= min_score]
            is_cut_short = len(found) == self._limits.get("max_per_img")
            if not (is_cut_short and may_grow and 0 < len(found) < MOST_OBJECTS):
                return sorted(found, key=lambda one: -one["score"]), is_cut_short
            max_objects = min(4 * len(found), MOST_OBJECTS)

    def _objects(self, path: Path, picture: AnyImage) -> list[dict[str, Any]]:
        with self._model.backbone.register_forward_hook(lambda _, __, maps: _require_finite(maps, path)):
            found = self._answer(self._prepare(path, picture)).pred_instances.cpu()
        rows = zip(found.labels.tolist(), found.scores.tolist(), found.bboxes.tolist(), strict=True)
        objects = [
            {"class": self.run.classes[label], "label": label, "score": score, "box": box}
            for label, score, box in rows
        ]
        if "masks" not in found:
            return objects
        return [one | {"mask": mask} for one, mask in zip(objects, _run_lengths(found.masks), strict=True)]

    def _prepare(self, path: Path, picture: AnyImage) -> dict[str, Any]:
        pixels = to_bgr(picture, self._to_float32)
        sides = pixels.shape[:2]
        data = self._pipeline(
            {"img": pixels, "img_path": str(path), "img_id": 0, "img_shape": sides, "ori_shape": sides}
        )
        slides = self._model.test_cfg.get("mode") == "slide"
        if not slides and (count := math.prod(data["inputs"].shape[1:])) > MAX_PIXELS:
            raise _too_large(path, count, MAX_PIXELS, "without a sliding window")
        return data

    @torch.no_grad()
    def _answer(self, data: dict[str, Any]) -> Any:
        return self._model.test_step(pseudo_collate([data]))[0]


def _masks_in_turn(
    predict_mask: Callable[..., list], maps: Sequence[Tensor], metas: list[dict], found: list, rescale: bool
) -> list[InstanceData]:
    """mmdet would hold every object's mask at once, each as large as the picture."""
    (objects,), step = found, max(1, MASK_PIXELS // math.prod(metas[0]["ori_shape"]))
    parts = []
    for start in range(0, max(1, len(objects)), step):
        (part,) = predict_mask(maps, metas, [objects[start : start + step]], rescale=rescale)
        part.masks = _run_lengths(part.masks)
        parts.append(part)
    return [InstanceData.cat(parts)]


def _run_lengths(masks: Tensor | list[dict]) -> list[dict]:
    if isinstance(masks, list):
        return masks
    encoded = (encode(mask.byte().T.contiguous().cpu().numpy().T) for mask in masks)  # it reads by columns
    return [{"size": runs["size"], "counts": runs["counts"].decode()} for runs in encoded]


def _best_classes(scores: Tensor, sides: tuple[int, int], align_corners: bool) -> np.ndarray:
    """mmseg's own result, enlarging one class at a time: all at once can take many gigabytes."""
    best = scores.new_full(sides, -math.inf, dtype=torch.float32)
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for label, plane in enumerate(scores):
        plane = F.interpolate(plane[None, None].float(), sides, mode="bilinear", align_corners=align_corners)
        labels.masked_fill_(plane[0, 0] > best, label)
        torch.maximum(best, plane[0, 0], out=best)
    return labels.cpu().numpy()


def _require_finite(outputs: Sequence[Tensor], path: Path) -> None:
    if not all(math.isfinite(end) for output in outputs for end in output.aminmax()):
        raise InputError(f"the model's output for {path} is not finite. Try --precision fp32")


def _too_large(path: Path, pixels: int, limit: int, condition: str) -> InputError:
    return InputError(
        f"{path} reaches the network as {pixels:,} pixels, and the limit {condition} is {limit:,}. "
        "Give a smaller --img-size, or cut it into parts"
    )

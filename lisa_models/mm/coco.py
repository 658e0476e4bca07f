"""Annotations in COCO's format, checked for what mmdet and pycocotools would drop, misread or fail on."""

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import mmdet.registry
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.datasets.transforms import LoadAnnotations as LoadInstances
from mmengine.fileio import exists, get_local_path

from lisa_models.errors import InputError
from lisa_models.mm.drawing import distinct_colours
from lisa_models.mm.pictures import sampled, stored_header, upright_size, warn
from lisa_models.pictures.finding import listed

_BOX_FORMAT = "A bbox is [x, y, width, height], in pixels"
_POLYGON_FORMAT = "Write it as [[x1, y1, x2, y2, x3, y3, ...]], or remove the annotation"


@mmdet.registry.DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """`CocoDataset`, with its class names, images and masks checked against the annotation file."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        classes = self._metainfo["classes"] = tuple(self._metainfo["classes"])  # confusion_matrix.py adds one
        palette = self._metainfo["palette"]
        is_borrowed = palette == self.METAINFO["palette"] and classes != self.METAINFO["classes"]
        if is_borrowed or (isinstance(palette, list) and len(palette) < len(classes)):
            self._metainfo["palette"] = distinct_colours(len(classes))

    def load_data_list(self) -> list[dict]:
        if not exists(self.ann_file, backend_args=self.backend_args):
            raise InputError(
                f"the annotation file {self.ann_file} does not exist. Check data_root and ann_file"
            )
        records = super().load_data_list()
        for record in sampled(records):  # each look may be a network call
            self._check_image(record)
        usable = (not instance["ignore_flag"] for record in records for instance in record["instances"])
        if not self.test_mode and not any(usable):
            raise InputError(
                f"{self.ann_file} annotates no object of the classes {self.metainfo['classes']} that is no "
                "crowd and has a bbox of [x, y, width, height], in pixels"
            )
        return records

    def COCOAPI(self, path: str) -> COCO:
        """mmdet opens the annotation file through this name, and keeps it only while parsing."""
        try:
            coco = COCO(path)
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            raise InputError(
                f"{self.ann_file} is not JSON in COCO's format ({type(error).__name__}: {error})"
            ) from None
        check_entries(coco.dataset, self.ann_file, scored=self.test_mode)
        self._check_classes([category["name"] for category in coco.dataset["categories"]])
        steps = self.pipeline.transforms
        with_masks = any(isinstance(step, LoadInstances) and step.with_mask for step in steps)
        check_objects(coco.dataset, self.ann_file, self.metainfo["classes"], with_masks)
        correct_annotations(coco)
        return coco

    def filter_data(self) -> list[dict]:
        kept = super().filter_data()
        if left_out := len(self.data_list) - len(kept):
            message = (
                f"filter_cfg={dict(self.filter_cfg)} leaves out {left_out} of the {len(self.data_list)} "
                f"images in {self.ann_file}, for having no objects or a short side. "
                "Set it to None to keep them"
            )
            if not kept:
                raise InputError(message)
            warn(message)
        return kept

    def _check_classes(self, categories: list[str]) -> None:
        classes = self.metainfo["classes"]
        if isinstance(classes, str):
            raise InputError(f"classes must be a list of names, such as [{classes!r}]")
        if unknown := [name for name in classes if name not in categories]:
            close = difflib.get_close_matches(
                unknown[0], [name for name in categories if name not in classes], 1
            )
            others = f" (nor are {len(unknown) - 1} more)" if len(unknown) > 1 else ""
            remedy = f"Did you mean {close[0]!r}?" if close else f"Choose the classes from {categories}"
            raise InputError(
                f"the class {unknown[0]!r} is not a category in {self.ann_file}{others}. {remedy}"
            )
        in_file_order = [name for name in categories if name in classes]
        if list(classes) != in_file_order:
            if twice := [name for name, count in Counter(in_file_order).items() if count > 1]:
                raise InputError(
                    f"{self.ann_file} has several categories named {twice[0]!r}, and mmdet would count each "
                    "as a class. Merge them, or rename the one that is not a class"
                )
            raise InputError(
                f"mmdet numbers classes in the order of {self.ann_file}, so predictions would get the wrong "
                f"names. List the classes as {in_file_order}"
            )

    def _check_image(self, record: dict) -> None:
        path, listed = record["img_path"], (record["width"], record["height"])
        if not exists(path, backend_args=self.backend_args):
            raise InputError(f"{self.ann_file} lists {path}, which does not exist. Check data_prefix")
        modes = {getattr(step, "color_type", None) for step in self.pipeline.transforms}
        as_stored = modes & {"unchanged", "color_ignore_orientation", "grayscale_ignore_orientation"}
        with get_local_path(path, self.backend_args) as local:
            size = stored_header(local)[0] if as_stored else upright_size(local, listed)
        if size != listed:
            raise InputError(
                f"{path} loads as {size}, and {self.ann_file} gives its size as {listed}, so its objects "
                "would be misplaced. Correct the annotations, or the image's size or EXIF rotation"
            )


def correct_annotations(coco: COCO) -> None:
    """Mend what has one meaning only, for training and scoring alike. The file is not changed."""
    coco.dataset.setdefault("info", {})  # pycocotools 2.0.9 and 2.0.10 cannot score without it
    annotations = coco.dataset.get("annotations", [])
    for number, annotation in enumerate(annotations, 1):
        # The evaluator takes an id of 0 for "unmatched", needs numbers, and keeps one object for each.
        annotation["id"] = number
        box, outline, area = (annotation.get(field) for field in ("bbox", "segmentation", "area"))
        has_box, image = _are_numbers(box) and len(box) == 4, coco.imgs.get(annotation["image_id"], {})
        is_outside = has_box and image.keys() >= {"width", "height"} and not _area_inside(box, image)
        if annotation.get("ignore") or is_outside:  # training skips it, and scoring passes over crowds alone
            annotation["iscrowd"] = 1
        if has_box and _are_numbers([area]) and area <= 0:
            annotation["area"] = box[2] * box[3]  # mmdet drops an object whose exporter left this blank
        if isinstance(outline, list) and all(isinstance(part, list) for part in outline):
            # Training skips a part of under three points, and the evaluator fails on one that comes first.
            annotation["segmentation"] = [part for part in outline if len(part) >= 6] or outline
    coco.createIndex()


def check_entries(content: dict, path: str, scored: bool) -> None:
    """Every entry has its fields, and every id leads to one place."""
    required = {
        "images": {"file_name", "width", "height"},
        "categories": {"name"},
        # Without `iscrowd`, the first validation fails, an epoch into the run.
        "annotations": {"category_id", "bbox", "area"} | ({"iscrowd"} if scored else set()),
    }
    for kind, fields in required.items():
        if kind != "annotations" and not content.get(kind):  # a test set may have no annotations
            raise InputError(f"{path} lists no {kind}")
        for entry in content.get(kind, []):
            if missing := sorted(fields - entry.keys()):
                raise InputError(
                    f"in {path}, the entry of {kind!r} with id {entry['id']} lacks {missing}. "
                    "COCO's format needs them"
                )
    for image in content["images"]:
        if type(image["width"]) is not int or type(image["height"]) is not int:
            raise InputError(f"in {path}, the width and height of {image['file_name']} must be integers")
    for kind, field in (("images", "image_id"), ("categories", "category_id")):
        ids = Counter(entry["id"] for entry in content[kind])
        if repeated := [key for key, count in ids.items() if count > 1]:
            raise InputError(f"in {path}, several {kind} have the id {repeated[0]!r}. Give each its own")
        if len({isinstance(key, str) for key in ids}) > 1:
            raise InputError(f"in {path}, the ids of {kind} mix text and numbers. Make them all numbers")
        if lost := [entry for entry in content.get("annotations", []) if entry[field] not in ids]:
            raise InputError(
                f"in {path}, annotation {lost[0]['id']} has the {field} {lost[0][field]!r}, which none of "
                f"the {kind} has ({len(lost)} such in all). Correct the ids, or remove those annotations"
            )


def check_objects(content: dict, path: str, classes: Collection[str], with_masks: bool) -> None:
    """Refuse an object that cannot be read, and count those that would be left out or look misplaced."""
    images = {image["id"]: image for image in content["images"]}
    others = {entry["id"]: entry["name"] for entry in content["categories"] if entry["name"] not in classes}
    left_out = f"are left out, as the classes lack {listed(map(str, others.values()))}"
    annotations, notes = content.get("annotations", []), defaultdict(list)
    for annotation in annotations:
        image = images[annotation["image_id"]]
        which = f"{annotation['id']} in {image['file_name']}"
        if annotation["category_id"] in others:
            notes[left_out].append(which)
        elif fault := _box_fault(annotation) or (with_masks and _mask_fault(annotation, image)):
            raise InputError(f"in {path}, annotation {annotation['id']} of {image['file_name']} {fault}")
        elif misplacement := _misplacement(annotation, image, with_masks):
            notes[f"{misplacement}. {_BOX_FORMAT}"].append(which)
    # A few are slips of the hand. So many are another format, such as corners in place of sides.
    misplaced = [which for note, found in notes.items() if note != left_out for which in found]
    if 3 * len(misplaced) > len(annotations) - len(notes.get(left_out, [])):
        raise InputError(
            f"in {path}, {len(misplaced)} boxes, such as {misplaced[0]}, do not fit their image or their "
            f"polygon. {_BOX_FORMAT}, and covers what the image shows. Convert them"
        )
    for note, found in notes.items():
        warn(f"In {path}, {len(found)} objects, such as {found[0]}, {note}")


def _are_numbers(values: object) -> bool:
    try:
        return isinstance(values, list) and math.isfinite(sum(values))
    except TypeError:
        return False


def _box_fault(annotation: dict) -> str | None:
    box = annotation["bbox"]
    if not _are_numbers(box) or len(box) != 4 or min(box[2:]) < 0:
        return f"has the bbox {box}. {_BOX_FORMAT}"
    if not _are_numbers([annotation["area"]]):
        return f"has the area {annotation['area']!r}. Give it as a number of pixels"
    if annotation.get("iscrowd", 0) not in (0, 1):
        return f"has iscrowd {annotation['iscrowd']!r}. Make it the number 0 or 1"
    return None


def _mask_fault(annotation: dict, image: dict) -> str | None:
    outline, size = annotation.get("segmentation"), [image["height"], image["width"]]
    if not outline:
        return (
            "has no segmentation. Add one, or train on boxes alone: set masks = False in the template, "
            "or elsewhere with_mask=False, no mask head and the metric 'bbox'"
        )
    if isinstance(outline, dict):
        counts = outline.get("counts")
        fits = isinstance(counts, str) or (_are_numbers(counts) and sum(counts or ()) == math.prod(size))
        if outline.get("size") != size or not fits:
            return f"has a run-length mask that does not cover its image. Encode it at the size {size}"
    elif not isinstance(outline, list) or not all(map(_are_numbers, outline)):
        return f"has a segmentation that is not a list of polygons. {_POLYGON_FORMAT}"
    elif all(len(part) < 6 for part in outline):
        return f"has no polygon of three points or more. {_POLYGON_FORMAT}"
    elif any(len(part) % 2 for part in outline if len(part) >= 6):
        return f"has a polygon with an odd count of numbers. {_POLYGON_FORMAT}"
    return None


def _misplacement(annotation: dict, image: dict, with_masks: bool) -> str | None:
    x, y, width, height = annotation["bbox"]
    if not (inside := _area_inside(annotation["bbox"], image)):
        return "cover no part of their image, and are left out"
    if min(width, height) < 1:
        return "are under a pixel wide, and training skips them"
    if annotation.get("iscrowd") or min(width, height) < 8:  # a pixel of rounding is too much of these
        return None
    if inside < 0.8 * width * height:
        return "reach far past the image's edge"
    if with_masks and isinstance(outline := annotation["segmentation"], list):
        parts = [part for part in outline if len(part) >= 6]  # the others are dropped
        xs, ys = ([value for part in parts for value in part[axis::2]] for axis in (0, 1))
        extent = min(xs), min(ys), max(xs), max(ys)
        larger = max(width * height, _overlap(extent, extent))
        if _overlap(extent, (x, y, x + width, y + height)) < larger * 2 / 3:
            return "have a box that does not fit their polygon"
    return None


def _area_inside(box: list[float], image: dict) -> float:
    x, y, width, height = box
    return _overlap((x, y, x + width, y + height), (0, 0, image["width"], image["height"]))


def _overlap(first: tuple[float, ...], second: tuple[float, ...]) -> float:
    """The area that two boxes, given by their corners, have in common."""
    sides = (min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis]) for axis in (0, 1))
    return math.prod(max(0, side) for side in sides)

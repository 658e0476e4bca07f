"""Datasets that name a mistake where the stock ones would drop a class or fail somewhere else."""

import difflib
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import mmdet.registry
import mmseg.registry
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.datasets.transforms import LoadAnnotations as LoadInstances
from mmengine.fileio import exists, get_local_path
from mmseg.datasets import BaseSegDataset
from mmseg.datasets.transforms import LoadAnnotations as LoadMask
from PIL import ExifTags, Image

from lisa_models.errors import InputError

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")  # lossless, so that labels survive


@mmdet.registry.DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """`CocoDataset`, with its class names, images and masks checked against the annotation file."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        palette, count = self._metainfo["palette"], len(self._metainfo["classes"])
        # Drawing needs a colour for each class, and COCO has 80.
        if isinstance(palette, list) and len(palette) < count:
            self._metainfo["palette"] = list(islice(cycle(palette), count))

    def load_data_list(self) -> list[dict]:
        if not exists(self.ann_file, backend_args=self.backend_args):
            raise InputError(
                f"the annotation file {self.ann_file} does not exist. Check data_root and ann_file"
            )
        records = super().load_data_list()
        self._check_files(records)
        return records

    def COCOAPI(self, path: str) -> COCO:
        """mmdet opens the annotation file through this name, and keeps it only while parsing."""
        try:
            coco = COCO(path)
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            raise InputError(
                f"{self.ann_file} is not JSON in COCO's format ({type(error).__name__}: {error})"
            ) from None
        self._check_fields(coco.dataset)
        self._check_classes([category["name"] for category in coco.dataset["categories"]])
        return coco

    def _check_fields(self, content: dict) -> None:
        required = {
            "images": {"file_name", "width", "height"},
            "categories": {"name"},
            # Without `iscrowd`, the first validation fails, an epoch into the run.
            "annotations": {"bbox", "area", "iscrowd"} if self.test_mode else {"bbox", "area"},
        }
        for kind, fields in required.items():
            if kind != "annotations" and not content.get(kind):  # a test set may have no annotations
                raise InputError(f"{self.ann_file} lists no {kind}")
            for entry in content.get(kind, []):
                if missing := sorted(fields - entry.keys()):
                    raise InputError(
                        f"in {self.ann_file}, the entry of {kind!r} with id {entry['id']} lacks {missing}. "
                        "COCO's format needs them"
                    )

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
            raise InputError(
                f"mmdet numbers classes in the order of {self.ann_file}, so predictions would get the wrong "
                f"names. List the classes as {in_file_order}"
            )

    def _check_files(self, records: list[dict]) -> None:
        for record in records[:: len(records) // 1000 + 1]:  # a sample: each look may be a network call
            if not exists(record["img_path"], backend_args=self.backend_args):
                raise InputError(
                    f"{self.ann_file} lists {record['img_path']}, which does not exist. Check data_prefix"
                )
            self._check_size(record)
        instances = [(record, instance) for record in records for instance in record["instances"]]
        if not self.test_mode and not instances:
            raise InputError(f"{self.ann_file} annotates no object of the classes {self.metainfo['classes']}")
        if any(isinstance(step, LoadInstances) and step.with_mask for step in self.pipeline.transforms):
            for record, instance in instances:
                if "mask" not in instance:
                    raise InputError(
                        f"an object in {record['img_path']} has no segmentation in {self.ann_file}. "
                        "Add one, or train on boxes alone, with with_mask=False and no mask head"
                    )

    def _check_size(self, record: dict) -> None:
        path, listed = record["img_path"], (record["width"], record["height"])
        modes = {getattr(step, "color_type", None) for step in self.pipeline.transforms}
        as_stored = modes & {"unchanged", "color_ignore_orientation", "grayscale_ignore_orientation"}
        try:
            with get_local_path(path, self.backend_args) as local, Image.open(local) as picture:
                size = picture.size if as_stored else _upright_size(picture)
        except OSError as error:
            raise InputError(f"cannot read {path}, which {self.ann_file} lists: {error}") from None
        if size != listed:
            raise InputError(
                f"{path} loads as {size}, and {self.ann_file} gives its size as {listed}, so its objects "
                "would be misplaced. Correct the annotations, or the image's size or EXIF rotation"
            )


@mmseg.registry.DATASETS.register_module()
class MaskFolderDataset(BaseSegDataset):
    """A folder of images and a folder of masks, paired by name. Their extensions may vary."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        steps = self.pipeline.transforms
        for index, step in enumerate(steps):
            if isinstance(step, LoadMask):
                steps.insert(index + 1, _keep_one_channel)

    def load_data_list(self) -> list[dict]:
        images = _pictures(Path(self.data_prefix["img_path"]), _IMAGE_SUFFIXES)
        masks = _pictures(Path(self.data_prefix["seg_map_path"]), _MASK_SUFFIXES)
        records = []
        for name, image in images.items():
            if name not in masks:
                raise InputError(
                    f"{image} has no mask. Add {Path(self.data_prefix['seg_map_path'], name)}.png"
                )
            with Image.open(image) as picture, Image.open(masks[name]) as mask:
                size = _upright_size(picture)
                if size != mask.size:
                    raise InputError(
                        f"{image} is {size} and its mask {masks[name]} is {mask.size}. Resize one"
                    )
            records.append(
                {
                    "img_path": str(image),
                    "seg_map_path": str(masks[name]),
                    "label_map": self.label_map,
                    "reduce_zero_label": self.reduce_zero_label,
                    "seg_fields": [],
                    "grey_channels_allowed": True,
                }
            )
        return records


def _upright_size(picture: Image.Image) -> tuple[int, int]:
    """OpenCV turns a photograph upright as it loads it."""
    sideways = "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (picture.height, picture.width) if sideways else picture.size


def _keep_one_channel(sample: dict) -> dict:
    """Editors often save a grey mask as RGB or RGBA."""
    if sample["gt_seg_map"].ndim == 3:
        sample["gt_seg_map"] = sample["gt_seg_map"][..., 0].copy()
    return sample


def _pictures(folder: Path, suffixes: tuple[str, ...]) -> dict[Path, Path]:
    """Each picture under `folder`, by its relative path without the extension."""
    if not folder.is_dir():
        raise InputError(f"the folder {folder} does not exist. Check data_root and data_prefix")
    found: dict[Path, Path] = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.suffix.lower() not in suffixes or any(part.startswith(".") for part in name.parts):
            continue
        if found.setdefault(name.with_suffix(""), path) != path:
            raise InputError(f"{found[name.with_suffix('')]} and {path} share a name. Remove or rename one")
    if not found:
        raise InputError(f"{folder} holds no {', '.join(suffixes)} file")
    return found

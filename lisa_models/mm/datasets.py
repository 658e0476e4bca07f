"""Datasets that name a mistake where the stock ones would drop a class or fail somewhere else."""

import difflib
from collections import Counter
from pathlib import Path
from typing import Any

import mmdet.registry
import mmseg.registry
import numpy as np
from mmcv.transforms import TestTimeAug
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.datasets.transforms import LoadAnnotations as LoadInstances
from mmengine.fileio import exists, get_local_path
from mmseg.datasets import BaseSegDataset
from mmseg.datasets.transforms import LoadAnnotations as LoadMask

from lisa_models.errors import InputError
from lisa_models.mm.coco_annotations import check_entries, check_objects, put_right
from lisa_models.mm.colours import distinct_colours
from lisa_models.mm.masks import IGNORED, check_classes, read_mask
from lisa_models.mm.pictures import MOST_CHECKED, upright_size
from lisa_models.mm.survey import warn
from lisa_models.pictures.finding import find_images
from lisa_models.pictures.opening import open_image, orientation

_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")  # lossless, so that labels survive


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
        check_entries(coco.dataset, self.ann_file, scored=self.test_mode)
        self._check_classes([category["name"] for category in coco.dataset["categories"]])
        steps = self.pipeline.transforms
        with_masks = any(isinstance(step, LoadInstances) and step.with_mask for step in steps)
        check_objects(coco.dataset, self.ann_file, self.metainfo["classes"], with_masks)
        put_right(coco)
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

    def _check_files(self, records: list[dict]) -> None:
        step = (len(records) - 1) // MOST_CHECKED + 1  # a sample: each look may be a network call
        for record in records[::step]:
            if not exists(record["img_path"], backend_args=self.backend_args):
                raise InputError(
                    f"{self.ann_file} lists {record['img_path']}, which does not exist. Check data_prefix"
                )
            self._check_size(record)
        usable = (not instance["ignore_flag"] for record in records for instance in record["instances"])
        if not self.test_mode and not any(usable):
            raise InputError(
                f"{self.ann_file} annotates no object of the classes {self.metainfo['classes']} that is no "
                "crowd and has a bbox of [x, y, width, height], in pixels"
            )

    def _check_size(self, record: dict) -> None:
        path, listed = record["img_path"], (record["width"], record["height"])
        modes = {getattr(step, "color_type", None) for step in self.pipeline.transforms}
        as_stored = modes & {"unchanged", "color_ignore_orientation", "grayscale_ignore_orientation"}
        with get_local_path(path, self.backend_args) as local:
            size = _header(local)[0] if as_stored else upright_size(local, listed)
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
        self._replace_mask_loader(self.pipeline.transforms)

    def _replace_mask_loader(self, steps: list) -> None:
        for index, step in enumerate(steps):
            if isinstance(step, TestTimeAug):
                for view in step.subroutines:
                    self._replace_mask_loader(view.transforms)
            elif type(step) is LoadMask:
                if step.reduce_zero_label not in (None, self.reduce_zero_label):
                    raise InputError(
                        "LoadAnnotations has another reduce_zero_label than its dataset. Remove it there"
                    )
                steps[index] = _load_mask

    def _update_palette(self) -> list:
        if self._metainfo.get("palette"):
            return super()._update_palette()
        return [list(colour) for colour in distinct_colours(len(self._metainfo.get("classes", ())))]

    def load_data_list(self) -> list[dict]:
        if classes := self._metainfo.get("classes"):
            check_classes(classes, self.reduce_zero_label)
        mask_folder = Path(self.data_prefix["seg_map_path"])
        images, masks = _by_name(Path(self.data_prefix["img_path"])), _by_name(mask_folder, _MASK_SUFFIXES)
        if missing := [name for name in images if name not in masks]:
            raise InputError(f"{images[missing[0]]} has no mask. Add {mask_folder / missing[0]}.png")
        if spare := [mask for name, mask in masks.items() if name not in images]:
            warn(f"{len(spare)} masks, such as {spare[0]}, have no image of their name and are left out")
        sizes = _checked_sizes({image: masks[name] for name, image in images.items()})
        return [
            {
                "img_path": str(image),
                "seg_map_path": str(masks[name]),
                "width": sizes[image][0],
                "height": sizes[image][1],
                "label_map": self.label_map,
                "reduce_zero_label": self.reduce_zero_label,
                "seg_fields": [],
                "read_by_lisa": True,
            }
            for name, image in images.items()
        ]


def _load_mask(sample: dict) -> dict:
    """In place of mmseg's loader, which neither turns a mask nor takes its channels as one."""
    labels = read_mask(sample["seg_map_path"]).labels
    renumbered = np.arange(256, dtype=np.uint8)
    if sample["reduce_zero_label"]:
        renumbered[:IGNORED] = [IGNORED, *range(IGNORED - 1)]
    if label_map := sample.get("label_map"):
        renumbered[:] = [label_map.get(label, label) for label in renumbered.tolist()]
    sample["gt_seg_map"] = renumbered[labels]
    sample["seg_fields"].append("gt_seg_map")
    return sample


def _checked_sizes(pairs: dict[Path, Path]) -> dict[Path, tuple[int, int]]:
    """Each image's size, which must be its mask's."""
    sizes, unproven = {}, []
    for image, mask in pairs.items():
        size = sizes[image] = upright_size(image)
        if (mask_size := upright_size(mask, size)) != size and upright_size(image, mask_size) != mask_size:
            remedy = "Resize one"
            if mask_size == size[::-1]:
                remedy = "Turn the mask to fit the image as a viewer shows it"
            raise InputError(f"{image} is {size} and its mask {mask} is {mask_size}. {remedy}")
        turn = _header(image)[1]
        # Only a quarter turn of an oblong shows by its size which way up the mask was drawn.
        if turn > 1 and (turn < 5 or size[0] == size[1]) and _header(mask)[1] == 1:
            unproven.append(image)
    if unproven:
        warn(
            f"{len(unproven)} images, such as {unproven[0]}, have an EXIF orientation and their masks have "
            "none, so the masks are taken to fit the images as a viewer shows them. If they were drawn on "
            "the stored pixels, give each mask its image's orientation"
        )
    return sizes


def _header(path: str | Path) -> tuple[tuple[int, int], int]:
    """The size as stored, and the orientation."""
    with open_image(path) as stored:
        return stored.size, orientation(stored, from_header=True)


def _by_name(folder: Path, suffixes: tuple[str, ...] | None = None) -> dict[Path, Path]:
    """Each picture under `folder`, by its relative path without the extension."""
    if not folder.is_dir():
        raise InputError(f"the folder {folder} does not exist. Check data_root and data_prefix")
    found: dict[Path, Path] = {}
    for path in sorted(find_images(folder, warn, suffixes) if suffixes else find_images(folder, warn)):
        name = path.relative_to(folder).with_suffix("")
        if found.setdefault(name, path) != path:
            raise InputError(f"{found[name]} and {path} share a name. Remove or rename one")
    if not found:
        raise InputError(f"{folder} holds no {', '.join(suffixes or ['image'])} file")
    return found

"""Folders of masks: reading their labels, and finding those that would be lost or would crash a run."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import mmseg.registry
import numpy as np
from mmcv.transforms import TestTimeAug
from mmengine.dataset import BaseDataset
from mmseg.datasets import BaseSegDataset
from mmseg.datasets.transforms import LoadAnnotations as LoadMask

from lisa_models.errors import InputError
from lisa_models.mm.drawing import distinct_colours
from lisa_models.mm.pictures import records_of, stored_header, survey, upright_size, warn
from lisa_models.pictures.finding import find_images
from lisa_models.pictures.opening import open_image, orientation, page_count, raster_of, upright

IGNORED = 255

_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")  # lossless, so that labels survive


@mmseg.registry.DATASETS.register_module()
class MaskFolderDataset(BaseSegDataset):
    """A folder of images and a folder of masks, paired by name. Their extensions may vary.

    Args:
        upright_masks: a mask without an EXIF orientation fits its image as a viewer shows it. By default
            it is refused where the image is turned and their sizes cannot tell.
    """

    def __init__(self, upright_masks: bool = False, **options: Any) -> None:
        self.upright_masks = upright_masks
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
        sizes = {image: self._checked_size(image, masks[name]) for name, image in images.items()}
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

    def _checked_size(self, image: Path, mask: Path) -> tuple[int, int]:
        size, turn = upright_size(image), stored_header(image)[1]
        if (mask_size := upright_size(mask, size)) != size and upright_size(image, mask_size) != mask_size:
            is_across = mask_size == size[::-1]
            remedy = "Turn the mask to fit the image as a viewer shows it" if is_across else "Resize one"
            raise InputError(f"{image} is {size} and its mask {mask} is {mask_size}. {remedy}")
        # Only a quarter turn of an oblong shows by its size which way up the mask was drawn.
        is_unclear = turn > 1 and (turn < 5 or size[0] == size[1])
        if is_unclear and not self.upright_masks and stored_header(mask)[1] == 1:
            raise InputError(
                f"{image} is turned by its EXIF orientation and {mask} has none, so the mask may be the "
                "wrong way up. If masks were drawn on the images as a viewer shows them, add "
                "upright_masks=True to the config's dataset. If not, give each mask its image's orientation"
            )
        return size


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


class Mask(NamedTuple):
    labels: np.ndarray  # upright, (H, W)
    palette: list[int] | None
    unlike_mmseg: str | None  # what mmseg's own loader would get wrong
    pages: int


def read_mask(path: str | Path) -> Mask:
    with open_image(path) as stored:
        if raster := raster_of(stored):
            values = raster.values[..., 0] if raster.values.shape[-1] == 1 else raster.values
            palette = None if raster.palette is None else raster.palette.ravel().tolist()
        else:
            values = np.asarray(upright(stored))
            palette = stored.getpalette() if stored.mode in ("P", "PA") else None
        unlike_mmseg = "has an EXIF orientation" if orientation(stored) > 1 else None
        pages = page_count(stored)
    if raster and raster.inverted and not raster.is_deep:  # as tifffile writes booleans
        unlike_mmseg = "is a TIFF with white as zero"
    elif raster and (raster.alpha is not None or raster.skips_alpha):
        unlike_mmseg = "has several channels"
    if values.ndim == 3:  # editors often save a grey mask as RGB or RGBA
        colours = values[..., : 3 if raster or values.shape[-1] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise InputError(
                f"{path} is a colour image. Save it with one channel, holding each pixel's label"
            )
        values, unlike_mmseg = values[..., 0], "has several channels"
    if values.dtype != np.uint8:  # mmseg's transforms take 8 bits, and its cast would turn 299 into 43
        if (stray := values[~np.isin(values, np.arange(256))]).size:
            raise InputError(
                f"{path} holds the label {stray[0]}, and a label is a whole number from 0 to 254, "
                "or 255 for pixels to ignore. Correct the mask"
            )
        values = (values != 0 if values.dtype == bool else values).astype(np.uint8)
    return Mask(values, palette, unlike_mmseg, pages)


def check_classes(classes: Any, reduce_zero_label: bool) -> None:
    if isinstance(classes, str):
        raise InputError(f"classes must be a list of names, such as {['background', classes]}")
    if len(classes) == 1:
        raise InputError(
            "with one class, every pixel is right whatever the model says. Name the background too, "
            f"with classes = {['background', *classes]} and reduce_zero_label = False"
        )
    if len(classes) > (most := IGNORED - reduce_zero_label):
        raise InputError(
            f"there are {len(classes)} classes, and mmseg keeps labels in 8 bits, with 255 for pixels to "
            f"ignore. Merge or leave out classes until there are at most {most}"
        )


class _Contents(NamedTuple):
    path: str
    labels: set[int]
    colours: dict[int, tuple[int, ...]]  # of the labels, in a palette
    pages: int


def checked_labels(dataset: BaseDataset, allow_0_255: bool = False) -> set[int]:
    """Every value in the dataset's masks. `allow_0_255` passes a mask of background and ignored pixels."""
    classes = dataset.metainfo["classes"]
    check_classes(classes, dataset.get_data_info(0)["reduce_zero_label"])
    masks = survey(records_of(dataset), functools.partial(_contents, classes), "masks")
    labels = set().union(*(mask.labels for mask in masks))
    if labels == {0, IGNORED} or labels == {IGNORED}:
        raise InputError(
            f"the masks, such as {masks[0].path}, hold only the values "
            f"{sorted(labels)}, and 255 means 'ignore this pixel'. Code the foreground as 1"
        )
    if not allow_0_255 and (suspects := [mask.path for mask in masks if mask.labels == {0, IGNORED}]):
        raise InputError(
            f"{len(suspects)} of {len(masks)} masks, such as {suspects[0]}, hold only 0 and 255, and 255 "
            "means 'ignore this pixel'. If it is their foreground, code it as 1. If those pixels are to be "
            "ignored, tell InputCheckHook so, with --cfg-options custom_hooks.0.allow_0_255=True"
        )
    if stacks := [mask.path for mask in masks if mask.pages > 1]:
        raise InputError(
            f"{len(stacks)} of {len(masks)} masks, such as {stacks[0]}, hold several pages. "
            "Save each as one page that holds each pixel's label"
        )
    _refuse_mixed_palettes(masks)
    return labels


def _contents(classes: list[str], record: dict) -> _Contents:
    path = record["seg_map_path"]
    mask = read_mask(path)
    if mask.unlike_mmseg and not record.get("read_by_lisa"):
        raise InputError(
            f"{path} {mask.unlike_mmseg}, which mmseg would misread. Save it as an upright PNG, with one "
            "channel holding each pixel's label, or use MaskFolderDataset"
        )
    labels = set(np.flatnonzero(np.bincount(mask.labels.ravel())).tolist())
    shift = int(record["reduce_zero_label"])
    highest = len(record.get("label_map") or classes) - 1 + shift
    if stray := sorted(label for label in labels - {IGNORED} if label > highest):
        remedy = "Correct the mask or the list of classes"
        if stray == [highest + 1] and not shift:
            remedy = (
                "If 0 is the background, put 'background' first in classes. "
                "If it marks pixels that nobody labelled, set reduce_zero_label=True"
            )
        raise InputError(
            f"{path} holds the label {stray[0]}, and the {len(classes)} classes have the labels {shift} to "
            f"{highest}, with 255 for pixels to ignore. {remedy}"
        )
    palette = mask.palette or []
    colours = {label: tuple(palette[3 * label : 3 * label + 3]) for label in labels if palette}
    # A PNG optimiser turns grey labels into a palette, and numbers its entries as it likes.
    greys = {label: colour[0] for label, colour in colours.items() if len(set(colour)) == 1}
    if greys.keys() == labels and all(grey <= highest or grey == IGNORED for grey in greys.values()):
        moved = [label for label, grey in greys.items() if grey not in (label, 0, IGNORED)]
        if moved:
            raise InputError(
                f"{path} has a palette that shows the label {moved[0]} as the grey {greys[moved[0]]}. "
                "If the greys are the labels, save it in Pillow's mode L. If not, give it other colours"
            )
    return _Contents(path, labels, colours, mask.pages)


def _refuse_mixed_palettes(masks: list[_Contents]) -> None:
    """Quantising each colour mask by itself gives one class another number in each."""
    first: dict[int, _Contents] = {}
    for mask in masks:
        for label, colour in mask.colours.items():
            if (other := first.setdefault(label, mask)).colours[label] != colour:
                raise InputError(
                    f"the label {label} has the colour {other.colours[label]} in {other.path} and {colour} "
                    f"in {mask.path}. If the colours are the classes, save all masks with one palette. "
                    "If the labels are, save them without any, as Image.fromarray(np.asarray(mask)) does"
                )


def check_training_labels(dataset: BaseDataset, labels: set[int]) -> None:
    classes, record = dataset.metainfo["classes"], dataset.get_data_info(0)
    if record.get("label_map"):  # a subset of a known dataset, renumbered as it loads
        return
    shift = int(record["reduce_zero_label"])
    if shift and labels - {IGNORED} == set(range(len(classes))):
        raise InputError(
            f"the masks number the {len(classes)} classes from 0, but reduce_zero_label=True ignores 0 and "
            f"would leave {classes[-1]!r} without a pixel. Set reduce_zero_label=False"
        )
    unseen = [name for label, name in enumerate(classes, shift) if label not in labels]
    if len(classes) - len(unseen) < 2:
        raise InputError(
            f"the training masks, such as {record['seg_map_path']}, hold only the values {sorted(labels)}, "
            "so there are no two classes to tell apart. Put each pixel's label in the mask's first channel"
            + (", and set reduce_zero_label=False if 0 is a class" if shift else "")
        )
    if unseen:
        names = ", ".join(map(str, unseen[:5])) + (", ..." if len(unseen) > 5 else "")
        warn(f"No training mask shows {len(unseen)} of the classes: {names}")

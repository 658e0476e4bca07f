"""Reading a mask's labels, and finding those that would be lost or would crash a run."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine.dataset import BaseDataset

from lisa_models.errors import InputError
from lisa_models.mm.survey import survey, warn
from lisa_models.pictures.decoding import raster_of
from lisa_models.pictures.opening import open_image, orientation, page_count, upright

IGNORED = 255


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
    masks = survey(dataset, range(len(dataset)), functools.partial(_contents, classes), "masks")
    labels = set().union(*(mask.labels for mask in masks))
    if labels == {0, IGNORED} or labels == {IGNORED}:
        raise InputError(
            f"the masks, such as {masks[0].path}, hold only the values "
            f"{sorted(labels)}, and 255 means 'ignore this pixel'. Code the foreground as 1"
        )
    if not allow_0_255 and (suspects := [mask.path for mask in masks if mask.labels == {0, IGNORED}]):
        raise InputError(
            f"{len(suspects)} of {len(dataset)} masks, such as {suspects[0]}, hold only 0 and 255, and 255 "
            "means 'ignore this pixel'. If it is their foreground, code it as 1. If those pixels are to be "
            "ignored, tell InputCheckHook so, with --cfg-options custom_hooks.0.allow_0_255=True"
        )
    if stacks := [mask.path for mask in masks if mask.pages > 1]:
        raise InputError(
            f"{len(stacks)} of {len(dataset)} masks, such as {stacks[0]}, hold several pages. "
            "Save each as one page that holds each pixel's label"
        )
    _refuse_mixed_palettes(masks)
    return labels


def _contents(classes: list[str], record: dict) -> _Contents:
    path = record["seg_map_path"]
    try:
        mask = read_mask(path)
    except InputError as error:
        raise InputError(str(error).replace("cannot read", "cannot read the mask", 1)) from None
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

"""Reading every mask of a dataset, to find labels that would be lost or would crash a run."""

import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.logging import print_log
from PIL import Image

from lisa_models.errors import InputError

IGNORED = 255


def checked_labels(dataset: Any) -> set[int]:
    """Every value in the dataset's masks. Each rank reads a share of them, and all ranks raise together."""
    rank, ranks = get_dist_info()
    print_log(f"Checking the labels in {len(dataset)} masks", logger="current")
    records = [dataset.get_data_info(index) for index in range(rank, len(dataset), ranks)]
    class_count = len(dataset.metainfo["classes"])
    labels: set[int] = set()
    faults, maybe_0_255 = [], []
    pool = ThreadPoolExecutor()
    try:
        for record, found in zip(records, pool.map(_mask_labels, records, repeat(class_count)), strict=True):
            labels |= found
            if found == {0, IGNORED}:
                maybe_0_255.append(record["seg_map_path"])
    except InputError as error:
        faults.append(str(error))
    finally:
        pool.shutdown(cancel_futures=True)
    for their_labels, their_faults in all_gather_object((labels, faults)):
        if their_faults:
            raise InputError(their_faults[0])
        labels |= their_labels
    if labels == {0, IGNORED} or labels == {IGNORED}:
        raise InputError(
            f"the masks, such as {dataset.get_data_info(0)['seg_map_path']}, hold only the values "
            f"{sorted(labels)}, and 255 means 'ignore this pixel'. Code the foreground as 1"
        )
    if suspects := [path for share in all_gather_object(maybe_0_255) for path in share]:
        print_log(
            f"{len(suspects)} of {len(dataset)} masks, such as {suspects[0]}, hold only 0 and 255, and 255 "
            "means 'ignore this pixel'. If it is their foreground, code it as 1",
            "current",
            logging.WARNING,
        )
    return labels


def _mask_labels(record: dict, class_count: int) -> set[int]:
    path = record["seg_map_path"]
    try:
        with Image.open(path) as image:
            mask = np.asarray(image)
    except OSError as error:
        raise InputError(f"cannot read the mask {path} of {record['img_path']}: {error}") from error
    if mask.ndim == 3:
        colours = mask[..., : 3 if mask.shape[-1] > 2 else 1]
        if not record.get("grey_channels_allowed") or (colours != colours[..., :1]).any():
            raise InputError(
                f"{path} is a colour image. Save it with one channel, holding each pixel's label"
            )
        mask = mask[..., 0]
    labels = set(
        map(int, np.flatnonzero(np.bincount(mask.ravel())) if mask.dtype == np.uint8 else np.unique(mask))
    )
    shift = int(record["reduce_zero_label"])
    highest = len(record.get("label_map") or range(class_count)) - 1 + shift
    if stray := sorted(label for label in labels - {IGNORED} if not 0 <= label <= highest):
        hint = (
            " If 0 means unlabelled, set reduce_zero_label=True."
            if stray == [highest + 1] and not shift
            else ""
        )
        raise InputError(
            f"{path} holds the label {stray[0]}, and the {class_count} classes have the labels {shift} to "
            f"{highest}, with 255 for pixels to ignore.{hint} Correct the mask or the list of classes"
        )
    return labels


def check_training_labels(dataset: Any, labels: set[int]) -> None:
    classes, record = dataset.metainfo["classes"], dataset.get_data_info(0)
    if record.get("label_map"):  # a subset of a known dataset, renumbered as it loads
        return
    shift = int(record["reduce_zero_label"])
    if shift and labels - {IGNORED} == set(range(len(classes))):
        raise InputError(
            f"the masks number the {len(classes)} classes from 0, but reduce_zero_label=True ignores 0 and "
            f"would leave {classes[-1]!r} without a pixel. Set reduce_zero_label=False"
        )
    if unseen := [name for label, name in enumerate(classes, shift) if label not in labels]:
        names = ", ".join(unseen[:5]) + (", ..." if len(unseen) > 5 else "")
        print_log(f"No training mask shows {len(unseen)} of the classes: {names}", "current", logging.WARNING)

"""A hook that compares the data, the model and the checkpoint before the first step."""

import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, Runner
from mmseg.models import BaseSegmentor
from PIL import Image
from torch import nn

from lisa_models.errors import InputError
from lisa_models.mm.backbone import CHECKPOINT_SETTING

IGNORED = 255


@HOOKS.register_module()
class InputCheckHook(Hook):
    """Stops a run that would crash later, or train and quietly learn the wrong thing."""

    def before_train(self, runner: Runner) -> None:
        model, training = _bare_model(runner), runner.train_dataloader.dataset
        _check_class_count(model, training)
        _warn_of_other_statistics(model)
        if isinstance(model, BaseSegmentor):
            _check_training_labels(training, _checked_labels(training))
            if runner.val_loop is not None:
                _checked_labels(runner.val_dataloader.dataset)

    def before_test(self, runner: Runner) -> None:
        _check_class_count(_bare_model(runner), runner.test_dataloader.dataset)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """mmengine only warns when a checkpoint does not fit, and goes on with partly random weights."""
        saved = _backbone_shapes(checkpoint.get("state_dict", checkpoint))
        wanted = _backbone_shapes(_bare_model(runner).state_dict())
        found = sum(saved.get(key) == shape for key, shape in wanted.items())
        if 2 * found < len(wanted):
            raise InputError(
                f"the checkpoint fits {found} of the backbone's {len(wanted)} tensors, so it belongs to "
                f"another config. A classifier's weights go in {CHECKPOINT_SETTING}"
            )
        # Only training builds its loop before it loads. A new run may start from another attention.
        if isinstance(runner._train_loop, BaseLoop) and not runner._resume:
            faults = {"lacks": _blocks(wanted) - _blocks(saved)}
        else:
            faults = {
                "lacks": wanted.keys() - saved,
                "also holds": saved.keys() - wanted,
                "has another shape for": {key for key in wanted.keys() & saved if saved[key] != wanted[key]},
            }
        for fault, names in faults.items():
            if names:
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise InputError(
                    f"the checkpoint is of another backbone: it {fault} {min(names)}{others}. "
                    "Give model.backbone the options that it was trained with"
                )


def _backbone_shapes(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    bare = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    return {key: tuple(tensor.shape) for key, tensor in bare.items() if key.startswith("backbone.")}


def _blocks(keys: Iterable[str]) -> set[str]:
    return {found[0] for key in keys if (found := re.match(r".+\.blocks\.\d+", key))}


def _bare_model(runner: Runner) -> nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _check_class_count(model: nn.Module, dataset: Any) -> None:
    classes = dataset.metainfo.get("classes")
    if not classes:
        return
    for name, head in model.named_modules():
        count = getattr(head, "num_classes", None) if name.endswith("_head") else None
        if count not in (None, len(classes)) and not name.endswith("rpn_head"):
            raise InputError(
                f"model.{name}.num_classes is {count}, and the dataset has {len(classes)} classes. "
                "Make them agree"
            )


def _warn_of_other_statistics(model: Any) -> None:
    saved = getattr(getattr(model, "backbone", None), "folder_settings", {})
    for name in ("mean", "std"):
        used = getattr(model.data_preprocessor, name, None)
        wanted = [round(255 * value, 3) for value in saved.get(name, ())]
        if wanted and used is not None and not np.allclose(used.flatten().tolist(), wanted, atol=1):
            print_log(
                f"The backbone was trained with another {name}. Set model.data_preprocessor.{name}={wanted}",
                logger="current",
                level=logging.WARNING,
            )


def _checked_labels(dataset: Any) -> set[int]:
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


def _check_training_labels(dataset: Any, labels: set[int]) -> None:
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

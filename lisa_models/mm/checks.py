"""A hook that compares the data, the model and the checkpoint before the first step."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, Runner
from mmseg.models import BaseSegmentor
from torch import nn

from lisa_models.errors import InputError
from lisa_models.mm.backbone import CHECKPOINT_SETTING
from lisa_models.mm.masks import check_training_labels, checked_labels
from lisa_models.mm.pictures import check_pictures
from lisa_models.mm.scoring import check_evaluator
from lisa_models.mm.strides import check_strides
from lisa_models.mm.survey import warn


@HOOKS.register_module()
class InputCheckHook(Hook):
    """Stops a run that would crash later, or train and quietly learn the wrong thing."""

    def before_train(self, runner: Runner) -> None:
        model, training = _bare_model(runner), runner.train_dataloader.dataset
        _check_class_count(model, training)
        check_strides(model)
        _warn_of_other_statistics(model)
        if isinstance(model, BaseSegmentor):
            check_training_labels(training, checked_labels(training))
        check_pictures(training, training=True)
        if runner.val_loop is not None:
            _check_scored_data(model, runner.val_dataloader.dataset, runner.val_evaluator)

    def before_test(self, runner: Runner) -> None:
        _check_scored_data(_bare_model(runner), runner.test_dataloader.dataset, runner.test_evaluator)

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


def _check_scored_data(model: nn.Module, dataset: BaseDataset, evaluator: Any) -> None:
    _check_class_count(model, dataset)
    check_evaluator(evaluator, dataset, model)
    if isinstance(model, BaseSegmentor) and "seg_map_path" in dataset.get_data_info(0):
        checked_labels(dataset)
    check_pictures(dataset, training=False)


def _backbone_shapes(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    bare = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    return {key: tuple(tensor.shape) for key, tensor in bare.items() if key.startswith("backbone.")}


def _blocks(keys: Iterable[str]) -> set[str]:
    return {found[0] for key in keys if (found := re.match(r".+\.blocks\.\d+", key))}


def _bare_model(runner: Runner) -> nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _check_class_count(model: nn.Module, dataset: BaseDataset) -> None:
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
            warn(f"The backbone was trained with another {name}. Set model.data_preprocessor.{name}={wanted}")

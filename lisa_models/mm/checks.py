"""A hook that compares the data, the model and the checkpoint before the first step."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, Runner
from mmseg.models import BaseSegmentor
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from lisa_models.errors import InputError
from lisa_models.mm.backbone import CHECKPOINT_SETTING, LiSABackbone
from lisa_models.mm.masks import check_training_labels, checked_labels
from lisa_models.mm.pictures import check_pictures
from lisa_models.mm.scoring import check_evaluator, rehearse_validation
from lisa_models.mm.strides import check_strides, check_widths
from lisa_models.mm.survey import warn
from lisa_models.storage.mm_runs import read_settings


@HOOKS.register_module()
class InputCheckHook(Hook):
    """Stops a run that would crash later, or train and quietly learn the wrong thing.

    Args:
        allow_0_255: pass masks that hold only 0 and 255, as background and ignored pixels. They are
            refused by default, because editors save a foreground as 255.
    """

    def __init__(self, allow_0_255: bool = False) -> None:
        self.allow_0_255 = allow_0_255

    def before_train(self, runner: Runner) -> None:
        model, training = _bare_model(runner), runner.train_dataloader.dataset
        _check_class_count(model, training)
        check_widths(model)
        check_strides(model)
        _check_statistics(model, is_new_run=not (runner._resume or runner._load_from))
        if isinstance(model, BaseSegmentor):
            check_training_labels(training, checked_labels(training, self.allow_0_255))
        check_pictures(training)
        if runner.val_loop is not None:
            self._check_scored_data(model, runner.val_dataloader.dataset, runner.val_evaluator)
            rehearse_validation(model, runner.val_dataloader, runner.val_evaluator)

    def before_test(self, runner: Runner) -> None:
        self._check_scored_data(_bare_model(runner), runner.test_dataloader.dataset, runner.test_evaluator)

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
            _check_options(_bare_model(runner), checkpoint)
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

    def _check_scored_data(self, model: nn.Module, dataset: BaseDataset, evaluator: Any) -> None:
        _check_class_count(model, dataset)
        check_evaluator(evaluator, dataset, model)
        if isinstance(model, BaseSegmentor) and "seg_map_path" in dataset.get_data_info(0):
            checked_labels(dataset, self.allow_0_255)
        check_pictures(dataset)


def _check_options(model: nn.Module, checkpoint: dict) -> None:
    """Options such as `focus_power` leave no trace in the tensors, and may have come from a model folder."""
    try:
        trained = read_settings(checkpoint.get("meta", {}).get("cfg", ""), ["model"])["model"]["backbone"]
    except (KeyError, ValueError):  # bare weights, or a config that holds code
        return
    backbone = getattr(model, "backbone", None)
    if isinstance(backbone, LiSABackbone) and (forgotten := backbone.forgotten_options(trained)):
        raise InputError(
            f"the checkpoint's backbone was trained with {', '.join(forgotten)}, which this config "
            "leaves out. Use the config that training left in the work directory"
        )


def _backbone_shapes(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    bare = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    return {key: tuple(tensor.shape) for key, tensor in bare.items() if key.startswith("backbone.")}


def _blocks(keys: Iterable[str]) -> set[str]:
    return {found[0] for key in keys if (found := re.match(r".+\.blocks\.\d+", key))}


def _bare_model(runner: Runner) -> nn.Module:
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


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


def _check_statistics(model: Any, is_new_run: bool) -> None:
    """Every base config has ImageNet's, so only other values can be the user's own choice."""
    saved = getattr(getattr(model, "backbone", None), "folder_settings", {})
    settings, is_chosen = [], False
    for name, default in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
        if (used := getattr(model.data_preprocessor, name, None)) is None:
            return
        used, wanted = used.flatten().tolist(), [round(255 * value, 3) for value in saved.get(name, ())]
        is_chosen |= not np.allclose(used, np.multiply(default, 255), atol=0.01)
        if wanted and not np.allclose(used, wanted, atol=1):
            settings.append(f"model.data_preprocessor.{name}={wanted}")
    if settings:
        message = f"The backbone was trained with other pixel statistics. Set {' and '.join(settings)}"
        if is_new_run and not is_chosen:
            raise InputError(message)
        warn(message)

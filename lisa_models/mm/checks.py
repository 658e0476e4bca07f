"""A hook that compares the data, the model and the checkpoint before the first step."""

import copy
import io
import re
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import CocoMetric
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.logging import MMLogger, print_log
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, Runner
from mmseg.evaluation import IoUMetric
from mmseg.models import BaseSegmentor
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.utils.data import DataLoader

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.mm.backbone import CHECKPOINT_SETTING, LiSABackbone, refuse_removed_options
from lisa_models.mm.masks import check_training_labels, checked_labels
from lisa_models.mm.pictures import check_pictures, records_of, survey, warn
from lisa_models.mm.pyramid import CELL_SIDES, SimpleFeaturePyramid
from lisa_models.mm.runs import bare_model
from lisa_models.mm.scoring import TRAINED_ON, check_evaluator, leave_out
from lisa_models.mm.scripts import name_files_apart
from lisa_models.pictures.finding import content_id
from lisa_models.storage.mm_runs import read_settings
from lisa_models.storage.repository import one_line


@HOOKS.register_module()
class InputCheckHook(Hook):
    """Stops a run that would crash later, or train and quietly learn the wrong thing.

    Args:
        allow_0_255: pass masks that hold only 0 and 255, as background and ignored pixels. They are
            refused by default, because editors save a foreground as 255.
        include_trained: score pictures that the model is trained on too, as a benchmark's fixed split asks.
    """

    def __init__(self, allow_0_255: bool = False, include_trained: bool = False) -> None:
        self.allow_0_255, self.include_trained = allow_0_255, include_trained
        self._trained: set[str] = set()  # the content of the pictures of this run, and of those that it loads

    def before_train(self, runner: Runner) -> None:
        model, training = bare_model(runner), runner.train_dataloader.dataset
        _check_class_count(model, training)
        if isinstance(getattr(model, "backbone", None), LiSABackbone):
            _check_widths(model)
            _check_strides(model)
            _check_statistics(model, is_new_run=not (runner._resume or runner._load_from))
        if isinstance(model, BaseSegmentor):
            check_training_labels(training, checked_labels(training, self.allow_0_255))
        check_pictures(training)
        if not self.include_trained:
            self._trained.update(_content_ids(training).values())
        if runner.val_loop is not None:
            self._check_scored_data(model, runner.val_dataloader.dataset, runner.val_evaluator)
            scores = _rehearse_validation(model, runner.val_dataloader, runner.val_evaluator)
            _check_save_best(runner, scores)

    def before_test(self, runner: Runner) -> None:
        self._check_scored_data(bare_model(runner), runner.test_dataloader.dataset, runner.test_evaluator)
        name_files_apart(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"][TRAINED_ON] = sorted(self._trained)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """mmengine only warns when a checkpoint does not fit, and goes on with partly random weights."""
        self._trained.update(checkpoint.get("meta", {}).get(TRAINED_ON, ()))
        saved = _backbone_shapes(checkpoint.get("state_dict", checkpoint))
        wanted = _backbone_shapes(bare_model(runner).state_dict())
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
            _check_options(bare_model(runner), checkpoint)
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
        if self._trained and not self.include_trained:
            trained = {path for path, content in _content_ids(dataset).items() if content in self._trained}
            if trained:
                leave_out(evaluator, dataset, trained)


def _content_ids(dataset: BaseDataset) -> dict[str, str]:
    """By path."""
    paths = [record["img_path"] for record in records_of(dataset)]
    return dict(survey(paths, lambda path: (path, content_id(Path(path))), "for copies"))


def _check_options(model: nn.Module, checkpoint: dict) -> None:
    """Options such as `focus_power` leave no trace in the tensors, and may have come from a model folder."""
    try:
        trained = read_settings(checkpoint.get("meta", {}).get("cfg", ""), ["model"])["model"]["backbone"]
    except (KeyError, ValueError):  # bare weights, or a config that holds code
        return
    if not isinstance(backbone := getattr(model, "backbone", None), LiSABackbone):
        return
    refuse_removed_options(backbone.removed_options - trained.keys())
    if forgotten := backbone.forgotten_options(trained):
        raise InputError(
            f"the checkpoint's backbone was trained with {', '.join(forgotten)}, which this config "
            "leaves out. Use the config that training left in the work directory"
        )


def _backbone_shapes(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    bare = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    return {key: tuple(tensor.shape) for key, tensor in bare.items() if key.startswith("backbone.")}


def _blocks(keys: Iterable[str]) -> set[str]:
    return {found[0] for key in keys if (found := re.match(r".+\.blocks\.\d+", key))}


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
    saved, settings, is_chosen = model.backbone.folder_settings, [], False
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


def _check_widths(model: Any) -> None:
    """A config has them typed in, so they stay behind when `--cfg-options` names another backbone."""
    backbone, name = model.backbone, "neck" if hasattr(model, "neck") else "decode_head"
    part: Any = getattr(model, name, None)
    used = getattr(part, "in_channels", None)
    if not isinstance(used, list | tuple):
        return
    given = [backbone.out_channels[index] for index in getattr(part, "in_index", ())] or backbone.out_channels
    if list(used) != given:
        raise InputError(
            f"model.{name}.in_channels is {list(used)}, and the backbone's maps are {given} wide. Use a "
            "config for this host, or name the model in the first block of template_own-*.py, which fits any"
        )


def _check_strides(model: Any) -> None:
    """mmdet takes a config's strides on trust, and with wrong ones trains on features from elsewhere."""
    if not isinstance(getattr(model, "neck", None), SimpleFeaturePyramid):
        return
    patch = model.backbone.model.feature_info[model.backbone.out_indices[-1]]["reduction"]
    true = [patch * side for side in CELL_SIDES]
    for name, part in model.named_modules():
        if hasattr(part, "prior_generator"):
            used = [stride for stride, _ in part.prior_generator.strides]
        else:
            used = list(getattr(part, "featmap_strides", ()))
        if used != true[: len(used)]:
            raise InputError(
                f"model.{name} has the strides {used}, and a patch of {patch} gives {true[: len(used)]}. "
                "Set those, or name the ViT in the first block of template_pretrained-vit.py, which does"
            )


def _rehearse_validation(model: Any, loader: DataLoader, evaluator: Any) -> list[str]:
    """Score the largest picture now, so that what would end the first validation ends the run at once.

    Returns the names of the scores that it gave.
    """
    dataset: Any = loader.dataset
    records = map(dataset.get_data_info, range(len(dataset)))
    areas = [record.get("height", 0) * record.get("width", 0) for record in records]
    by_area = sorted(range(len(areas)), key=lambda index: -areas[index])
    # With the smallest beside it, since a batch may need pictures of one size.
    size = getattr(loader.batch_sampler, "batch_size", 1)
    indices = by_area[:1] + by_area[:0:-1][: size - 1]
    print_log("Trying a validation step", "current")
    scores, logger = [], MMLogger.get_current_instance()
    logger.disabled = True  # an untrained model's scores would be taken for the first validation's
    try:
        with redirect_stdout(io.StringIO()), torch.no_grad():
            batch = loader.collate_fn([dataset[index] for index in indices])
            outputs = [output.to_dict() for output in model.eval().val_step(batch)]
            for metric in map(copy.copy, getattr(evaluator, "metrics", ())):
                if isinstance(metric, CocoMetric | IoUMetric):  # others may keep state that a copy shares
                    metric.results = []
                    metric.process(batch, outputs)
                    prefix = f"{metric.prefix}/" if metric.prefix else ""
                    scores += [prefix + name for name in metric.compute_metrics(metric.results)]
    except InputError:
        raise
    except Exception as error:  # the toolboxes raise many types
        remedy = "Correct val_dataloader, val_evaluator or model.test_cfg"
        if is_out_of_memory(error):
            remedy = "Test at a smaller size, or through a sliding window"
        elif size > 1:
            remedy += ", or set val_dataloader.batch_size=1"
        path = dataset.get_data_info(indices[0]).get("img_path")
        raise InputError(f"validation would fail on {path} ({one_line(error)}). {remedy}") from error
    finally:
        logger.disabled = False
        model.train()
    return scores


def _check_save_best(runner: Runner, scores: list[str]) -> None:
    metrics: Any = getattr(runner.val_evaluator, "metrics", [None])
    # An untrained detector may find nothing to score, and other metrics are not rehearsed.
    prefixes = tuple(getattr(one, "prefix", None) or "" for one in metrics if type(one) is not IoUMetric)
    for name in (name for hook in runner.hooks for name in getattr(hook, "key_indicators", ())):
        if name not in ("auto", *scores) and not name.startswith(prefixes):
            raise InputError(f"save_best={name!r} is not among the scores. Choose from {scores or prefixes}")

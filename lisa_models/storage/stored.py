"""Weights as they are stored, with whatever their folder says of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from lisa_models.errors import InputError
from lisa_models.storage.folder_config import is_ours, read_model_config
from lisa_models.storage.repository import (
    CONFIG_FILE,
    PICKLED_FILE,
    WEIGHTS_FILE,
    Repository,
    Source,
    read_checkpoint,
    read_seal,
    repository_of,
)
from lisa_models.storage.state_dicts import plain_state_dict
from lisa_models.storage.transformers_format import head_of, is_transformers, read_network


@dataclass(frozen=True)
class Stored:
    label: str
    content: Any
    options: dict[str, Any] = field(default_factory=dict)  # those that it was saved with
    head: dict[str, Any] = field(default_factory=dict)  # from transformers' format; timm brings a folder's
    architecture: str | None = None  # of one of our models
    trained_on: frozenset[str] = frozenset()  # the content ids of the pictures that it has learnt from

    def pass_record_to(self, model: Any) -> None:
        """For a model that has taken these weights, so that its next save knows their pictures too."""
        if self.trained_on:
            model.trained_on = trained_on(model) | self.trained_on

    def refuse_disagreement(self) -> None:
        """Raise unless the weights are exactly those of the model that the config describes."""
        try:
            fault = self.architecture and disagreement(self.architecture, self.options, self.content)
        except (TypeError, ValueError, RuntimeError):
            return  # left for whoever builds it for use; a warm start needs none
        if fault:
            raise InputError(
                f"the weights in {self.label} are not those that its {CONFIG_FILE} describes: {fault}. "
                "Restore both files from the same model. To change a saved model, pass options to load it"
            )


def trained_on(model: Any) -> frozenset[str]:
    """The content ids of the pictures on which `lisa train` has trained the model's weights."""
    return getattr(model, "trained_on", frozenset())


def read_stored(source: Source, cache_dir: str | Path | None = None) -> Stored:
    """`source` is a checkpoint file, a folder in our, timm's or transformers' format, or `hf-hub:NAME`."""
    repository = repository_of(source, cache_dir)
    label = str(repository)
    if not repository.may_hold_files:
        if not Path(label).is_file():
            raise InputError(f"there are no weights at {label}; give a model folder or a checkpoint file")
        content = read_checkpoint(path := Path(label))
        record = read_seal(path) if path.suffix.lower() == ".safetensors" else content  # a run's checkpoint
        return Stored(label, content, trained_on=_ids_in(record))
    config = repository.read_json(CONFIG_FILE)
    if is_transformers(config):
        return read_transformers(repository, config)[1]
    config, content = read_model_config(repository), repository.read_weights()
    seal = read_seal(weights) if (weights := repository.find(WEIGHTS_FILE)) else {}
    _refuse_another_models_weights(repository, config, seal)
    architecture, options, state = config["architecture"], config["model_args"], plain_state_dict(content)
    is_timms_vit = timm.models.is_model_in_modules(architecture, ["vision_transformer", "deit"])
    if "pos_embed" in state and (is_ours(architecture) or is_timms_vit):
        # Its default follows the pooling, which `reset_classifier` may have changed before timm's export.
        options.setdefault("fc_norm", "fc_norm.weight" in state)
        if is_timms_vit and "blocks.0.ls1.gamma" in state:  # some publishers leave it for the caller to pass
            options.setdefault("init_values", 1.0)
        if is_timms_vit and "img_size" not in options and (size := _table_size(state, config)):
            options["img_size"] = size  # or timm would resample the table to its default size
    ours = architecture if is_ours(architecture) else None
    return Stored(label, content, options, architecture=ours, trained_on=_ids_in(seal))


def read_transformers(repository: Repository, config: dict[str, Any]) -> tuple[str, Stored]:
    """The family of ours that computes the same, and the weights with its names and options."""
    family, options, weights = read_network(repository, config)
    label = str(repository)
    return family, Stored(label, weights, options, head_of(label, config, options["num_classes"]))


def disagreement(architecture: str, options: Mapping[str, Any], state: Any) -> str | None:
    """How `state` differs from the tensors of the model that these options build."""
    with torch.device("meta"):
        wanted = timm.create_model(architecture, **options).state_dict()
    state = state if isinstance(state, Mapping) else {}
    for name in (*wanted, *state):
        if name not in wanted or not isinstance(state.get(name), Tensor):
            return f"{name} is {'missing' if name in wanted else 'no part of that model'}"
        if state[name].shape != wanted[name].shape:
            return f"{name} has shape {list(state[name].shape)}, not {list(wanted[name].shape)}"
    return None


def _table_size(state: Mapping[str, Tensor], config: dict[str, Any]) -> tuple[int, int] | None:
    """The picture that a ViT's position table was made for: the recorded one, or else a square."""
    if "patch_embed.proj.weight" not in state:
        return None
    patch, length = state["patch_embed.proj.weight"].shape[-1], state["pos_embed"].shape[1]
    prefix = sum(state[name].shape[1] for name in ("cls_token", "dist_token", "reg_token") if name in state)
    square = (math.isqrt(length) * patch,) * 2
    for height, width in (config["pretrained_cfg"].get("input_size", square)[-2:], square):
        if length - (height // patch) * (width // patch) in (0, prefix):
            return height, width
    return None


def _ids_in(record: Any) -> frozenset[str]:
    return frozenset(record.get("trained_on", ()) if isinstance(record, Mapping) else ())


def _refuse_another_models_weights(
    repository: Repository, config: dict[str, Any], seal: dict[str, Any]
) -> None:
    """Two models may have the same shapes, and differ in their classes or their preprocessing."""
    own, wanted = seal.get("weights_id"), config.get("weights_id")
    if own and wanted and own != wanted:
        raise InputError(
            f"{WEIGHTS_FILE} in {repository} was saved with another {CONFIG_FILE}, for other options, "
            "classes or preprocessing. Restore both files from the same model; or, if you have paired them "
            f"on purpose, delete weights_id from {CONFIG_FILE}"
        )
    if own and not wanted and repository.find(PICKLED_FILE):  # timm's `save_for_hf` leaves the other file
        raise InputError(
            f"{repository} holds two models: {WEIGHTS_FILE}, and the {PICKLED_FILE} that was saved with its "
            f"{CONFIG_FILE}. Move {WEIGHTS_FILE} away"
        )

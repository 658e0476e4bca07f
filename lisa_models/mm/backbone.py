"""The one adapter from our models and from ViTs to mmseg and mmdet, and what a config must know of it."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import mmdet.registry
import mmseg.registry
import numpy as np
import timm
import torch
from mmengine.logging import MMLogger
from mmengine.model import BaseModule, initialize
from mmengine.runner import CheckpointLoader
from timm.data import resolve_data_config
from timm.layers import LayerNorm2d
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTION_OPTIONS, attention_class
from lisa_models.loading.names import resolve
from lisa_models.loading.opening import read_weights
from lisa_models.mm.compat import checkpoint_globals
from lisa_models.models.backbone import Backbone
from lisa_models.models.build import making_weights
from lisa_models.models.checkpoint import load_stored, other_options
from lisa_models.models.folder import amended_options
from lisa_models.models.lisa_pvt import PyramidVisionTransformer
from lisa_models.storage.folder_config import is_ours, migrated_options
from lisa_models.storage.mm_runs import saved_name
from lisa_models.storage.repository import FOLDER_PREFIX
from lisa_models.storage.stored import Stored
from lisa_models.swap.linearize import linearize

CHECKPOINT_SETTING = "model.backbone.init_cfg.checkpoint"
_NAME_THE_FOLDER = "set model_name in the template, or --cfg-options model.backbone.model_name={}"
_KINDS = "Name a model from `lisa list`, a ViT of timm's or of Hugging Face, or a saved model's folder"
_TIMM_OPTIONS = {name for kind in (VisionTransformer, Eva) for name in inspect.signature(kind).parameters}


@mmseg.registry.MODELS.register_module()
@mmdet.registry.MODELS.register_module()
class LiSABackbone(BaseModule):
    """A `lisa_*` model or a timm ViT, with any attention, that returns maps `(batch, C, H, W)`.

    Args:
        model_name: a name from `lisa list` or of timm's, or a model's folder or name on Hugging Face for its
            options and weights.
        out_indices: the stages to return, or a ViT's blocks. By default the last four.
        frozen_stages: -1 freezes nothing, 0 the stem, and k the stem and the first k stages or blocks.
        with_cp: recompute each block in the backward pass, which saves memory.
        norm_eval: keep BatchNorm's running statistics fixed. Only BiFormer has any.
        out_norm: give each output a LayerNorm over its channels.
        sync_bn: share BatchNorm's statistics among GPUs.
        init_cfg: `dict(type="Pretrained", checkpoint=...)` takes a model folder, a checkpoint file or a URL.
            `model=NAME` in place of `checkpoint` takes that model's published weights, once training starts.
        pretrained: `True` loads the publisher's weights, unless `init_cfg` names others. With a saved
            model, `False` takes its options without its weights.
        linearize: take one of timm's own ViTs, and replace its attention: by `"landmark"`, unless
            `attention` names another.
        **model_options: for `timm.create_model`, such as `attention`, `truncation` or `drop_path_rate`.
    """

    _is_init: bool

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int] | None = None,
        frozen_stages: int = -1,
        with_cp: bool = False,
        norm_eval: bool = False,
        out_norm: bool = False,
        sync_bn: bool = False,
        init_cfg: dict | list[dict] | None = None,
        pretrained: bool | None = None,
        linearize: bool = False,
        **model_options: Any,
    ) -> None:
        super().__init__(init_cfg)
        if not isinstance(pretrained, bool | int | None) or "checkpoint_path" in model_options:
            raise InputError(f"LiSABackbone takes its weights from {CHECKPOINT_SETTING}")
        if linearize and not model_options.get("attention"):
            model_options["attention"] = "landmark"
        source = resolve(model_name, registered_first=True)
        if source.kind == "file":
            raise InputError(
                f"{model_name} is a file. Name its architecture, and the file in {CHECKPOINT_SETTING}"
            )
        model_name, is_folder = source.architecture, source.kind != "registered"
        if is_folder:
            if is_ours(model_name):
                model_options = amended_options(model_name, source.config["model_args"], model_options)
            else:
                model_options = source.config["model_args"] | model_options
            model_options.pop("num_classes", None)
        self._model_name, self._linearize = model_name, linearize
        self._model_options = migrated_options(model_name, model_options)  # a run's saved config may be old
        self.removed_options = model_options.keys() - self._model_options.keys()

        sources, draws = _split(init_cfg)
        takes_own_weights = not sources and (is_folder if pretrained is None else bool(pretrained))
        if takes_own_weights:
            own = {"checkpoint": source.repository.absolute()} if is_folder else {"model": model_name}
            step = {"type": "Pretrained", **own}
            self.init_cfg = [*draws, step] if draws else step  # `--cfg-options` cannot merge into a list
        self._is_fetched = takes_own_weights and not is_folder
        model, self._added = _create(model_name, self._is_fetched, linearize, self._model_options)
        # The preprocessing that its weights were trained with.
        self.folder_settings: dict[str, Any] = source.config["pretrained_cfg"] if is_folder else {}
        if self._is_fetched:
            self.folder_settings = model.pretrained_cfg

        levels = range(len(model.feature_info))
        if out_indices is None:
            out_indices = levels[-4:]
        elif isinstance(out_indices, int):  # timm would read it as "the last n"
            out_indices = [out_indices]
        if not out_indices or not all(-len(levels) <= index < len(levels) for index in out_indices):
            raise InputError(
                f"out_indices must be some of 0 to {levels[-1]} in {model_name}, got {out_indices}"
            )
        self.out_indices = [levels[index] for index in out_indices]
        model.prune_intermediate_layers(self.out_indices, prune_norm=True)  # unused parameters stop DDP
        self.model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if sync_bn else model
        self.model.set_grad_checkpointing(with_cp)
        self.out_channels: list[int] = [self.model.feature_info[i]["num_chs"] for i in self.out_indices]
        self.out_norms = nn.ModuleList(
            LayerNorm2d(channels, eps=1e-5) if out_norm else nn.Identity() for channels in self.out_channels
        )

        stages = len(self._levels())
        if not -1 <= frozen_stages <= stages:
            raise InputError(
                f"frozen_stages must be from -1 to {stages} for these outputs, got {frozen_stages}"
            )
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval
        for module in self._frozen_modules():
            module.requires_grad_(False)
        for parameter in self.model.parameters(recurse=False):  # a ViT's tokens and position table
            parameter.requires_grad_(frozen_stages < 0)
        self.train()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if isinstance(self.model, Backbone):
            maps = self.model.feature_maps(images, self.out_indices, norm=False, output_fmt="NCHW")
        else:
            taken = sorted(set(self.out_indices))  # timm returns each once, in the blocks' order
            found = self.model.forward_intermediates(images, taken, intermediates_only=True)
            maps = [found[taken.index(index)] for index in self.out_indices]
        # Convolutions pass a channels-last layout on, and mmcv's RoIAlign misreads it without an error.
        return tuple(norm(x).contiguous() for norm, x in zip(self.out_norms, maps, strict=True))

    def init_weights(self) -> None:
        """Apply `init_cfg`, once. The model's own `init_weights` would reset every tensor, and is skipped."""
        if self._is_init:
            return
        refuse_removed_options(self.removed_options)  # only a new run comes here, so a saved one still opens
        sources, draws = _split(self.init_cfg)
        initialize(self, draws)
        logger, name = MMLogger.get_current_instance(), self.model.pretrained_cfg["architecture"]
        for step in sources:
            if step.get("checkpoint"):
                self._load(str(step["checkpoint"]), step.get("prefix") or "", step.get("use_ema", True))
                continue
            if not self._is_fetched:
                self._load_published(step["model"])
            logger.info(f"LiSABackbone starts from the published weights of {name}")
        if not sources:
            remedy = _making_weights(name)
            if timm.is_model_pretrained(name) and not self.folder_settings:
                remedy = "Set model.backbone.pretrained=True for its publisher's"
            logger.warning(
                f"LiSABackbone has no pretrained weights, so a new run starts from scratch. {remedy}"
            )
        self._is_init = True

    def standalone_settings(self) -> dict[str, Any]:
        """Arguments that build this backbone with no folder and no download, which only a new run needs."""
        return self._model_options | {
            "model_name": self._model_name,
            "pretrained": None,
            "init_cfg": self.init_cfg,
        }

    def forgotten_options(self, trained_with: dict[str, Any]) -> list[str]:
        """As `name=value`, the settings of an earlier run that this backbone lacks without saying so."""
        if not isinstance(self.model, Backbone):
            return []
        chosen = {name: value for name, value in trained_with.items() if value is not None}
        return self._left_to_default(other_options(chosen, self.model.resolved_options(), has_head=False))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        fixed_statistics = [m for m in self.modules() if self.norm_eval and isinstance(m, _BatchNorm)]
        for module in self._frozen_modules() + fixed_statistics:
            module.eval()
        return self

    def _left_to_default(self, options: Sequence[str]) -> list[str]:
        return [option for option in options if option.partition("=")[0] not in self._model_options]

    def _levels(self) -> Any:
        return self.model.levels() if isinstance(self.model, Backbone) else self.model.blocks

    def _frozen_modules(self) -> list[nn.Module]:
        if self.frozen_stages < 0:
            return []
        levels = self._levels()
        stem: list[Any]
        if isinstance(self.model, Backbone):
            stem = [self.model.patch_embed if hasattr(self.model, "patch_embed") else levels[0].downsample]
        else:  # with a first norm or learned rotary positions, if it has them
            stem = [child for child in self.model.children() if child is not levels]
        norms = [
            norm for i, norm in zip(self.out_indices, self.out_norms, strict=True) if i < self.frozen_stages
        ]
        return [*stem, *list(levels)[: self.frozen_stages], *norms]

    def _load_published(self, name: str) -> None:
        published, _ = _create(saved_name(name), True, self._linearize, self._model_options)
        state = published.state_dict()
        self.model.load_state_dict({key: state[key] for key in self.model.state_dict()})
        self.folder_settings = published.pretrained_cfg

    def _load(self, checkpoint: str, prefix: str, use_ema: bool) -> None:
        logger = MMLogger.get_current_instance()
        with checkpoint_globals():
            if "://" in checkpoint:
                stored = Stored("the downloaded weights", CheckpointLoader.load_checkpoint(checkpoint, "cpu"))
            else:
                stored = read_weights(source := resolve(checkpoint))
                if source.kind != "file":
                    self.folder_settings = source.config["pretrained_cfg"]
        others = load_stored(self.model, stored, use_ema, prefix, logger, self._added).other_options
        is_warm_start = any(option.startswith("attention=") for option in others)
        if not is_warm_start and (forgotten := self._left_to_default(others)):
            raise InputError(
                f"{checkpoint} was trained with {', '.join(forgotten)}, which the config leaves out. "
                f"Set model.backbone.model_name={checkpoint}, which brings its options and weights"
            )
        if prefix and self.out_norms.state_dict():
            self._load_out_norms(stored, prefix.rstrip(".").removesuffix("model") + "out_norms.", checkpoint)

    def _load_out_norms(self, stored: Stored, prefix: str, checkpoint: str) -> None:
        """They lie beside the model in a segmentor's or a detector's file, if it has any."""
        state = stored.content.get("state_dict", stored.content)
        norms = {name.partition(prefix)[2]: tensor for name, tensor in state.items() if prefix in name}
        try:
            self.out_norms.load_state_dict(norms, strict=bool(norms))
        except RuntimeError:
            raise InputError(
                f"the out_norms in {checkpoint} are for other outputs. Set the out_indices that it was "
                "trained with, or take the model alone with load_weights and save_model_folder"
            ) from None


def refuse_removed_options(names: set[str]) -> None:
    if names:
        raise InputError(
            f"landmark attention no longer takes {' or '.join(sorted(names))}. Remove that from "
            "model.backbone; a lower `tolerance` brings it nearer to softmax"
        )


def _making_weights(name: str) -> str:
    from_checkpoint = f"A classifier's checkpoint goes in {CHECKPOINT_SETTING}"
    if not is_ours(name):
        return from_checkpoint
    return f"{making_weights(name, _NAME_THE_FOLDER)}. {from_checkpoint}"


def _split(init_cfg: dict | list[dict] | None) -> tuple[list[dict], list[dict]]:
    """The steps that name weights, and those that draw values."""
    steps = [init_cfg] if isinstance(init_cfg, dict) else init_cfg or []
    # `--cfg-options` leaves the type out when the config has no init_cfg to merge with.
    draws = [step for step in steps if step.get("type", "Pretrained") != "Pretrained"]
    sources = [step for step in steps if step not in draws and (step.get("checkpoint") or step.get("model"))]
    return sources, draws


def _create(
    name: str, pretrained: bool, is_linearized: bool, options: dict[str, Any]
) -> tuple[Any, set[str]]:
    """The model, and the names of the tensors that a new attention has added to one of timm's."""
    if not (is_ours(name) or is_linearized):
        raise InputError(
            f"{name} is not one of our models. For one of timm's ViTs, set linearize=True, "
            "and with it attention='softmax' to keep its own attention"
        )
    has_source = not options.keys().isdisjoint(["pretrained_cfg", "pretrained_cfg_overlay"])
    if pretrained and not (has_source or ":" in name or timm.is_model_pretrained(name)):
        raise InputError(f"{name} has no published weights, so leave out pretrained. {_making_weights(name)}")
    if is_ours(name):
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options), set()
    options = {"dynamic_img_size": True, "dynamic_img_pad": True, **options}  # a pipeline gives any size
    attention = options.pop("attention", None) or "landmark"
    attention_class(attention)  # an entry point's options are known only once it is loaded
    swap = {key: options.pop(key) for key in ({"blocks", *ATTENTION_OPTIONS} - _TIMM_OPTIONS) & set(options)}
    not_a_vit = InputError(f"{name} is not one of timm's plain ViTs, which are VisionTransformer and Eva")
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except TypeError as error:
        if "dynamic_img_" not in str(error):
            raise
        raise not_a_vit from None
    if not isinstance(model, VisionTransformer | Eva):
        raise not_a_vit
    own = set(model.state_dict())
    return linearize(model, attention, **swap), model.state_dict().keys() - own


def describe_backbone(name: str | Path, **options: Any) -> dict[str, Any]:
    """The `backbone` settings that load a model, and what the rest of a config must know of it.

    That is the `widths` and `strides` of the backbone's outputs, and the pixels' `mean` and `std`. A pyramid
    gives each of its stages, and a ViT its last block alone.

    Args:
        name: a name from `lisa list`, a saved model's folder, or anything that `describe_vit` takes.
            A name without published weights starts from scratch.
        **options: for `LiSABackbone`, such as `attention="softmax"` or `drop_path_rate=0.1`.
    """
    settings, model, statistics = _outline(str(name), options)
    levels = model.feature_info
    # The hosts' own dense backbones normalise each output, all but PVT.
    settings = {"out_norm": not isinstance(model, PyramidVisionTransformer), **settings}
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        settings.setdefault("sync_bn", True)
    if _is_vit(model):
        settings.setdefault("out_indices", [-1])
    taken = [levels[index] for index in np.atleast_1d(settings.get("out_indices", range(len(levels))))]
    return {
        "widths": [level["num_chs"] for level in taken],
        "strides": [level["reduction"] for level in taken],
        **statistics,
        "backbone": settings,
    }


def describe_vit(name: str | Path, **options: Any) -> dict[str, Any]:
    """A ViT's `width`, `patch`, `depth`, pixel `mean` and `std`, and the `backbone` settings that load it.

    Args:
        name: one of our pretrained ViTs, one of timm's, a saved model's folder, or a DINOv2, ViT or SigLIP
            of transformers. Those that are not ours run under landmark attention.
        **options: for `LiSABackbone`, such as `attention="softmax"` or `drop_path_rate=0.1`.
    """
    settings, model, statistics = _outline(str(name), options)
    if not _is_vit(model):
        raise InputError(f"{name} is a pyramid, which needs no ViT's neck: use template_own-*.py. {_KINDS}")
    if not settings.keys() & {"pretrained", "init_cfg"}:
        remedy = making_weights(str(name), "name the folder {}")
        raise InputError(f"{name} has no published weights. {remedy}. template_own-*.py needs none")
    levels = model.feature_info
    shape = {"width": levels[0]["num_chs"], "patch": levels[0]["reduction"], "depth": len(levels)}
    return {**shape, **statistics, "backbone": settings}


def _outline(name: str, options: dict[str, Any]) -> tuple[dict[str, Any], Any, dict[str, list[float]]]:
    """The backbone's settings, its model without weights, and its statistics for pixels of 0 to 255."""
    source = resolve(name, registered_first=True)
    preprocessing = source.config["pretrained_cfg"]  # here, as weights cannot be read on the meta device
    settings: dict[str, Any] = {"model_name": name}
    if source.kind != "registered":
        settings["model_name"] = FOLDER_PREFIX * source.repository.is_folder + source.repository.absolute()
    if source.has_weights:
        settings |= {"pretrained": True, "linearize": not source.is_ours}
    elif not source.is_ours:
        raise InputError(f"{name} has no published weights. {_KINDS}")
    settings |= options
    unloaded: dict[str, Any] = settings | {"model_name": source, "pretrained": False}
    with torch.device("meta"):
        model = LiSABackbone(**unloaded).model
    if next(module for module in model.modules() if isinstance(module, nn.Conv2d)).in_channels != 3:
        raise InputError(f"{name} does not take RGB pictures, which the toolboxes give. {_KINDS}")
    found = resolve_data_config(pretrained_cfg=preprocessing)
    statistics = {key: [round(255 * value, 3) for value in found[key]] for key in ("mean", "std")}
    return {"type": "LiSABackbone", **settings}, model, statistics


def _is_vit(model: Any) -> bool:
    return len({level["reduction"] for level in model.feature_info}) == 1

"""The one adapter from our timm models to mmseg and mmdet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import mmdet.registry
import mmseg.registry
import timm
from mmengine.logging import MMLogger
from mmengine.model import BaseModule, initialize
from mmengine.runner import CheckpointLoader
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lisa_models.errors import InputError
from lisa_models.mm.compat import checkpoint_globals
from lisa_models.models.build import require_ours
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import amended_options, read_model_config

CHECKPOINT_SETTING = "model.backbone.init_cfg.checkpoint"
FOLDER_PREFIX = "local-dir:"


@mmseg.registry.MODELS.register_module()
@mmdet.registry.MODELS.register_module()
class LiSABackbone(BaseModule):
    """Any `lisa_*` model, with any attention, as a backbone that returns maps `(batch, C, H, W)`.

    Args:
        model_name: a name from `lisa list`, or `local-dir:FOLDER` for a saved model's options and weights.
        out_indices: the stages to return, or a ViT's blocks. By default the last four.
        frozen_stages: -1 freezes nothing, 0 the stem, and k the stem and the first k stages or blocks.
        with_cp: recompute each block in the backward pass, which saves memory.
        norm_eval: keep BatchNorm's running statistics fixed. Only BiFormer has any.
        out_norm: give each output a LayerNorm over its channels.
        sync_bn: share BatchNorm's statistics among GPUs.
        init_cfg: `dict(type="Pretrained", checkpoint=...)` takes a model folder, a checkpoint file or a URL.
        pretrained: with `local-dir:FOLDER`, `False` takes its options without its weights.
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
        **model_options: Any,
    ) -> None:
        super().__init__(init_cfg)
        self.folder_settings: dict[str, Any] = {}
        self._folder_weights = None
        if str(model_name).startswith(FOLDER_PREFIX) and not isinstance(pretrained, str):
            folder = Path(model_name.removeprefix(FOLDER_PREFIX)).expanduser()
            saved = read_model_config(folder)
            model_name, self.folder_settings = saved["architecture"], saved["pretrained_cfg"]
            model_options = amended_options(model_name, saved.get("model_args", {}), model_options)
            model_options.pop("num_classes", None)
            self._folder_weights, pretrained = None if pretrained is False else folder, None
        if pretrained or "checkpoint_path" in model_options:
            raise InputError(f"LiSABackbone takes its weights from {CHECKPOINT_SETTING}")
        require_ours(model_name)

        model: Any = timm.create_model(model_name, num_classes=0, **model_options)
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

        stages = len(self.model.levels())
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
        maps = self.model.feature_maps(images, self.out_indices, norm=False, output_fmt="NCHW")
        # Convolutions pass a channels-last layout on, and mmcv's RoIAlign misreads it without an error.
        return tuple(norm(x).contiguous() for norm, x in zip(self.out_norms, maps, strict=True))

    def init_weights(self) -> None:
        """Apply `init_cfg`, once. The model's own `init_weights` would reset every tensor, and is skipped."""
        if self._is_init:
            return
        steps = [self.init_cfg] if isinstance(self.init_cfg, dict) else self.init_cfg or []
        # `--cfg-options` leaves the type out when the config has no init_cfg to merge with.
        pretrained = [step for step in steps if step.get("type", "Pretrained") == "Pretrained"]
        initialize(self, [step for step in steps if step not in pretrained])
        pretrained = [step for step in pretrained if step.get("checkpoint")]
        if self._folder_weights and not pretrained:
            pretrained = [{"checkpoint": self._folder_weights}]
        for step in pretrained:
            self._load(str(step["checkpoint"]), step.get("prefix") or "", step.get("use_ema", True))
        if not pretrained:
            MMLogger.get_current_instance().warning(
                "LiSABackbone has no pretrained weights, so a new run starts from scratch. The published "
                f"recipes start from an ImageNet classifier: name one in {CHECKPOINT_SETTING}"
            )
        self._is_init = True

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        fixed_statistics = [m for m in self.modules() if self.norm_eval and isinstance(m, _BatchNorm)]
        for module in self._frozen_modules() + fixed_statistics:
            module.eval()
        return self

    def _frozen_modules(self) -> list[nn.Module]:
        if self.frozen_stages < 0:
            return []
        levels = self.model.levels()
        stem = self.model.patch_embed if hasattr(self.model, "patch_embed") else levels[0].downsample
        norms = [
            norm for i, norm in zip(self.out_indices, self.out_norms, strict=True) if i < self.frozen_stages
        ]
        return [stem, *list(levels)[: self.frozen_stages], *norms]

    def _load(self, checkpoint: str, prefix: str, use_ema: bool) -> None:
        logger, path = MMLogger.get_current_instance(), Path(checkpoint).expanduser()
        source = CheckpointLoader.load_checkpoint(checkpoint, "cpu") if "://" in checkpoint else path
        with checkpoint_globals():
            load_weights(
                self.model, source, use_ema=use_ema, prefix=prefix and prefix.rstrip(".") + ".", logger=logger
            )
        if prefix and self.out_norms.state_dict():
            logger.warning(
                f"The backbone's out_norms start fresh: they are not read from {checkpoint}. "
                "To keep trained ones, give the file as load_from"
            )

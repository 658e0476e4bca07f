"""From a registered name and its keywords to a model, its weights and its feature wrapper."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model, resolve_pretrained_cfg
from timm.models._features import FeatureGetterNet
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.checkpoint import load_stored, load_weights
from lisa_models.storage.folder_config import HEAD_SETTINGS, OWN_SETTINGS, migrated_options, read_model_config
from lisa_models.storage.repository import HUB_PREFIX, Repository
from lisa_models.storage.stored import read_stored

_logger = logging.getLogger(__name__)

Family = Callable[..., Backbone]

# The published softmax models from which `lisa linearize` makes weights for the hosts that have none.
TEACHERS = {
    "lisa_deit_tiny": "deit_tiny_patch16_224.fb_in1k",
    "lisa_deit_tiny_384": "deit_tiny_patch16_224.fb_in1k",
    "lisa_deit_small": "deit_small_patch16_224.fb_in1k",
    "lisa_deit_base": "deit_base_patch16_224.fb_in1k",
    "lisa_vit_tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "lisa_vit_small": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "lisa_vit_base": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "lisa_vit_large": "vit_large_patch16_224.augreg_in21k_ft_in1k",
    "lisa_swin_tiny": "swin_tiny_patch4_window7_224.ms_in1k",
    "lisa_swin_small": "swin_small_patch4_window7_224.ms_in1k",
    "lisa_swin_base": "swin_base_patch4_window7_224.ms_in1k",
}


def making_weights(name: str, use: str) -> str:
    """A sentence with the command that makes weights for `name`. `use` is filled in with their folder."""
    name = name.partition(".")[0]
    folder, size = f"runs/{name}", " --img-size 384" if name.endswith("_384") else ""
    command = f"lisa linearize {TEACHERS.get(name, 'CHECKPOINT')} PICTURES --output {folder}{size}"
    teacher = "" if name in TEACHERS else "CHECKPOINT is the softmax host's published checkpoint and "
    return (
        f"Make them with `{command}`, where {teacher}PICTURES is a folder of any pictures, "
        f"and then {use.format(folder)}"
    )


def is_outline(device: torch.device | str | None = None) -> bool:
    """A model on the meta device is only looked at, so warnings about its values would be false."""
    return torch.device(torch.get_default_device() if device is None else device).type == "meta"


def pretrained_cfg(first_conv: str, side: int = 224, **fields: Any) -> dict[str, Any]:
    """The paper's evaluation settings, unless `fields` say otherwise."""
    return {
        "input_size": (3, side, side),
        "crop_pct": 0.875,
        "interpolation": "bicubic",
        "fixed_input_size": False,
        "first_conv": first_conv,
        "classifier": "head",
        "license": "apache-2.0",
        **fields,
    }


def register_variant(
    module_name: str, family: Family, name: str, settings: dict[str, Any], **layout: Any
) -> None:
    """Register `family(**layout)` with timm, which wants a function and `default_cfgs` in its module."""

    def create(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        return _build(family, name, pretrained, kwargs, layout)

    create.__name__ = create.__qualname__ = name
    create.__module__ = module_name
    module = vars(sys.modules[module_name])
    module.setdefault("default_cfgs", {}).update(generate_default_cfgs({name: settings}))
    module[name] = register_model(create)


def _build(
    family: Family, name: str, pretrained: bool, kwargs: dict[str, Any], variant: dict[str, Any]
) -> nn.Module:
    """`kwargs` come from `timm.create_model`, and override the `variant`'s own layout."""
    given, own = _given(kwargs)
    source = resolve_pretrained_cfg(name, given.get("pretrained_cfg"), given.get("pretrained_cfg_overlay"))
    if pretrained and not (source.has_weights or source.state_dict):
        remedy = making_weights(name, "open them with timm.create_model('local-dir:{}', pretrained=True)")
        raise InputError(
            f"no pretrained weights have been published for {name}. {remedy}. Or pass pretrained=False and "
            "train it, or start from a checkpoint with pretrained_cfg_overlay={'file': PATH}. "
            "timm.list_models('lisa_*', pretrained=True) lists the models that have weights"
        )
    named = source.file or (source.source == "hf-hub" and source.hf_hub_id)
    if named and not pretrained and not is_outline(given.get("device")):
        _logger.warning("The weights in %s are not loaded: pretrained=True was not given", named)
    subject, saved, settings = name, {}, {}
    if source.source in ("local-dir", "hf-hub"):
        place = Path(str(source.file)) if source.source == "local-dir" else str(source.hf_hub_id)
        # This refuses a newer format before its options can confuse us.
        config = read_model_config(Repository(place, given.get("cache_dir")))
        subject, saved = f"{name} with the options saved in {place}", config["model_args"]
        given = migrated_options(name, given)  # timm passes the folder's options on as it finds them
        settings = {key: config["pretrained_cfg"].get(key) for key in (*HEAD_SETTINGS, *OWN_SETTINGS)}
    # Left to timm, a folder could not be given as `file`, and a head of the right size might be dropped.
    on_hub = source.hf_hub_id and not source.hf_hub_filename and HUB_PREFIX + source.hf_hub_id
    location = source.file or on_hub
    stored = None
    if pretrained and location and not source.state_dict:
        stored = read_stored(location, given.get("cache_dir"))
        saved = stored.options if saved else {}
        settings = stored.head or settings
    kwargs = variant | _without_defaults(saved) | given
    output_stride = kwargs.pop("output_stride", None)
    if kwargs.get("features_only"):
        kwargs["num_classes"] = 0

    def construct(device: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Backbone:
        try:
            with nullcontext() if device is None else torch.device(device):
                model = family(**options)
        except ValueError as error:
            raise InputError(f"{subject}: {error}") from None
        if dtype not in (None, torch.get_default_dtype()):  # a cast drops a complex buffer's imaginary part
            model.to(dtype)
        if output_stride is not None and output_stride < model.reductions[-1]:
            raise InputError(
                f"{name} has no dilated form, so output_stride={output_stride} is impossible; choose a "
                f"decoder that accepts a stride of {model.reductions[-1]}, such as FPN, U-Net or UPerNet"
            )
        if stored:
            load_stored(model, stored)
        return model

    model: Any = build_model_with_cfg(
        construct,
        name,
        pretrained and not stored,
        pretrained_filter_fn=_load_in_full,
        feature_cfg=_feature_cfg(kwargs),
        **kwargs,
    )
    overlay = given.get("pretrained_cfg_overlay") or {}
    model.pretrained_cfg.update({k: v for k, v in settings.items() if v and k not in overlay} | own)
    names = model.pretrained_cfg.get("label_names")
    if (len(names) if names else source.num_classes) != getattr(model, "num_classes", 0):
        for key in HEAD_SETTINGS:  # they were for another head
            model.pretrained_cfg.pop(key, None)
    return model


def _given(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for timm, and apart from them the settings that it would refuse."""
    given = _without_defaults(kwargs)
    own: dict[str, Any] = {}
    for key in ("pretrained_cfg", "pretrained_cfg_overlay"):
        if isinstance(settings := given.get(key), dict):
            own |= {name: value for name, value in settings.items() if name in OWN_SETTINGS}
            given[key] = {name: value for name, value in settings.items() if name not in OWN_SETTINGS}
    return given, own


def _without_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """A saved folder brings None for an option that was left at its default."""
    return {key: value for key, value in options.items() if value is not None}


def _feature_cfg(kwargs: dict[str, Any]) -> dict[str, Any]:
    """How `features_only` wraps the model. It takes every stage of a pyramid, or a ViT's last 3 blocks."""
    levels = len(kwargs["depths"]) if isinstance(kwargs.get("depths"), list | tuple) else 0
    out_indices = tuple(range(levels)) or (kwargs["depth"] if kwargs.get("depth") in (1, 2) else 3)
    wrapper = kwargs.pop("feature_cls", "getter")
    if wrapper == "getter":
        return {"feature_cls": FeatureNet, "out_indices": out_indices}
    if not levels:
        raise InputError(f"feature_cls={wrapper!r} would return a ViT's tokens instead of maps; leave it out")
    return {"feature_cls": wrapper, "out_indices": out_indices, "flatten_sequential": True}


def _load_in_full(state: dict[str, Tensor], model: Backbone) -> dict[str, Tensor]:
    """timm's checkpoint filter. The checks happen here, because timm's own load is often not strict."""
    load_weights(model, state)
    return model.state_dict()


class FeatureNet(FeatureGetterNet):
    """What `features_only=True` returns: timm's getter, with the methods that training needs."""

    if TYPE_CHECKING:  # TorchScript cannot read these
        model: Backbone
        out_indices: tuple[int, ...]

    def __init__(self, model: Backbone, **options: Any) -> None:
        super().__init__(model, **options)
        self.layout = self.output_fmt.value
        self.return_layers = {
            name: str(i) for name, i in zip(self.feature_info.module_name(), self.out_indices, strict=True)
        }
        self.level_names = [str(level["module"]) for level in model.feature_info]

    def forward(self, x: Tensor) -> list[Tensor]:
        # transformers asks for other levels by overwriting `return_layers`.
        take = [self.level_names.index(name) for name in self.return_layers]
        return self.model.feature_maps(x, take, self.norm, self.layout)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Also takes a classifier's weights, which is what `checkpoint_path=` brings here."""
        if state_dict and not any(key.startswith("model.") for key in state_dict):
            load_weights(self.model, state_dict)
            state_dict = self.state_dict()
        return super().load_state_dict(state_dict, strict, assign)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"model.{name}" for name in self.model.no_weight_decay()}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return self.model.group_matcher(coarse, prefix=r"model\.")

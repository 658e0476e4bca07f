"""Our own attentions' names, and building the layers for one choice of `attention=`."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from lisa_models.layers.agent import AgentAttention, LiSAAgentAttention
from lisa_models.layers.angular import AngularAttention, LiSAAngularAttention
from lisa_models.layers.flatten import FLattenAttention, LinearAttention
from lisa_models.layers.landmark import LandmarkAttention, LiSALandmarkAttention
from lisa_models.layers.lisa import LiSAAttention
from lisa_models.layers.options import refuse_given
from lisa_models.layers.peers import InLineAttention, MLLAttention, PolaAttention, RALAttention
from lisa_models.layers.registry import (
    ATTENTION_OPTIONS,
    ATTENTIONS,
    attention_class,
    option_defaults,
    register_attention,
    takes_any_option,
)
from lisa_models.layers.softmax import SoftmaxAttention

__all__ = ["ATTENTIONS", "ATTENTION_OPTIONS", "AttentionFactory", "attention_class", "register_attention"]

register_attention("lisa", LiSAAttention)
register_attention("flatten", FLattenAttention)
register_attention("linear", LinearAttention)
register_attention("softmax", SoftmaxAttention)
register_attention("agent", AgentAttention)
register_attention("lisa_agent", LiSAAgentAttention)
register_attention("angular", AngularAttention)
register_attention("lisa_angular", LiSAAngularAttention)
register_attention("landmark", LandmarkAttention)
register_attention("lisa_landmark", LiSALandmarkAttention)
register_attention("pola", PolaAttention)
register_attention("inline", InLineAttention)
register_attention("mlla", MLLAttention)
register_attention("rala", RALAttention)


class AttentionFactory:
    """Builds the layers for one choice of `attention=` and its options."""

    def __init__(self, attention: str | None, options: dict[str, Any]) -> None:
        self.name = "lisa" if attention is None else attention
        self.layer_class = attention_class(self.name)
        self._defaults = option_defaults(self.layer_class)
        if not takes_any_option(self.layer_class):
            takes = f"attention={self.name!r} takes {', '.join(self._defaults) or 'no options'}"
            if unknown := [name for name in options if name not in ATTENTION_OPTIONS]:
                raise TypeError(f"unknown model option {unknown[0]!r}; {takes}")
            refuse_given(takes, **{name: options[name] for name in options if name not in self._defaults})
        self._given = {name: value for name, value in options.items() if value is not None}
        for name, value in self._given.items():
            if isinstance(value, list) and isinstance(self._defaults.get(name), tuple):
                self._given[name] = tuple(value)  # JSON has no tuples
        self._resolved: dict[str, Any] = {}

    @property
    def is_softmax(self) -> bool:
        """Each host has a softmax attention of its own, as published, and builds that instead."""
        return self.name == "softmax"

    @property
    def follows_softmax(self) -> bool:
        """Whether the layer stands in for softmax on its weights, with no training."""
        return getattr(self.layer_class, "follows_softmax", False)

    @property
    def options(self) -> dict[str, Any]:
        """`attention` and every option that applies to the layers built so far, defaults included."""
        return {"attention": self.name, **self._resolved, **self._given}

    def use_defaults_from_softmax(self) -> None:
        """Prefer the options that suit softmax's weights, to those that suit training from scratch."""
        for name, value in dict(getattr(self.layer_class, "options_from_softmax", ())).items():
            self.set_default(name, value)

    def set_default(self, name: str, value: object) -> None:
        """Let a host change an option's default, where this attention has that option."""
        if name in self._defaults:
            self._given.setdefault(name, value)

    def build(
        self,
        dim: int,
        num_heads: int,
        grid: tuple[int, int],
        num_prefix_tokens: int = 0,
        *,
        stage: int = 0,
        lepe: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> nn.Module:
        options = dict(self._given)
        if lepe and "lepe" in inspect.signature(self.layer_class).parameters:
            options["lepe"] = True
        if isinstance(options.get("num_agents"), list | tuple):
            if stage >= len(options["num_agents"]):
                raise ValueError(f"num_agents={options['num_agents']} has no entry for stage {stage}")
            options["num_agents"] = options["num_agents"][stage]
        with nullcontext() if device is None else torch.device(device):  # so a layer need not take `device`
            layer = self.layer_class(dim, num_heads, grid, num_prefix_tokens, **options)
        self._record(getattr(layer, "options", self._defaults))
        # A needless cast would still drop the imaginary part of a complex buffer.
        return layer if dtype in (None, torch.get_default_dtype()) else layer.to(dtype)

    def _record(self, resolved: dict[str, Any]) -> None:
        """A value that differs among the layers, as one derived from the width does, stays at its default."""
        for name, value in resolved.items():
            if (
                name in self._defaults
                and _fits_json(value)
                and self._resolved.setdefault(name, value) != value
            ):
                default = self._defaults[name]
                self._resolved[name] = default if _fits_json(default) else None


def _fits_json(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(part, str | int | float | None) for part in parts)

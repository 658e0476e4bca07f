"""The table from `attention=` to a layer."""

from typing import Any

from torch import nn

from lisa_models.layers.agent import AgentAttention, LiSAAgentAttention
from lisa_models.layers.angular import AngularAttention, LiSAAngularAttention
from lisa_models.layers.flatten import FLattenAttention
from lisa_models.layers.lisa import LiSAAttention
from lisa_models.layers.options import refuse_given

_FOCUSED = ("feature_map", "focus_power", "dwc_kernel_size", "use_key_pos")
_HOPS = ("truncation", "hop_weighting", "beta", "alpha", "local_window")

# Each attention's layer and the options that it takes. Softmax is the host's own, so the host builds it.
_LAYERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "lisa": (LiSAAttention, _HOPS + _FOCUSED),
    "flatten": (FLattenAttention, _FOCUSED),
    "linear": (FLattenAttention, ("feature_map",)),
    "softmax": (None, ()),
    "agent": (AgentAttention, ("num_agents",)),
    "lisa_agent": (LiSAAgentAttention, (*_HOPS, "num_agents")),
    "angular": (AngularAttention, ()),
    "lisa_angular": (LiSAAngularAttention, _HOPS),
}
_WITHOUT_ADD_ONS = {"focus_power": 1, "dwc_kernel_size": 0, "use_key_pos": False}

ATTENTIONS = tuple(_LAYERS)
ATTENTION_OPTIONS = tuple(dict.fromkeys(name for _, names in _LAYERS.values() for name in names))


class AttentionFactory:
    """Builds the layers for one choice of `attention=` and its options."""

    def __init__(self, attention: str | None, options: dict[str, Any]) -> None:
        self.name = "lisa" if attention is None else attention
        if self.name not in ATTENTIONS:
            raise ValueError(f"attention must be one of {', '.join(ATTENTIONS)}; got {attention!r}")
        if unknown := [name for name in options if name not in ATTENTION_OPTIONS]:
            raise TypeError(
                f"unknown model option {unknown[0]!r}; attention takes {', '.join(ATTENTION_OPTIONS)}"
            )
        self._layer, self._accepted = _LAYERS[self.name]
        refuse_given(
            f"attention={self.name!r} takes {', '.join(self._accepted) or 'no options'}",
            **{name: value for name, value in options.items() if name not in self._accepted},
        )
        self._given = {name: value for name, value in options.items() if value is not None}
        self._resolved: dict[str, Any] = {}

    @property
    def is_softmax(self) -> bool:
        return self._layer is None

    @property
    def options(self) -> dict[str, Any]:
        """`attention` and every option that applies to the layers built so far, defaults included."""
        return {"attention": self.name, **self._resolved, **self._given}

    def set_default(self, name: str, value: object) -> None:
        """Let a host change an option's default, where this attention has that option."""
        if name in self._accepted:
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
        **place: Any,
    ) -> nn.Module:
        options = dict(self._given)
        if self.name == "linear":
            options |= _WITHOUT_ADD_ONS
        if "dwc_kernel_size" in self._accepted:
            options["lepe"] = lepe
        if isinstance(options.get("num_agents"), list | tuple):
            if stage >= len(options["num_agents"]):
                raise ValueError(f"num_agents={options['num_agents']} has no entry for stage {stage}")
            options["num_agents"] = options["num_agents"][stage]
        layer = self._layer(dim, num_heads, grid, num_prefix_tokens, **options, **place)
        self._resolved = {name: value for name, value in layer.options.items() if name in self._accepted}
        return layer

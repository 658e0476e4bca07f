"""What can be timed: a lone layer, one of our models, any timm model or a saved folder."""

from pathlib import Path
from typing import Any

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.options import whole_number
from lisa_models.layers.registry import ATTENTION_OPTIONS, attention_class, option_defaults, takes_any_option
from lisa_models.loading.names import resolve
from lisa_models.loading.opening import (
    LOADING_OPTIONS,
    create_model,
    input_size_of,
    open_model,
)
from lisa_models.models.folder import amended_options
from lisa_models.pictures.reading import read_normalised
from lisa_models.storage.folder_config import is_ours
from lisa_models.swap.linearize import linearize

# Width, heads, prefix tokens, and pixels for each token.
LAYERS = {"deit-layer": (192, 3, 1, 16), "pvt-layer": (64, 2, 0, 4)}
_DECIDED_ELSEWHERE = {
    "img_size": "use --size",
    "device": "use --device",
    "dtype": "use --dtype",
    "features_only": "give num_classes=0",
    **dict.fromkeys(LOADING_OPTIONS, "the weights are random"),
}
_TIMMS_TOO = ("qkv_bias", "qk_norm")  # our attentions' options that are also those of timm's ViTs


class Subject:
    """`stride`, `prefix` and `heads` describe its first attention. Its weights are random, like its input."""

    is_layer = False
    own_attention: str | None = "lisa"  # what it has as it is; None in one of timm's models
    has_rivals = True  # whether, unasked, it is timed under several attentions
    stride: int
    prefix: int
    heads: int  # 0 where softmax would form no matrix of all tokens by all tokens

    def __init__(self, options: dict[str, Any]) -> None:
        if clashes := sorted(options.keys() & _DECIDED_ELSEWHERE):
            raise InputError(f"{clashes[0]} cannot be a model option here: {_DECIDED_ELSEWHERE[clashes[0]]}")
        self.options = options

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] // self.stride, size[1] // self.stride

    def tokens(self, size: tuple[int, int]) -> int:
        rows, columns = self.grid(size)
        return self.prefix + rows * columns

    def input_shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        raise NotImplementedError

    def build(self, attention: str | None, size: tuple[int, int]) -> nn.Module:
        """`None` is the subject as it is."""
        raise NotImplementedError

    def build_to_time(self, attention: str | None, size: tuple[int, int]) -> nn.Module:
        return self.build(attention, size)

    def new_input(self, batch: int, size: tuple[int, int]) -> Tensor:
        return torch.randn(batch, *self.input_shape(size))

    def own_options(self, attention: str | None) -> dict[str, Any]:
        """The options that `attention` takes. Those of its rivals pass it by."""
        attention = attention or self.own_attention
        if attention is None:
            return {}
        layer_class = attention_class(attention)
        taken = self.options if takes_any_option(layer_class) else option_defaults(layer_class)
        return {name: value for name, value in self.options.items() if name in taken}

    def unused_options(self, attentions: list[str | None]) -> list[str]:
        used = self._host_options().keys() | {name for each in attentions for name in self.own_options(each)}
        return [name for name in self.options if name not in used]

    def _host_options(self) -> dict[str, Any]:
        shared = () if self.own_attention else _TIMMS_TOO
        return {
            name: v for name, v in self.options.items() if name in shared or name not in ATTENTION_OPTIONS
        }


class Layer(Subject):
    is_layer = True

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        dim, heads, self.prefix, self.stride = LAYERS[name]
        options = dict(options)
        self.dim = whole_number("embed_dim", options.pop("embed_dim", None), dim, minimum=1)
        self.heads = whole_number("num_heads", options.pop("num_heads", None), heads, minimum=1)
        super().__init__(options)

    def input_shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        return self.tokens(size), self.dim

    def build(self, attention: str | None, size: tuple[int, int]) -> nn.Module:
        factory = AttentionFactory(attention, self._host_options() | self.own_options(attention))
        return factory.build(self.dim, self.heads, self.grid(size), self.prefix)


class Model(Subject):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        super().__init__(options)
        try:
            source = resolve(model)
        except InputError as error:
            raise InputError(f"{error} --subject also takes {' and '.join(LAYERS)}.") from None
        self.name, self.saved = source.architecture, source.options
        self.has_rivals = source.kind == "registered" and source.is_ours
        if not is_ours(self.name):
            self.own_attention = None
        with torch.device("meta"):
            sample = create_model(self.name, self.saved | self._layout_options())
        if self.own_attention:
            self.own_attention = sample.resolved_options()["attention"]
        first = getattr(sample, "feature_info", None)
        patch = getattr(getattr(sample, "patch_embed", None), "patch_size", None)
        self.stride = to_2tuple(patch)[0] if patch else first[0]["reduction"] if first else 1
        self.channels = input_size_of(sample)[0]
        is_plain = hasattr(sample, "blocks") and hasattr(sample, "num_prefix_tokens")
        self.prefix = sample.num_prefix_tokens if is_plain else 0
        heads = (module.num_heads for module in sample.modules() if hasattr(module, "num_heads"))
        self.heads = next(heads, 0) if is_plain else 0

    def input_shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        return self.channels, *size

    def build(self, attention: str | None, size: tuple[int, int]) -> nn.Module:
        if is_ours(self.name):
            changes = self._host_options() | self.own_options(attention)
            changes |= {"attention": attention} if attention else {}
            options = amended_options(self.name, self._kept(attention), changes)
            if attention == "softmax":  # in every block, and in every stage
                options |= {name: None for name in ("blocks", "linear_stages") if name in options}
            return create_model(self.name, options | {"img_size": size})
        model = create_model(self.name, self.saved | self._layout_options() | {"img_size": size})
        if attention is None:
            return model
        own = {
            name: value for name, value in self.own_options(attention).items() if name in ATTENTION_OPTIONS
        }
        try:
            return linearize(model, attention, blocks=self.options.get("blocks"), **own)
        except InputError as error:
            raise InputError(f"{error}. --rival as-is times the model unchanged") from None

    def unused_options(self, attentions: list[str | None]) -> list[str]:
        is_idle = "blocks" in self.options and not (self.own_attention or any(attentions))
        return super().unused_options(attentions) + ["blocks"] * is_idle

    def _layout_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._host_options().items() if name != "blocks"}

    def _kept(self, attention: str | None) -> dict[str, Any]:
        """A folder's options, without those that only its own attention takes."""
        if attention in (None, self.saved.get("attention")):
            return self.saved
        taken = option_defaults(attention_class(str(attention)))
        return {name: v for name, v in self.saved.items() if name in taken or name not in ATTENTION_OPTIONS}


class TrainedModel(Model):
    """With its weights and on a picture, since the work of landmark attention depends on both."""

    def __init__(self, model: str, options: dict[str, Any], picture: Path) -> None:
        super().__init__(model, options)
        self.model, self.picture, self.has_rivals = model, picture, False
        if changes := self._layout_options():
            raise InputError(f"with --picture, the weights decide {min(changes)}. Leave one of the two out")

    def build_to_time(self, attention: str | None, size: tuple[int, int]) -> nn.Module:
        opened = open_model(self.model, input_size=size)
        model, self.preprocessing = opened.model, opened.preprocessing
        if attention is None or (attention == self.own_attention and not self.options):
            return model
        return linearize(model, attention, blocks=self.options.get("blocks"), **self.own_options(attention))

    def new_input(self, batch: int, size: tuple[int, int]) -> Tensor:
        return read_normalised(self.picture, size, self.preprocessing).repeat(batch, 1, 1, 1)


def open_subject(name: str, options: dict[str, Any], picture: Path | None = None) -> Subject:
    if picture and name in LAYERS:
        raise InputError("--picture is for a whole model that has weights. Name one with --subject")
    if picture:
        return TrainedModel(name, options, picture)
    return Layer(name, options) if name in LAYERS else Model(name, options)

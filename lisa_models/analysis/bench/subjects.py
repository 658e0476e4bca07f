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
from lisa_models.loading.opening import LOADING_OPTIONS, create_model, input_size_of, open_model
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
LAYER_SHAPE = {"embed_dim", "num_heads"}
_TIMMS_TOO = ("qkv_bias", "qk_norm")  # our attentions' options that are also those of timm's ViTs

Size = tuple[int, int]  # in pixels
Timed = tuple[nn.Module, Tensor]  # a module and its input


class Subject:
    """`stride`, `prefix` and `heads` describe its first attention."""

    is_layer = False
    own_attention: str | None = "lisa"  # None in one of timm's models
    has_rivals = True  # whether, unasked, it is timed under several attentions
    picture: Path | None = None
    stride: int
    prefix: int
    heads: int  # 0 where softmax would form no matrix of all tokens by all tokens
    channels: int

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        if clashes := sorted(options.keys() & _DECIDED_ELSEWHERE):
            raise InputError(f"{clashes[0]} cannot be a model option here: {_DECIDED_ELSEWHERE[clashes[0]]}")
        self.name, self.options = name, options

    def grid(self, size: Size) -> tuple[int, int]:
        return size[0] // self.stride, size[1] // self.stride

    def tokens(self, size: Size) -> int:
        rows, columns = self.grid(size)
        return self.prefix + rows * columns

    def build(self, attention: str | None, size: Size) -> nn.Module:
        """With random weights. `None` is the subject as it is."""
        raise NotImplementedError

    def to_time(self, attention: str | None, size: Size, batch: int, device: torch.device) -> Timed:
        shape = (self.tokens(size), self.channels) if self.is_layer else (self.channels, *size)
        with device:
            return self.build(attention, size), torch.randn(batch, *shape)

    def host_options(self) -> dict[str, Any]:
        """The options that apply under every attention."""
        others = {*ATTENTION_OPTIONS, "blocks"} - set(() if self.own_attention else _TIMMS_TOO)
        return {name: value for name, value in self.options.items() if name not in others}

    def attention_options(self, attention: str | None) -> dict[str, Any]:
        """The options that `attention` takes, and its `blocks`. Those of its rivals pass it by."""
        attention = attention or self.own_attention
        if attention is None:
            return {}
        layer_class = attention_class(attention)
        taken = ATTENTION_OPTIONS if takes_any_option(layer_class) else option_defaults(layer_class)
        return {name: value for name, value in self.options.items() if name in (*taken, "blocks")}


class Layer(Subject):
    is_layer = True

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__(name, options)
        dim, heads, self.prefix, self.stride = LAYERS[name]
        self.channels = whole_number("embed_dim", options.get("embed_dim"), dim, minimum=1)
        self.heads = whole_number("num_heads", options.get("num_heads"), heads, minimum=1)

    def build(self, attention: str | None, size: Size) -> nn.Module:
        given = self.host_options() | self.attention_options(attention)
        factory = AttentionFactory(attention, {name: given[name] for name in given.keys() - LAYER_SHAPE})
        return factory.build(self.channels, self.heads, self.grid(size), self.prefix)


class Model(Subject):
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__(name, options)
        try:
            self.source = source = resolve(name)
        except InputError as error:
            raise InputError(f"{error} --subject also takes {' and '.join(LAYERS)}.") from None
        self.has_rivals = source.kind == "registered" and source.is_ours
        if not is_ours(source.architecture):
            self.own_attention = None
        with torch.device("meta"):
            sample = create_model(source.architecture, source.options | self.host_options())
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

    def build(self, attention: str | None, size: Size) -> nn.Module:
        architecture, saved = self.source.architecture, self.source.options
        changes = self.host_options() | {"img_size": size}
        if not is_ours(architecture):
            model = create_model(architecture, saved | changes)
            return self._swapped(model, attention) if attention else model
        changes |= self.attention_options(attention) | ({"attention": attention} if attention else {})
        if attention and attention != saved.get("attention"):  # a folder's leaves with its options
            left = ATTENTION_OPTIONS - option_defaults(attention_class(attention)).keys()
            saved = {name: value for name, value in saved.items() if name not in left}
        options = amended_options(architecture, saved, changes)
        if attention == "softmax":  # in every block, and in every stage
            options |= {name: None for name in ("blocks", "linear_stages") if name in options}
        return create_model(architecture, options)

    def _swapped(self, model: nn.Module, attention: str) -> nn.Module:
        try:
            return linearize(model, attention, **self.attention_options(attention))
        except InputError as error:
            raise InputError(f"{error}. --rival as-is times the model unchanged") from None


class TrainedModel(Model):
    """With its weights and on a picture, since the work of landmark attention depends on both."""

    picture: Path

    def __init__(self, name: str, options: dict[str, Any], picture: Path) -> None:
        if name in LAYERS:
            raise InputError("--picture is for a whole model that has weights. Name one with --subject")
        super().__init__(name, options)
        self.picture, self.has_rivals = picture, False
        if changes := self.host_options():
            raise InputError(f"with --picture, the weights decide {min(changes)}. Leave one of the two out")

    def to_time(self, attention: str | None, size: Size, batch: int, device: torch.device) -> Timed:
        if not attention and (changes := self.attention_options(None)):
            raise InputError(f"with --picture, as-is takes no {min(changes)}. Name an attention with --rival")
        opened = open_model(self.source, input_size=size)
        model, x = opened.model.to(device), read_normalised(self.picture, size, opened.preprocessing)
        if attention and (attention != self.own_attention or self.options):
            self._swapped(model, attention)
        return model, x.to(device).repeat(batch, 1, 1, 1)


def open_subject(name: str, options: dict[str, Any], picture: Path | None = None) -> Subject:
    """`name` is a key of LAYERS, a model's name or a folder."""
    if picture:
        return TrainedModel(name, options, picture)
    return Layer(name, options) if name in LAYERS else Model(name, options)

"""The table from `attention=` to a layer's class, which anyone can add to."""

import inspect
from importlib.metadata import entry_points
from typing import Any

from timm.layers import register_notrace_module
from torch import nn

from lisa_models.errors import InputError

ENTRY_POINTS = "lisa_models.attentions"
_LAYOUT = ("dim", "num_heads", "grid", "num_prefix_tokens")
_SET_BY_THE_HOST = ("device", "dtype", "lepe")
# A model's keywords hold its attention's too, so a layer would never be given one of these.
HOST_OPTIONS = (
    *("attention", "blocks", "linear_stages", "img_size", "in_chans", "num_classes", "global_pool"),
    *("patch_size", "embed_dim", "embed_dims", "depth", "depths", "num_heads", "mlp_ratio", "mlp_ratios"),
    *("init_values", "class_token", "reg_tokens", "no_embed_class", "fc_norm", "final_norm", "norm_eps"),
    *("act_layer", "pos_embed_resize", "pos_embed_grid", "dynamic_img_size", "dynamic_img_pad"),
    *("window_size", "n_win", "drop_rate", "drop_path_rate"),
    *("pretrained", "features_only", "out_indices", "output_stride"),
)

_LAYERS: dict[str, type[nn.Module]] = {}
_OPTIONS: dict[str, None] = {}
# Both are views, which follow later registrations.
ATTENTIONS = _LAYERS.keys()
ATTENTION_OPTIONS = _OPTIONS.keys()


def register_attention(name: str, layer_class: type[nn.Module]) -> None:
    """Make `attention=name` build `layer_class` in every host, saved folder and command.

    Args:
        name: a word of letters, digits and underscores that no other class has taken.
        layer_class: built as `layer_class(dim, num_heads, grid, num_prefix_tokens, **options)`, and called as
            `layer(x, grid)` on tokens `(batch, num_prefix_tokens + H·W, dim)`.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"an attention's name must be a word such as 'my_attention', got {name!r}")
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module)):
        raise TypeError(f"layer_class must be a subclass of torch.nn.Module, got {layer_class!r}")
    try:
        inspect.signature(layer_class).bind(*_LAYOUT)
    except TypeError as error:
        raise TypeError(
            f"{layer_class.__name__} must take (dim, num_heads, grid, num_prefix_tokens), "
            f"and have a default for every option: {error}"
        ) from None
    options = option_defaults(layer_class)
    if clashes := [option for option in options if option in HOST_OPTIONS]:
        raise InputError(
            f"{layer_class.__name__}'s option {clashes[0]} is also a model's own, and would never reach the "
            f"layer; rename it, as in {name}_{clashes[0]}"
        )
    # A notebook's cell may define the same class again.
    if name in _LAYERS and _full_name(_LAYERS[name]) != _full_name(layer_class):
        raise ValueError(f"attention {name!r} is taken by {_full_name(_LAYERS[name])}; choose another name")
    _LAYERS[name] = register_notrace_module(layer_class)
    _OPTIONS.update(dict.fromkeys(options))


def attention_class(name: str) -> Any:
    """The class registered as `name`, here or by an installed package's entry point."""
    if isinstance(name, str) and name not in _LAYERS:
        for point in entry_points(group=ENTRY_POINTS, name=name):
            loaded = point.load()
            if isinstance(loaded, type):  # a module has registered its classes by now
                register_attention(name, loaded)
    if not isinstance(name, str) or name not in _LAYERS:
        raise ValueError(
            f"attention must be one of {', '.join(attention_names())}; got {name!r}. For one of your own, "
            "import the module that registers it: the commands take --import MODULE"
        )
    return _LAYERS[name]


def attention_names() -> list[str]:
    """Those registered, and those that installed packages offer."""
    return list(dict.fromkeys([*_LAYERS, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def option_defaults(layer_class: type) -> dict[str, Any]:
    """The options that the constructor names, and those in `option_names` where it has `**options`."""
    signature = inspect.signature(layer_class)
    taken = [*signature.bind(*_LAYOUT).arguments, *_SET_BY_THE_HOST]
    named = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if name not in taken and parameter.default is not parameter.empty
    }
    return dict.fromkeys(getattr(layer_class, "option_names", ())) | named


def takes_any_option(layer_class: type) -> bool:
    parameters = inspect.signature(layer_class).parameters.values()
    return not hasattr(layer_class, "option_names") and any(p.kind == p.VAR_KEYWORD for p in parameters)


def _full_name(layer_class: type) -> str:
    return f"{layer_class.__module__}.{layer_class.__qualname__}"

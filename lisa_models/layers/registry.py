"""The table from `attention=` to a layer's class, which anyone can add to."""

import inspect
from importlib.metadata import entry_points
from typing import Any

from timm.layers import register_notrace_module
from torch import nn

ENTRY_POINTS = "lisa_models.attentions"
_LAYOUT = ("dim", "num_heads", "grid", "num_prefix_tokens")
_SET_BY_THE_HOST = ("device", "dtype", "lepe")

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
    # A notebook's cell may define the same class again.
    if name in _LAYERS and _full_name(_LAYERS[name]) != _full_name(layer_class):
        raise ValueError(f"attention {name!r} is taken by {_full_name(_LAYERS[name])}; choose another name")
    _LAYERS[name] = register_notrace_module(layer_class)
    _OPTIONS.update(dict.fromkeys(option_defaults(layer_class)))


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
    """The options that the constructor names, or those in `option_names` where it has `**options`."""
    signature = inspect.signature(layer_class)
    taken = [*signature.bind(*_LAYOUT).arguments, *_SET_BY_THE_HOST]
    named = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if name not in taken and parameter.default is not parameter.empty
    }
    return {name: named.get(name) for name in getattr(layer_class, "option_names", named)}


def takes_any_option(layer_class: type) -> bool:
    parameters = inspect.signature(layer_class).parameters.values()
    return not hasattr(layer_class, "option_names") and any(p.kind == p.VAR_KEYWORD for p in parameters)


def _full_name(layer_class: type) -> str:
    return f"{layer_class.__module__}.{layer_class.__qualname__}"

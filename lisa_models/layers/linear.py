"""Plain linear attention: FLatten without its focusing, convolution and key table."""

from typing import Any

from lisa_models.layers.flatten import FLattenAttention
from lisa_models.layers.registry import option_defaults

_WITHOUT_ADD_ONS: dict[str, Any] = {"focus_power": 1, "dwc_kernel_size": 0, "use_key_pos": False}


class LinearAttention(FLattenAttention):
    option_names = tuple(name for name in option_defaults(FLattenAttention) if name not in _WITHOUT_ADD_ONS)

    def __init__(self, *layout: Any, **options: Any) -> None:
        super().__init__(*layout, **options, **_WITHOUT_ADD_ONS)  # type: ignore[misc]

"""Linear Stochastic Attention for vision. Importing the package registers its timm models."""

import importlib
import sys
from typing import TYPE_CHECKING

if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
    from lisa_launcher import prepare_if_main

    prepare_if_main(__name__)

from lisa_models import models  # noqa: F401
from lisa_models.layers.factory import register_attention
from lisa_models.layers.lisa import LiSAAttention
from lisa_models.ops.dispatch import use_backend
from lisa_models.swap.linearize import linearize

__all__ = [
    "LiSAAttention",
    "convert_pretrained",
    "extract_features",
    "linearize",
    "register_attention",
    "use_backend",
]

if TYPE_CHECKING:
    from lisa_models.convert.run import convert_pretrained
    from lisa_models.features.one_picture import extract_features
else:

    def __getattr__(name: str) -> object:
        """Reading pictures and opening other libraries' models are imported only for those who ask."""
        modules = {"convert_pretrained": "convert.run", "extract_features": "features.one_picture"}
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)

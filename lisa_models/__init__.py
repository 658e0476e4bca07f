"""Linear Stochastic Attention for vision. Importing the package registers its timm models."""

import importlib
from typing import TYPE_CHECKING

from lisa_launcher import runs_lisa

if not runs_lisa():  # the command does it once its arguments are parsed, so that help needs no torch
    from lisa_models import models  # noqa: F401

_MODULE_OF = {
    "FeatureExtractor": "lisa_models.features.extractor",
    "LiSAAttention": "lisa_models.layers.lisa",
    "convert_pretrained": "lisa_models.convert.conversion",
    "extract_features": "lisa_models.features.extractor",
    "linearize": "lisa_models.swap.linearize",
    "optimize": "lisa_models.inference.optimize",
    "register_attention": "lisa_models.layers.factory",
    "use_backend": "lisa_models.ops.dispatch",
}
__all__ = [
    "FeatureExtractor",
    "LiSAAttention",
    "convert_pretrained",
    "extract_features",
    "linearize",
    "optimize",
    "register_attention",
    "use_backend",
]

if TYPE_CHECKING:
    from lisa_models.convert.conversion import convert_pretrained
    from lisa_models.features.extractor import FeatureExtractor, extract_features
    from lisa_models.inference.optimize import optimize
    from lisa_models.layers.factory import register_attention
    from lisa_models.layers.lisa import LiSAAttention
    from lisa_models.ops.dispatch import use_backend
    from lisa_models.swap.linearize import linearize
else:

    def __getattr__(name: str) -> object:
        """Each name's module is imported only for those who ask."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]

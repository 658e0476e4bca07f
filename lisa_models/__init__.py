"""Linear Stochastic Attention for vision. Importing the package registers its timm models."""

import sys

if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
    from lisa_launcher import prepare_if_main

    prepare_if_main(__name__)

from lisa_models import models  # noqa: F401
from lisa_models.layers.factory import register_attention
from lisa_models.layers.lisa import LiSAAttention
from lisa_models.ops.backends import use_backend
from lisa_models.swap.linearize import linearize

__all__ = ["LiSAAttention", "linearize", "register_attention", "use_backend"]

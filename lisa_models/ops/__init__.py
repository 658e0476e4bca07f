"""The operators: tensors in, tensors out."""

from lisa_models.ops.attention import lisa_attention
from lisa_models.ops.landmark.attention import landmark_attention

__all__ = ["landmark_attention", "lisa_attention"]

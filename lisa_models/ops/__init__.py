"""The operators: tensors in, tensors out."""

from lisa_models.ops.landmark.attention import landmark_attention
from lisa_models.ops.lisa.attention import lisa_attention

__all__ = ["landmark_attention", "lisa_attention"]

"""The LiSA operator: tensors in, tensors out."""

from lisa_models.ops.attention import lisa_attention

__all__ = ["lisa_attention"]

"""The operators: tensors in, tensors out."""

from lisa_models.ops.landmark.attention import LandmarkRecord, landmark_attention, record_landmarks
from lisa_models.ops.lisa.attention import lisa_attention

__all__ = ["LandmarkRecord", "landmark_attention", "lisa_attention", "record_landmarks"]

"""What a token attends to, computed from the factors of a matrix that is never formed."""

from lisa_models.analysis.attention_maps.capture import attention_maps
from lisa_models.analysis.attention_maps.maps import LandmarkMaps, LayerMaps, Rows

__all__ = ["LandmarkMaps", "LayerMaps", "Rows", "attention_maps"]

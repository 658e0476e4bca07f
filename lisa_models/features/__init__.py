"""From pictures to maps of patch features: `lisa features` and `FeatureExtractor`."""

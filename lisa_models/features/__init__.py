"""From pictures to maps of patch features: `lisa features` and `extract_features`."""

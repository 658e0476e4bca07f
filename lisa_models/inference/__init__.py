"""`optimize(model)`: a copy of a model that is faster on a CPU, and only for inference."""

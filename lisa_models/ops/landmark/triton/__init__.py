"""Landmark attention on NVIDIA GPUs. `launch.py` is imported on first use, because Triton loads slowly."""

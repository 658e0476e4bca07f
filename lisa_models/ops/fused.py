"""The fused backends as PyTorch operators."""

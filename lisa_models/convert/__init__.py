"""Turning a pretrained ViT into a model with linear attention, and measuring how alike the two are."""

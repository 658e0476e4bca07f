"""Giving a pretrained ViT or pyramid a linear attention, and measuring how alike the two are."""

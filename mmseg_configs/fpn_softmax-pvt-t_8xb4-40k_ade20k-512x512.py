# Baseline: PVT-T as published, whose dense backbone has no class token.
_base_ = "./fpn_lisa-pvt-t_8xb4-40k_ade20k-512x512.py"

model = dict(backbone=dict(attention="softmax", class_token=False))

# Baseline: Swin-T as published.
_base_ = "./upernet_lisa-swin-t_8xb2-160k_ade20k-512x512.py"

model = dict(backbone=dict(attention="softmax"))

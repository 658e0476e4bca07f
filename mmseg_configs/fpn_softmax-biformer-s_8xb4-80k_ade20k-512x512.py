# Baseline: BiFormer-S as published, which segments with 8x8 regions.
_base_ = "./fpn_lisa-biformer-s_8xb4-80k_ade20k-512x512.py"

model = dict(backbone=dict(attention="softmax", n_win=8))

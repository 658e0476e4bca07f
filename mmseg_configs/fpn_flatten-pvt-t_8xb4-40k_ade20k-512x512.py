# Baseline: FLatten-PVT-T as released, which keeps PVT's heads.
_base_ = "./fpn_lisa-pvt-t_8xb4-40k_ade20k-512x512.py"

model = dict(backbone=dict(attention="flatten", num_heads=(1, 2, 5, 8)))

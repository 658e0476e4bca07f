# Baseline: FLatten-Swin-T as released, with softmax in its last two stages.
_base_ = "./upernet_lisa-swin-t_8xb2-160k_ade20k-512x512.py"

model = dict(backbone=dict(attention="flatten", linear_stages=(0, 1)))

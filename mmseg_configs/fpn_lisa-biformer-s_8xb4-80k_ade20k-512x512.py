# Semantic FPN on LiSA-BiFormer-S, with BiFormer's recipe: batch 32 (8 GPUs of 4).
_base_ = "./fpn_lisa-pvt-t_8xb4-40k_ade20k-512x512.py"

model = dict(
    backbone=dict(model_name="lisa_biformer_small", drop_path_rate=0.15, out_norm=True, sync_bn=True),
    neck=dict(in_channels=[64, 128, 256, 512]),
)

param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, end=1000, by_epoch=False),
    dict(type="CosineAnnealingLR", eta_min=0.0, begin=1000, end=80000, by_epoch=False),
]
train_cfg = dict(max_iters=80000, val_interval=8000)
default_hooks = dict(checkpoint=dict(interval=8000))

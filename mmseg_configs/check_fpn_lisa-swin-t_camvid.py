# A check of what a converted Swin-T brings. Give the folder in model.backbone.model_name. Its score is no
# benchmark result.
_base_ = "./_base_/fpn_camvid.py"

iterations = 300

model = dict(backbone=dict(model_name="lisa_swin_tiny"), neck=dict(in_channels=[96, 192, 384, 768]))
optim_wrapper = dict(
    optimizer=dict(lr=2e-3, weight_decay=0.01, fused=True),
    paramwise_cfg=dict(custom_keys={"backbone.model": dict(lr_mult=0.05)}),
)
param_scheduler = _base_.camvid_schedule
param_scheduler[1].update(begin=iterations // 2, end=iterations)
train_cfg = dict(max_iters=iterations, val_interval=iterations)
default_hooks = dict(checkpoint=dict(interval=iterations, max_keep_ckpts=1))

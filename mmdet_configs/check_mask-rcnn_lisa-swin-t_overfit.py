# The check of check_mask-rcnn_lisa-pvt-t_overfit.py on a converted Swin-T, in half the steps and with
# the first two stages frozen. Give the folder in model.backbone.model_name.
_base_ = "./check_mask-rcnn_lisa-pvt-t_overfit.py"

model = dict(
    backbone=dict(model_name="lisa_swin_tiny", frozen_stages=2), neck=dict(in_channels=[96, 192, 384, 768])
)

iterations = 200
_base_.param_scheduler[1].update(begin=iterations // 2, end=iterations)
train_cfg = dict(max_iters=iterations)
optim_wrapper = dict(
    optimizer=dict(lr=1e-3), paramwise_cfg=dict(custom_keys={"backbone.model": dict(lr_mult=0.1)})
)

# Semantic FPN on LiSA-PVT-T, with PVT's recipe: batch 32 (8 GPUs of 4).
_base_ = [
    "mmseg::_base_/models/fpn_r50.py",
    "./_base_/ade20k_multiple-of-32.py",
    "./_base_/runtime.py",
    "mmseg::_base_/schedules/schedule_40k.py",
]

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(
        _delete_=True,
        type="LiSABackbone",
        model_name="lisa_pvt_tiny",  # a classifier's folder goes here
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint=None),  # or a checkpoint from timm's train.py
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
    decode_head=dict(num_classes=150),
)

optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=1e-4))
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=0.0, end=40000, by_epoch=False)]
default_hooks = dict(visualization=dict(interval=1))  # so that test.py --show-dir draws every image

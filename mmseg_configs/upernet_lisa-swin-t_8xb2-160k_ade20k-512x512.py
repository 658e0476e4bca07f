# UPerNet on LiSA-Swin-T, with Swin's recipe: batch 16 (8 GPUs of 2).
_base_ = [
    "mmseg::_base_/models/upernet_swin.py",
    "mmseg::_base_/datasets/ade20k.py",
    "./_base_/runtime.py",
    "mmseg::_base_/schedules/schedule_160k.py",
]

model = dict(
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(
        _delete_=True,
        type="LiSABackbone",
        model_name="lisa_swin_tiny",  # a classifier's folder goes here
        drop_path_rate=0.3,
        out_norm=True,
        init_cfg=dict(type="Pretrained", checkpoint=None),  # or a checkpoint from timm's train.py
    ),
    decode_head=dict(num_classes=150),
    auxiliary_head=dict(num_classes=150),
)

no_decay = ["norm", "relative_position_bias_table", "key_pos", "attn.scale", "alpha_logit"]
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=6e-5, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys={name: dict(decay_mult=0.0) for name in no_decay}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, end=1500, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=1500, end=160000, by_epoch=False),
]
train_dataloader = dict(batch_size=2)
default_hooks = dict(visualization=dict(interval=1))  # so that test.py --show-dir draws every image

# Mask R-CNN on LiSA-Swin-T, with Swin's multi-scale 1x recipe: batch 16 (8 GPUs of 2).
_base_ = "./mask-rcnn_lisa-pvt-t_fpn_1x_coco.py"

model = dict(
    backbone=dict(model_name="lisa_swin_tiny", drop_path_rate=0.2, out_norm=True),
    neck=dict(in_channels=[96, 192, 384, 768]),
)

resize = dict(
    type="RandomChoiceResize", scales=[(side, 1333) for side in range(480, 801, 32)], keep_ratio=True
)
crop = [
    dict(type="RandomChoiceResize", scales=[(400, 1333), (500, 1333), (600, 1333)], keep_ratio=True),
    dict(type="RandomCrop", crop_type="absolute_range", crop_size=(384, 600), allow_negative_crop=True),
]
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[resize], [*crop, resize]]),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))

no_decay = ["norm", "relative_position_bias_table", "key_pos", "attn.scale", "alpha_logit"]
optim_wrapper = dict(
    optimizer=dict(lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={name: dict(decay_mult=0.0) for name in no_decay}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, end=1000, by_epoch=False),
    dict(type="MultiStepLR", milestones=[8, 11], gamma=0.1, end=12, by_epoch=True),
]

# DINOv2-S under landmark attention, with SETR's upsampling head: batch 16 (8 GPUs of 2), tested whole.
_base_ = [
    "mmseg::_base_/datasets/ade20k.py",
    "./_base_/runtime.py",
    "mmseg::_base_/schedules/schedule_80k.py",
]

crop_size = (518, 518)  # 37 patches a side, as DINOv2 was last trained
model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size=crop_size,
        test_cfg=dict(size_divisor=14),
    ),
    backbone=dict(
        type="LiSABackbone",
        model_name="lisa_vit_small_patch14_dinov2",
        pretrained=True,
        out_indices=[-1],
        out_norm=True,
        drop_path_rate=0.1,
    ),
    decode_head=dict(
        type="SETRUPHead",
        in_channels=384,
        in_index=0,
        channels=256,
        num_convs=2,
        up_scale=2,
        num_classes=150,
        norm_cfg=dict(type="SyncBN"),
    ),
    test_cfg=dict(mode="whole"),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale=(2072, 518), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=crop_size, cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(2072, 518), keep_ratio=True),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

no_decay = {
    f"backbone.model.{name}": dict(lr_mult=0.1, decay_mult=0.0) for name in ("pos_embed", "cls_token")
}
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={"backbone.model": dict(lr_mult=0.1), **no_decay}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, end=1500, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=1500, end=80000, by_epoch=False),
]
default_hooks = dict(visualization=dict(interval=1))  # so that test.py --show-dir draws every image

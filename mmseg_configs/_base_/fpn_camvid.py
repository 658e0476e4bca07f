# Semantic FPN on CamVid, sized for a CPU: at low resolution, with a slim neck and head.
_base_ = ["../template_own-masks.py", "./camvid.py"]

from lisa_models.mm import augmented  # noqa: E402

width, height = 224, 168

model = dict(
    data_preprocessor=dict(size=(height, width)),
    backbone=dict(out_norm=True, drop_path_rate=0.0),
    neck=dict(out_channels=64),
    decode_head=dict(
        in_channels=[64] * 4,
        channels=64,
        num_classes=len(_base_.camvid_classes),
        dropout_ratio=0.0,
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="LovaszLoss", reduction="none"),
        ],
    ),
)

resize = dict(scale=(width, height), keep_ratio=False, interpolation="area")
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", ratio_range=(1.0, 1.25), **resize),
    dict(type="RandomCrop", crop_size=(height, width)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", **resize),
    dict(type="LoadAnnotations"),  # after the resize, so that the score is taken at full resolution
    dict(type="PackSegInputs"),
]
tta_pipeline = augmented(test_pipeline)
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(_base_.camvid, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(_base_.camvid, pipeline=test_pipeline))

# A check of what a converted Swin-T brings, sized for a CPU: CamVid at low resolution, with a slim neck and
# head. Give the folder in model.backbone.model_name. Its score is no benchmark result.
_base_ = "./template_own-masks.py"

from lisa_models.mm import augmented  # noqa: E402

classes = ["sky", "building", "pole", "road", "pavement", "tree", "sign_symbol", "fence", "car"]
classes += ["pedestrian", "bicyclist"]
width, height, iterations = 224, 168, 300

model = dict(
    data_preprocessor=dict(size=(height, width)),
    backbone=dict(model_name="lisa_swin_tiny", out_norm=True, drop_path_rate=0.0),
    neck=dict(in_channels=[96, 192, 384, 768], out_channels=64),
    decode_head=dict(
        in_channels=[64] * 4,
        channels=64,
        num_classes=len(classes),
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
dataset = dict(data_root="data/camvid", metainfo=dict(classes=classes), reduce_zero_label=True)
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(dataset, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(dataset, pipeline=test_pipeline))

optim_wrapper = dict(
    optimizer=dict(lr=2e-3, weight_decay=0.01, fused=True),
    paramwise_cfg=dict(custom_keys={"backbone.model": dict(lr_mult=0.05)}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, end=30, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=iterations // 2, end=iterations, by_epoch=False),
]
train_cfg = dict(max_iters=iterations, val_interval=iterations)
default_hooks = dict(checkpoint=dict(interval=iterations, max_keep_ckpts=1))
randomness = dict(seed=0)

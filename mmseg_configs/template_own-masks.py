# Semantic FPN on your own images and masks. Copy this file anywhere and edit the first block.
#
#   data_root/images/{training,validation}/NAME.jpg
#   data_root/annotations/{training,validation}/NAME.png   each pixel a class's index, or 255 to ignore it
_base_ = [
    "mmseg::_base_/models/fpn_r50.py",
    "mmseg::_base_/default_runtime.py",
    "mmseg::_base_/schedules/schedule_20k.py",
]

data_root = "data/my_dataset"
classes = ["background", "foreground"]  # in the order of their labels, the background included
reduce_zero_label = False  # True if 0 means unlabelled and the classes start at 1
pixel_range = None  # the values of black and white in pictures of over 8 bits, such as (0, 4095)
checkpoint = None  # a lisa_pvt_tiny classifier, or None to start from scratch
size = 512  # images are scaled to about this short side, and trained on in square crops of it
iterations = 20000

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(size, size)),
    backbone=dict(
        _delete_=True,
        type="LiSABackbone",
        model_name="lisa_pvt_tiny",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint=checkpoint),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
    decode_head=dict(num_classes=len(classes)),
)

load = dict(type="LoadImageFromFile", imdecode_backend="lisa", pixel_range=pixel_range)
train_pipeline = [
    load,
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale=(4 * size, size), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(size, size), cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    load,
    dict(type="Resize", scale=(4 * size, size), keep_ratio=True),
    dict(type="ResizeToMultiple", size_divisor=32),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
dataset = dict(
    type="MaskFolderDataset",
    data_root=data_root,
    metainfo=dict(classes=classes),
    reduce_zero_label=reduce_zero_label,
)
train_dataloader = dict(
    batch_size=4,
    num_workers=2,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        dataset,
        data_prefix=dict(img_path="images/training", seg_map_path="annotations/training"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        dataset,
        data_prefix=dict(img_path="images/validation", seg_map_path="annotations/validation"),
        pipeline=test_pipeline,
    ),
)
val_evaluator = test_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU"])

optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=1e-4))
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=0.0, end=iterations, by_epoch=False)]
train_cfg = dict(max_iters=iterations, val_interval=2000)
default_hooks = dict(checkpoint=dict(interval=2000, max_keep_ckpts=3), visualization=dict(interval=1))

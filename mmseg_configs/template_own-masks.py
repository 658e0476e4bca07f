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
model_name = "lisa_pvt_tiny"  # a folder from `lisa linearize` or `lisa train`, or any name from `lisa list`
checkpoint = None  # weights for that name, from timm's train.py. A folder brings its own
size = 512  # images are scaled to about this short side, and trained on in square crops of it
iterations = 20000

from lisa_models.mm import augmented, describe_backbone  # noqa: E402

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]
env_cfg = dict(allow_tf32=True)  # on a GPU; in plain fp32 the attention kernels are at their slowest

host = describe_backbone(model_name, drop_path_rate=0.1)
stride = host["strides"][-1]
size = -(-size // stride) * stride  # a backbone may drop a partial patch

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(size, size), mean=host["mean"], std=host["std"]),
    backbone=dict(host["backbone"], _delete_=True),
    neck=dict(in_channels=host["widths"]),
    # Averaged over the labelled pixels, so that sparse labels do not shrink the loss.
    decode_head=dict(num_classes=len(classes), loss_decode=dict(avg_non_ignore=True)),
)
if checkpoint:
    model["backbone"].update(init_cfg=dict(type="Pretrained", checkpoint=checkpoint))
if len(host["widths"]) == 1:  # a ViT has one scale
    model["neck"] = dict(_delete_=True, type="SimpleFeaturePyramid", in_channels=host["widths"][0])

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
    dict(type="ResizeToMultiple", size_divisor=stride),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
tta_pipeline = augmented(test_pipeline)  # for test.py --tta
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

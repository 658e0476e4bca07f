# Semantic FPN on a ViT, at a reduced size. For new work, template_pretrained-vit.py is simpler, and keeps
# pictures whole. The data's layout is that of template_own-masks.py.
_base_ = [
    "mmseg::_base_/models/fpn_r50.py",
    "mmseg::_base_/default_runtime.py",
    "mmseg::_base_/schedules/schedule_20k.py",
]

data_root = "data/my_dataset"
classes = ["background", "foreground"]  # in the order of their labels, the background included
reduce_zero_label = False  # True if 0 means unlabelled and the classes start at 1
pixel_range = None  # the values of black and white in pictures of over 8 bits, such as (0, 4095)
converted = "runs/converted"  # or "hf-hub:OWNER/NAME", or any name that template_pretrained-vit.py takes
patches = 32  # images are scaled to about this many on their short side, and trained on in square crops
iterations = 20000

from lisa_models.mm import augmented, describe_vit  # noqa: E402

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]
env_cfg = dict(allow_tf32=True)  # on a GPU; in plain fp32 the attention kernels are at their slowest

vit = describe_vit(converted)
patch = vit["patch"]
size = patches * patch
blocks = [-1 - vit["depth"] * quarter // 4 for quarter in (3, 2, 1, 0)]

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(size, size), mean=vit["mean"], std=vit["std"]),
    backbone=dict(vit["backbone"], _delete_=True, out_indices=blocks, out_norm=True),
    # A ViT has one scale, so the neck resizes four of its blocks into a pyramid.
    neck=dict(
        _delete_=True,
        type="MultiLevelNeck",
        in_channels=[vit["width"]] * 4,
        out_channels=256,
        scales=[4, 2, 1, 0.5],
    ),
    decode_head=dict(num_classes=len(classes), loss_decode=dict(avg_non_ignore=True)),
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
    dict(type="ResizeToMultiple", size_divisor=patch),  # a ViT drops a partial patch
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

optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, weight_decay=0.01),
    # A rate that suits the new head would wipe out what the backbone knows.
    paramwise_cfg=dict(custom_keys={"backbone.model": dict(lr_mult=0.02)}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, end=50, by_epoch=False),
    dict(type="PolyLR", power=0.9, eta_min=0.0, end=iterations, by_epoch=False),
]
train_cfg = dict(max_iters=iterations, val_interval=2000)
default_hooks = dict(checkpoint=dict(interval=2000, max_keep_ckpts=3), visualization=dict(interval=1))

# Mask R-CNN on your own data in COCO's format. Copy this file anywhere and edit the first block.
_base_ = [
    "mmdet::_base_/models/mask-rcnn_r50_fpn.py",
    "mmdet::_base_/datasets/coco_instance.py",
    "mmdet::_base_/schedules/schedule_1x.py",
    "mmdet::_base_/default_runtime.py",
]

data_root = "data/my_dataset"
classes = ["cat", "dog"]  # as the annotation files spell and order them
train = dict(ann_file="train.json", data_prefix=dict(img="train/"))  # both are under data_root
val = dict(ann_file="val.json", data_prefix=dict(img="val/"))
masks = True  # False trains on boxes alone
size = (1333, 800)  # pictures are scaled to fit this long and short side. None keeps their own size
crop = None  # a side, such as 1024, to train on random squares of the scaled pictures and test on all of each
pixel_range = None  # the values of black and white in pictures of over 8 bits, such as (0, 4095)
model_name = "lisa_pvt_tiny"  # a folder from `lisa linearize` or `lisa train`, or any name from `lisa list`
checkpoint = None  # weights for that name, from timm's train.py. A folder brings its own
epochs = 12
warmup_steps = 500  # a step is 2 images a GPU; keep this under a tenth of the run

from lisa_models.mm import describe_backbone  # noqa: E402

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]
env_cfg = dict(allow_tf32=True)  # on a GPU; in plain fp32 the attention kernels are at their slowest

host = describe_backbone(model_name, drop_path_rate=0.1)
is_vit = len(host["widths"]) == 1  # it has one scale, from which the neck makes five
finest = host["strides"][0] / 4 if is_vit else host["strides"][0]
strides = [finest * 2**level for level in range(5)]
extractor = dict(featmap_strides=strides[:4], finest_scale=14 * finest)

model = dict(
    data_preprocessor=dict(mean=host["mean"], std=host["std"], pad_size_divisor=host["strides"][-1]),
    backbone=dict(host["backbone"], _delete_=True),
    neck=dict(in_channels=host["widths"]),
    rpn_head=dict(anchor_generator=dict(strides=strides, center_offset=0.5 if is_vit else 0.0)),
    roi_head=dict(
        bbox_roi_extractor=extractor,
        bbox_head=dict(num_classes=len(classes)),
        mask_roi_extractor=extractor,
        mask_head=dict(num_classes=len(classes)),
    ),
)
if checkpoint:
    model["backbone"].update(init_cfg=dict(type="Pretrained", checkpoint=checkpoint))
if is_vit:
    model["neck"] = dict(_delete_=True, type="SimpleFeaturePyramid", in_channels=host["widths"][0])
if not masks:
    model["roi_head"].update(mask_roi_extractor=None, mask_head=None)

load = dict(type="LoadImageFromFile", imdecode_backend="lisa", pixel_range=pixel_range)
annotate = dict(type="LoadAnnotations", with_bbox=True, with_mask=masks)
resize = dict(type="Resize", keep_ratio=True, **(dict(scale=size) if size else dict(scale_factor=1.0)))
meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
train_pipeline = [load, annotate, resize, dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")]
if crop:
    train_pipeline[3:3] = [
        dict(type="RandomCrop", crop_size=(crop, crop), recompute_bbox=True, allow_negative_crop=True),
        dict(type="FilterAnnotations", keep_empty=False),  # drops slivers, and keeps a crop with no objects
    ]
test_pipeline = [load, resize, annotate, dict(type="PackDetInputs", meta_keys=meta_keys)]

dataset = dict(type="CheckedCocoDataset", data_root=data_root, metainfo=dict(classes=classes))
keep_all = dict(filter_empty_gt=False, min_size=0)  # images that show no object teach the background
train_dataloader = dict(dataset=dict(dataset, pipeline=train_pipeline, filter_cfg=keep_all, **train))
val_dataloader = test_dataloader = dict(dataset=dict(dataset, pipeline=test_pipeline, **val))
val_evaluator = test_evaluator = dict(
    ann_file=f"{data_root}/{val['ann_file']}", metric=["bbox", "segm"] if masks else "bbox"
)

optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=1e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, end=max(2, warmup_steps), by_epoch=False),
    dict(type="MultiStepLR", milestones=[max(1, round(epochs * at / 12)) for at in (8, 11)], by_epoch=True),
]
train_cfg = dict(max_epochs=epochs)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))

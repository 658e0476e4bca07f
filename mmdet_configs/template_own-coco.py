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
checkpoint = None  # a lisa_pvt_tiny classifier, or None to start from scratch
epochs = 12
warmup_steps = 500  # a step is 2 images a GPU; keep this under a tenth of the run

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]

model = dict(
    backbone=dict(
        _delete_=True,
        type="LiSABackbone",
        model_name="lisa_pvt_tiny",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint=checkpoint),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
    roi_head=dict(bbox_head=dict(num_classes=len(classes)), mask_head=dict(num_classes=len(classes))),
)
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
train_dataloader = dict(dataset=dict(dataset, pipeline=train_pipeline, **train))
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

# A pretrained ViT for your own large pictures and masks: trained on crops, and tested whole. Copy this file
# anywhere and edit the first block.
#
#   data_root/images/{training,validation}/NAME.jpg
#   data_root/annotations/{training,validation}/NAME.png   each pixel a class's index, or 255 to ignore it
_base_ = ["mmseg::_base_/default_runtime.py", "mmseg::_base_/schedules/schedule_20k.py"]

data_root = "data/my_dataset"
classes = ["background", "foreground"]  # in the order of their labels, the background included
reduce_zero_label = False  # True if 0 means unlabelled and the classes start at 1
pixel_range = None  # the values of black and white in pictures of over 8 bits, such as (0, 4095)
model_name = "lisa_vit_small_patch14_dinov2"  # or a timm ViT, a Hugging Face name or a saved model's folder
scale = 1.0  # every picture is enlarged by this much, in training and in testing
crop = 512  # the side of a training crop, after scaling
window = None  # None tests on the whole picture; a side such as 1024 slides that window, in less memory
iterations = 20000

from lisa_models.mm import augmented, describe_vit  # noqa: E402

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]
env_cfg = dict(allow_tf32=True)  # on a GPU; in plain fp32 the attention kernels are at their slowest

vit = describe_vit(model_name)
patch = vit["patch"]
crop = -(-crop // patch) * patch  # a ViT would drop a partial patch
window = window and -(-window // patch) * patch

model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=vit["mean"],
        std=vit["std"],
        bgr_to_rgb=True,
        size=(crop, crop),
        test_cfg=dict(size_divisor=patch),
    ),
    backbone=dict(vit["backbone"], out_indices=[-1], out_norm=True),
    # Two rounds of convolution and doubling, as in SETR.
    decode_head=dict(
        type="SETRUPHead",
        in_channels=vit["width"],
        in_index=0,
        channels=128,
        num_convs=2,
        up_scale=2,
        num_classes=len(classes),
        dropout_ratio=0.0,
        norm_cfg=dict(type="SyncBN"),
        # By cross-entropy alone, thin and rare classes are learnt last.
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),  # so that sparse labels do not shrink it
            dict(type="LovaszLoss", reduction="none"),
        ],
    ),
    test_cfg=dict(mode="slide", crop_size=(window, window), stride=(window * 3 // 4,) * 2)
    if window
    else dict(mode="whole"),
)

load = dict(type="LoadImageFromFile", imdecode_backend="lisa", pixel_range=pixel_range)
train_pipeline = [
    load,
    dict(type="LoadAnnotations"),
    dict(type="RandomScaledCrop", crop_size=(crop, crop), ratio_range=(0.7 * scale, 1.4 * scale)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    load,
    dict(type="Resize", scale_factor=float(scale), backend="pillow"),
    dict(type="LoadAnnotations"),  # after the resize, so that the score is taken on the mask as it is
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

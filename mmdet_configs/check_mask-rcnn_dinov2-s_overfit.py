# A check that the pretrained detector learns, sized for a CPU: overfit four COCO images, at low resolution,
# with slim heads and all but the last two blocks frozen. It scores the images that it trains on.
_base_ = "./mask-rcnn_dinov2-s_simple-fpn_1x_coco.py"

images = [2, 3, 4, 5]  # positions in the annotation file
iterations = 320
width = 64

head = dict(in_channels=width, conv_out_channels=width, norm_cfg=dict(num_groups=8))
extractor = dict(out_channels=width, roi_layer=dict(sampling_ratio=2))
model = dict(
    # Pictures this small would otherwise get exact softmax.
    backbone=dict(frozen_stages=10, drop_path_rate=0.0, exact_below=0),
    neck=dict(out_channels=width),
    rpn_head=dict(in_channels=width, feat_channels=width, num_convs=1),
    roi_head=dict(
        bbox_roi_extractor=extractor,
        bbox_head=dict(head, fc_out_channels=256),
        mask_roi_extractor=extractor,
        mask_head=dict(head, num_convs=2),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=200, max_per_img=200), rcnn=dict(sampler=dict(num=64))),
    test_cfg=dict(rpn=dict(nms_pre=200, max_per_img=200)),
)

load = dict(type="LoadImageFromFile")
annotate = dict(type="LoadAnnotations", with_bbox=True, with_mask=True)
resize = dict(type="Resize", scale=(448, 336), keep_ratio=True)
meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
dataset = dict(
    ann_file="annotations/instances_train2017.json",
    data_prefix=dict(img="train2017/"),
    indices=images,
    filter_cfg=None,
)
loader = dict(batch_size=1, num_workers=0, persistent_workers=False)
train_dataloader = dict(
    loader,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=None,
    dataset=dict(dataset, pipeline=[load, annotate, resize, dict(type="PackDetInputs")]),
)
val_dataloader = test_dataloader = dict(
    loader,
    dataset=dict(dataset, pipeline=[load, resize, annotate, dict(type="PackDetInputs", meta_keys=meta_keys)]),
)
val_evaluator = test_evaluator = dict(ann_file=None)  # score against these images alone

optim_wrapper = dict(optimizer=dict(lr=5e-4, fused=True))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end=20, by_epoch=False),
    dict(type="PolyLR", power=0.5, eta_min=0.0, begin=20, end=iterations, by_epoch=False),
]
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=iterations, val_interval=160)
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=160, max_keep_ckpts=1),
    logger=dict(interval=20, log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)

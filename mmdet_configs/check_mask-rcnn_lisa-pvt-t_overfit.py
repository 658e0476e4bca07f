# A check that the stack learns, sized for a CPU: overfit four COCO images from scratch, at low
# resolution and with slim heads. It scores the images that it trains on.
_base_ = "./mask-rcnn_lisa-pvt-t_fpn_1x_coco.py"

images = [2, 3, 4, 5]  # positions in the annotation file
iterations = 400
width = 64

model = dict(
    backbone=dict(drop_path_rate=0.0, out_norm=True),
    neck=dict(out_channels=width),
    rpn_head=dict(in_channels=width, feat_channels=width, anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=width, roi_layer=dict(sampling_ratio=2)),
        bbox_head=dict(in_channels=width, fc_out_channels=256),
        mask_roi_extractor=dict(out_channels=width, roi_layer=dict(sampling_ratio=2)),
        mask_head=dict(in_channels=width, conv_out_channels=width, num_convs=2),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=200, max_per_img=200), rcnn=dict(sampler=dict(num=64))),
    test_cfg=dict(rpn=dict(nms_pre=200, max_per_img=200)),
)

load = dict(type="LoadImageFromFile")
annotate = dict(type="LoadAnnotations", with_bbox=True, with_mask=True)
resize = dict(type="Resize", scale=(256, 192), keep_ratio=True)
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
    dict(type="LinearLR", start_factor=0.01, end=40, by_epoch=False),
    dict(type="PolyLR", power=0.5, eta_min=0.0, begin=40, end=iterations, by_epoch=False),
]
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=iterations, val_interval=200)
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=200, max_keep_ckpts=1), logger=dict(log_metric_by_epoch=False)
)
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)

# A check of what pretrained DINOv2-S brings, sized for a CPU: CamVid's 480x360 frames are enlarged to
# 896x672, trained on in crops and tested whole. Its score is no benchmark result.
_base_ = ["./template_pretrained-vit.py", "./_base_/camvid.py"]

from lisa_models.mm import augmented  # noqa: E402

scale, crop, iterations = 896 / 480, 336, 1000

model = dict(
    data_preprocessor=dict(size=(crop, crop)),
    backbone=dict(frozen_stages=8),
    decode_head=dict(
        num_classes=len(_base_.camvid_classes),
        loss_decode=[dict(type="CrossEntropyLoss"), dict(type="LovaszLoss", reduction="none")],
    ),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(crop_size=(crop, crop), ratio_range=(0.7 * scale, 1.4 * scale))
test_pipeline = _base_.test_pipeline
test_pipeline[1].update(scale_factor=scale)
tta_pipeline = augmented(test_pipeline)
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(_base_.camvid, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(_base_.camvid, pipeline=test_pipeline))

optim_wrapper = dict(optimizer=dict(lr=2e-3, fused=True))
param_scheduler = _base_.camvid_schedule
param_scheduler[1].update(begin=iterations // 2, end=iterations)
train_cfg = dict(max_iters=iterations, val_interval=iterations)
default_hooks = dict(checkpoint=dict(interval=iterations, max_keep_ckpts=1))

# A check that the stack learns from scratch, on still smaller frames. Its score is no benchmark result.
_base_ = "./_base_/fpn_camvid.py"

from lisa_models.mm import augmented  # noqa: E402

# Each class's share of the training pixels, in percent.
shares = [17.3, 23.1, 0.9, 31.9, 4.3, 9.6, 1.2, 1.0, 6.3, 0.5, 0.2]
width, height, batch_size = 128, 96, 4
iterations = 2000

# A sum over the pixels, scaled by their number and not by their weights.
balanced_loss = dict(
    type="CrossEntropyLoss",
    class_weight=[4 * share**-0.5 for share in shares],
    reduction="sum",
    loss_weight=1 / (width * height * batch_size),
)
model = dict(
    data_preprocessor=dict(size=(height, width)),
    backbone=dict(img_size=(height, width)),
    decode_head=dict(loss_decode=[balanced_loss, dict(type="LovaszLoss", reduction="none")]),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].scale = test_pipeline[1].scale = (width, height)
train_pipeline[3].crop_size = (height, width)
colours = dict(brightness_delta=16, contrast_range=(0.75, 1.25), saturation_range=(0.9, 1.1), hue_delta=2)
train_pipeline.insert(-1, dict(type="PhotoMetricDistortion", **colours))
tta_pipeline = augmented(test_pipeline)
train_dataloader = dict(batch_size=batch_size, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

# On so small a batch, the wide stages bear only a fraction of the rate that the head learns best at.
rates = {"stages.0": 0.2, "stages.1": 0.05, "stages.2": 0.02, "stages.3": 0.02, "neck": 0.3}
rates.update({"stages.0.downsample": 1.0, "pos_embed": 1.0, "attn.dwc.": 1.0})
optim_wrapper = dict(
    optimizer=dict(lr=3e-3, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
    paramwise_cfg=dict(custom_keys={name: dict(lr_mult=rate) for name, rate in rates.items()}),
)
param_scheduler = _base_.camvid_schedule
param_scheduler[0].update(end=50)
param_scheduler[1].update(begin=iterations // 2, end=iterations)
train_cfg = dict(max_iters=iterations, val_interval=500)
default_hooks = dict(checkpoint=dict(interval=500, max_keep_ckpts=1))

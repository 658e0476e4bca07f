# A check that the stack learns, sized for a CPU: CamVid from scratch, at low resolution and with a slim
# neck and head. Its score is no benchmark result.
_base_ = "./template_own-masks.py"

from lisa_models.mm import augmented  # noqa: E402

# Each class's share of the training pixels, in percent.
shares = dict(sky=17.3, building=23.1, pole=0.9, road=31.9, pavement=4.3, tree=9.6, sign_symbol=1.2)
shares.update(fence=1.0, car=6.3, pedestrian=0.5, bicyclist=0.2)
width, height, batch_size = 128, 96, 4
iterations = 2000

# A sum over the pixels, scaled by their number and not by their weights.
balanced_loss = dict(
    type="CrossEntropyLoss",
    class_weight=[4 * share**-0.5 for share in shares.values()],
    reduction="sum",
    loss_weight=1 / (width * height * batch_size),
)
model = dict(
    data_preprocessor=dict(size=(height, width)),
    backbone=dict(drop_path_rate=0.0, img_size=(height, width), out_norm=True),
    neck=dict(out_channels=64),
    decode_head=dict(
        in_channels=[64] * 4,
        channels=64,
        num_classes=len(shares),
        dropout_ratio=0.0,
        loss_decode=[balanced_loss, dict(type="LovaszLoss", reduction="none")],
    ),
)

resize = dict(scale=(width, height), keep_ratio=False, interpolation="area")
colours = dict(brightness_delta=16, contrast_range=(0.75, 1.25), saturation_range=(0.9, 1.1), hue_delta=2)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", ratio_range=(1.0, 1.25), **resize),
    dict(type="RandomCrop", crop_size=(height, width)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion", **colours),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", **resize),
    dict(type="LoadAnnotations"),  # after the resize, so that the score is taken at full resolution
    dict(type="PackSegInputs"),
]
tta_pipeline = augmented(test_pipeline)
dataset = dict(data_root="data/camvid", metainfo=dict(classes=list(shares)), reduce_zero_label=True)
train_dataloader = dict(batch_size=batch_size, num_workers=0, dataset=dict(dataset, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(dataset, pipeline=test_pipeline))

# On so small a batch, the wide stages bear only a fraction of the rate that the head learns best at.
rates = {"stages.0": 0.2, "stages.1": 0.05, "stages.2": 0.02, "stages.3": 0.02, "neck": 0.3}
rates.update({"stages.0.downsample": 1.0, "pos_embed": 1.0, "attn.dwc.": 1.0})
optim_wrapper = dict(
    optimizer=dict(lr=3e-3, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
    paramwise_cfg=dict(custom_keys={name: dict(lr_mult=rate) for name, rate in rates.items()}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, end=50, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=iterations // 2, end=iterations, by_epoch=False),
]
train_cfg = dict(max_iters=iterations, val_interval=500)
default_hooks = dict(checkpoint=dict(interval=500, max_keep_ckpts=1))
randomness = dict(seed=0)

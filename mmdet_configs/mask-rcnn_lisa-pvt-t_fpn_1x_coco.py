# Mask R-CNN on LiSA-PVT-T, with PVT's 1x recipe: batch 16 (8 GPUs of 2).
_base_ = [
    "mmdet::_base_/models/mask-rcnn_r50_fpn.py",
    "mmdet::_base_/datasets/coco_instance.py",
    "mmdet::_base_/schedules/schedule_1x.py",
    "mmdet::_base_/default_runtime.py",
]

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook", include_trained=True)]  # the benchmark fixes its split
env_cfg = dict(allow_tf32=True)  # on a GPU; in plain fp32 the attention kernels are at their slowest

model = dict(
    backbone=dict(
        _delete_=True,
        type="LiSABackbone",
        model_name="lisa_pvt_tiny",  # a classifier's folder goes here
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint=None),  # or a checkpoint from timm's train.py
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
)

train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=1e-4))

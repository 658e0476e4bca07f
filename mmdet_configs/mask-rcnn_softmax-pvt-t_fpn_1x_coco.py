# Baseline: PVT-T as published, whose dense backbone has no class token.
_base_ = "./mask-rcnn_lisa-pvt-t_fpn_1x_coco.py"

model = dict(backbone=dict(attention="softmax", class_token=False))

# Baseline: Swin-T as published.
_base_ = "./mask-rcnn_lisa-swin-t_fpn_ms-crop-1x_coco.py"

model = dict(backbone=dict(attention="softmax"))

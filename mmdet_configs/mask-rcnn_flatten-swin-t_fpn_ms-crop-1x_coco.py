# Baseline: FLatten-Swin-T as released, with softmax in its last two stages.
_base_ = "./mask-rcnn_lisa-swin-t_fpn_ms-crop-1x_coco.py"

model = dict(backbone=dict(attention="flatten", linear_stages=(0, 1)))

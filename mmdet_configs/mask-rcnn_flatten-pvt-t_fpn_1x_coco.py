# Baseline: FLatten-PVT-T as released, which keeps PVT's heads.
_base_ = "./mask-rcnn_lisa-pvt-t_fpn_1x_coco.py"

model = dict(backbone=dict(attention="flatten", num_heads=(1, 2, 5, 8)))

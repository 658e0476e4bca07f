_base_ = "./setr_dinov2-s_8xb2-80k_ade20k-518x518.py"

model = dict(
    backbone=dict(model_name="lisa_vit_base_patch14_dinov2", drop_path_rate=0.2),
    decode_head=dict(in_channels=768),
)

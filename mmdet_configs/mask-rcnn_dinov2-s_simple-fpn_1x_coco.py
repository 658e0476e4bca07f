# Mask R-CNN on pretrained DINOv2-S under landmark attention, for 12 epochs: batch 16 (8 GPUs of 2).
_base_ = "./template_pretrained-vit.py"

coco = dict(data_root="data/coco/", metainfo=None)  # COCO's own classes
train_dataloader = dict(
    dataset=dict(
        coco,
        ann_file="annotations/instances_train2017.json",
        data_prefix=dict(img="train2017/"),
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(coco, ann_file="annotations/instances_val2017.json", data_prefix=dict(img="val2017/"))
)
val_evaluator = test_evaluator = dict(ann_file="data/coco/annotations/instances_val2017.json")
custom_hooks = [dict(type="InputCheckHook", include_trained=True)]  # the benchmark fixes its split

model = dict(roi_head=dict(bbox_head=dict(num_classes=80), mask_head=dict(num_classes=80)))

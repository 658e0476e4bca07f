# The same check on boxes alone. The annotation file needs no `segmentation` fields.
_base_ = "./check_mask-rcnn_dinov2-s_overfit.py"

model = dict(roi_head=dict(mask_roi_extractor=None, mask_head=None))
_base_.train_dataloader.dataset.pipeline[1].with_mask = False
_base_.val_dataloader.dataset.pipeline[2].with_mask = False
_base_.test_dataloader.dataset.pipeline[2].with_mask = False
val_evaluator = test_evaluator = dict(metric="bbox")

# Longer and gentler than with masks: at a higher rate, the box head misses the small objects.
iterations = 480
optim_wrapper = dict(optimizer=dict(lr=2.5e-4))
_base_.param_scheduler[1].end = iterations
train_cfg = dict(max_iters=iterations)

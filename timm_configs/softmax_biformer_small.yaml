# ImageNet-1K for timm's train.py, on 8 GPUs: a global batch of 1,024.
model: lisa_biformer_small
model_kwargs: {attention: softmax}
drop_path: 0.15

# The rest is the same in every recipe; docs/imagenet.md gives its sources.
device_modules: [lisa_models]
epochs: 300
batch_size: 128
opt: adamw
opt_eps: 1.0e-8
weight_decay: 0.05
clip_grad: 5.0
sched: cosine
sched_on_updates: true
lr_base: 5.0e-4
lr_base_size: 512
lr_base_scale: linear
warmup_epochs: 20
warmup_lr: 1.0e-6
min_lr: 1.0e-5
aa: rand-m9-mstd0.5-inc1
train_interpolation: bicubic
mixup: 0.8
cutmix: 1.0
smoothing: 0.1
reprob: 0.25

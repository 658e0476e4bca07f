"""What each process of test_distributed.py runs, so that the libraries load only once.

First come three steps of each model, with no unused parameter, and then the `lisa` command that is given.
"""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from lisa_models.pictures.class_folders import read_splits
from lisa_models.runtime.hardware import Precision, choose_hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.training.loading import evaluation_dataset
from lisa_models.training.loop import Trainer
from lisa_models.training.recipe import Recipe
from lisa_models.training.train import build_classifier

HOSTS = {
    "lisa_deit_tiny": {"depth": 2, "embed_dim": 24, "patch_size": 4},
    "lisa_pvt_tiny": {"depths": [1, 1], "embed_dims": [16, 32]},
    "lisa_swin_tiny": {"depths": [1, 1], "embed_dim": 16},
    "lisa_biformer_tiny": {"depths": [1, 1], "embed_dims": [16, 32]},
}
VARIANTS = {
    "default": {},
    "frozen first level": {},
    "one hop": {"truncation": 1},
    "global only": {"alpha": 0},
    "local only": {"alpha": 1},
    "one hop, global only": {"truncation": 1, "alpha": 0},
}


def check(data, host, variant, hardware):
    options = HOSTS[host] | VARIANTS[variant]
    recipe = Recipe(data, model=host, model_kwargs=options, img_size=16, epochs=1, batch_size=8)
    train, val = read_splits(Path(data), 0.2, 0, print)
    model, preprocessing = build_classifier(recipe, train.class_names, print)
    if variant == "frozen first level":
        model.levels()[0].requires_grad_(False)
    datasets = (evaluation_dataset(images, preprocessing) for images in (train, val))
    trainer = Trainer(model, *datasets, recipe, hardware, Reporter(quiet=True))
    trainer.fit(save=lambda: None)

    for name, parameter in model.named_parameters():
        steps_with_a_gradient = trainer.optimizer.state[parameter].get("step", 0)
        assert steps_with_a_gradient == 3 * parameter.requires_grad, (host, variant, name)
    states = [None, None]
    dist.all_gather_object(states, dict(model.named_parameters()))
    torch.testing.assert_close(*states, rtol=0, atol=0)


if __name__ == "__main__":
    rank, (store, data) = int(os.environ["RANK"]), sys.argv[1:3]
    # torchrun's own store serves one group, and that is the command's.
    dist.init_process_group("gloo", Path(store).as_uri(), rank=rank, world_size=2)
    hardware = replace(choose_hardware("cpu", Precision.fp32), rank=rank, world_size=2)
    for host in HOSTS:
        for variant in VARIANTS:
            check(data, host, variant, hardware)
            if hardware.is_primary:
                print(f"passed: {host}, {variant}")
    dist.destroy_process_group()
    del sys.argv[1:3]
    runpy.run_module("lisa_models", run_name="__main__")

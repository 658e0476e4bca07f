"""Run by torchrun: three conversions, after each of which every process saves its own student."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from lisa_models.cli.app import build_app
from lisa_models.compare import comparison
from lisa_models.convert.fitting import Fitter

RUNS = {
    "steps": ["--steps=6", "--no-report"],
    "again": ["--steps=6", "--no-report"],
    "minutes": ["--minutes=0.02"],
}


def main(teacher, photos, folder):
    last, step = {}, Fitter.tuning_step

    def recording(fitter, images, progress):
        step(fitter, images, progress)
        last.update(student=fitter.student.model.state_dict(), images=images)

    Fitter.tuning_step, comparison.TIMED_PATCHES_PER_SIDE = recording, (4,)
    # One group serves all three, which saves starting torch again.
    dist.init_process_group("gloo")
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    for name, budget in RUNS.items():
        options = [
            *budget,
            "--img-size=16,20",
            "--batch-size=4",
            "--device=cpu",
            "--output",
            f"{folder}/{name}",
        ]
        build_app()(["linearize", teacher, photos, *options], standalone_mode=False)
        torch.save(last, Path(folder, f"{name}-{os.environ['RANK']}.pt"))
    dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])

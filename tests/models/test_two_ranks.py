"""A parameter that feeds no output stops DistributedDataParallel in its second step."""

import subprocess
import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.models.small import create

CASES = [
    ("pvt", {"out_indices": (0, 1)}),
    ("pvt", {"out_indices": (1, 2, 3), "attention": "softmax"}),
    ("swin", {"out_indices": (1, 2, 3), "truncation": 1}),
    ("biformer", {"alpha": 0}),
    ("deit", {"alpha": 1, "global_pool": "avg"}),
]


def train_on_this_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    for family, options in CASES:
        features = create(family, features_only=True, **options).train()
        features.model.levels()[0].requires_grad_(False)
        model = DistributedDataParallel(features, find_unused_parameters=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            sum(y.square().mean() for y in model(torch.randn(2, 3, 32, 64))).backward()
            optimizer.step()
        mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        first_ranks = mine.clone()
        torch.distributed.broadcast(first_ranks, 0)
        assert torch.equal(mine, first_ranks)
        print("agreed", flush=True)
    torch.distributed.destroy_process_group()


def test_pruned_and_frozen_backbones_train_on_two_ranks(pytestconfig, tmp_path):
    command = [sys.executable, "-m", "tests.models.test_two_ranks", tmp_path / "store"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("agreed") == 2 * len(CASES), done.stderr


if __name__ == "__main__":
    torch.set_num_threads(1)  # the ranks are forked, so that torch is imported once
    torch.multiprocessing.start_processes(train_on_this_rank, sys.argv[1:], nprocs=2, start_method="fork")

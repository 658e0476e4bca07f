import os
import pickle

import numpy as np
import pytest
import torch
from mmengine.analysis import FlopAnalyzer
from mmengine.logging import HistoryBuffer
from mmengine.model import BaseModel
from mmengine.runner import CheckpointLoader, Runner
from torch import nn

import lisa_models.mm  # noqa: F401
from lisa_models import LiSAAttention
from lisa_models.layers.softmax import SoftmaxAttention


def test_logged_history_loads_and_torch_stays_strict(tmp_path):
    torch.save({"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(0.5)}, tmp_path / "a.pth")
    checkpoint = CheckpointLoader.load_checkpoint(str(tmp_path / "a.pth"))
    assert (checkpoint["log"].mean(), checkpoint["best"]) == (2.0, 0.5)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "a.pth")


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_checkpoint_that_holds_code_is_refused(tmp_path):
    for content in (Call(os.mkdir, str(tmp_path / "made")), Call(getattr, HistoryBuffer, "__init__")):
        torch.save({"meta": content}, tmp_path / "a.pth")
        with pytest.raises(pickle.UnpicklingError):
            CheckpointLoader.load_checkpoint(str(tmp_path / "a.pth"))
    assert not (tmp_path / "made").exists()


class Recorder(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = nn.Parameter(torch.ones(1)), []

    def forward(self, index, mode):
        self.batches.append(index.tolist())
        return {"loss": self.weight.sum()}


class CountedReads(torch.utils.data.Dataset):
    reads = 0

    def __len__(self):
        return 37

    def __getitem__(self, index):
        self.reads += 1
        return {"index": index}


@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_continues_the_sample_order_without_reading_old_batches(workers, tmp_path):
    def train(iterations, resume):
        runner = Runner(
            Recorder(),
            str(tmp_path),
            train_dataloader={
                "dataset": CountedReads(),
                "batch_size": 3,
                "num_workers": workers,
                "persistent_workers": bool(workers),
                "sampler": {"type": "InfiniteSampler"},
                "collate_fn": {"type": "default_collate"},
            },
            train_cfg={"by_epoch": False, "max_iters": iterations},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
            default_hooks={"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 100}},
            randomness={"seed": 1},
            resume=resume,
        )
        return runner.train().batches, runner.train_dataloader.dataset.reads

    uninterrupted, _ = train(54, resume=False)
    train(50, resume=False)
    resumed, reads = train(54, resume=True)
    assert resumed == uninterrupted[50:]
    assert reads == (0 if workers else 12)  # a worker counts in its own copy


class OnGrid(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, (12, 20))


def counted(layer):
    analyzer = FlopAnalyzer(OnGrid(layer).eval(), torch.randn(1, 240, 64))
    return analyzer.unsupported_ops_warnings(False).uncalled_modules_warnings(False).total()


def test_counts_include_fused_softmax_attention():
    n, c = 240, 64
    assert counted(SoftmaxAttention(c, 2)) == 4 * n * c * c + 2 * n * n * c


def test_counts_include_lisas_walk_and_local_branch():
    n, c, d, h = 240, 64, 32, 2
    projections, convolution, local = 4 * n * c * c, 25 * n * c, 18 * n * c
    gate, walk = 2 * n * c * d + 3 * n * c, 4 * n * c * d + h * d**3 + n * c
    expected = projections + convolution + local + gate + walk
    # The slack is for a few elementwise passes, and is under half of the local branch.
    assert counted(LiSAAttention(c, h, use_key_pos=False)) == pytest.approx(expected, abs=5 * n * c)

import os
import pickle
import pkgutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.analysis import FlopAnalyzer
from mmengine.logging import HistoryBuffer
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import CheckpointLoader, Runner
from mmengine.utils.dl_utils import mmcv_full_available
from torch import nn

from lisa_models import LiSAAttention
from lisa_models.errors import InputError
from lisa_models.layers.softmax import SoftmaxAttention
from lisa_models.mm import compat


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


SCHEDULES = [
    {"type": "OneCycleLR", "eta_max": 0.5, "total_steps": 9},
    {
        "type": "OneCycleLR",
        "eta_max": 0.5,
        "total_steps": 9,
        "anneal_strategy": "linear",
        "three_phase": True,
    },
    {"type": "MultiStepLR", "milestones": [1, 3]},
    {"type": "CosineRestartLR", "periods": [3, 6], "restart_weights": [1, 0.5], "eta_min": 0},
    {"type": "CosineAnnealingMomentum", "T_max": 9},
    {"type": "ReduceOnPlateauLR"},
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule["type"])
def test_a_saved_schedule_goes_on_where_it_stopped(schedule, tmp_path):
    def begin():
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)
        return optimizer, PARAM_SCHEDULERS.build(ConfigDict(schedule), default_args={"optimizer": optimizer})

    def advance(optimizer, scheduler):
        for _ in range(2):
            optimizer.step()
            scheduler.step()
        return optimizer.state_dict()["param_groups"]

    first, second = begin(), begin()
    advance(*first)
    torch.save([part.state_dict() for part in first], tmp_path / "a.pth")
    for part, state in zip(second, CheckpointLoader.load_checkpoint(str(tmp_path / "a.pth")), strict=True):
        part.load_state_dict(state)
    assert advance(*second) == advance(*first)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    path = tmp_path / "a.pth"
    torch.save({"weight": torch.ones(9000)}, path)
    whole = path.read_bytes()
    for damaged in (whole[:9000] + bytes(4096) + whole[13096:], whole[:20000]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.pth is damaged"):
            CheckpointLoader.load_checkpoint(str(path))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address of a server for the files in `tmp_path`."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_downloaded_checkpoint_that_holds_code_is_refused(tmp_path, served):
    torch.save({"meta": Call(os.mkdir, str(tmp_path / "made"))}, tmp_path / "a.pth")
    torch.save({"log": HistoryBuffer([1.0, 3.0], [1, 1])}, tmp_path / "b.pth")
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint(f"{served}/a.pth")
    assert not (tmp_path / "made").exists()
    assert CheckpointLoader.load_checkpoint(f"{served}/b.pth")["log"].mean() == 2


def test_mmengine_finds_mmcvs_ops_without_pkgutils_find_loader(monkeypatch):
    monkeypatch.delattr(pkgutil, "find_loader", raising=False)  # as in Python 3.14
    compat._restore_find_loader()
    assert type(revert_sync_batchnorm(nn.SyncBatchNorm(1))) is not nn.SyncBatchNorm
    assert mmcv_full_available()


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

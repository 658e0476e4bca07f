"""Repairs that mmengine 0.10.7 needs on current PyTorch and Python. They last for the process."""

import functools
import importlib.util
import itertools
import math
import pkgutil
from typing import Any

import mmengine.dist.utils
import numpy as np
import torch
from mmengine.analysis import complexity_analysis
from mmengine.analysis.jit_handles import get_shape
from mmengine.dataset import InfiniteSampler
from mmengine.device import get_device
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import IterBasedTrainLoop, Runner
from mmseg.visualization import SegLocalVisualizer

from lisa_models.mm import losses, scoring, tta
from lisa_models.mm.checkpoints import checkpoint_globals, load_checkpoints_safely, save_plain_checkpoints

__all__ = ["apply", "checkpoint_globals"]


@functools.cache
def apply() -> None:
    _restore_find_loader()
    load_checkpoints_safely()
    save_plain_checkpoints()
    _allow_cpu_ranks()
    _resume_without_replay()
    _count_attention()
    _draw_on_any_layout()
    _offer_tf32()
    scoring.repair()
    losses.repair()
    tta.merge_masks_too()


def _restore_find_loader() -> None:
    """mmengine asks `pkgutil.find_loader` whether mmcv has its ops, and Python 3.14 removed that."""
    if not hasattr(pkgutil, "find_loader"):
        vars(pkgutil)["find_loader"] = lambda name: getattr(importlib.util.find_spec(name), "loader", None)


def _allow_cpu_ranks() -> None:
    """Without a GPU, dist_train.sh still selects one, hands it to DDP and keeps SyncBN, which needs one."""
    if get_device() != "cpu":
        return
    wrap_model = Runner.wrap_model

    def start_gloo(backend: str, init_backend: str = "torch", **options: Any) -> None:
        torch.distributed.init_process_group("gloo", **options)

    def wrap_on_cpu(self: Runner, model_wrapper_cfg: dict | None, model: torch.nn.Module) -> torch.nn.Module:
        if self.distributed and not is_model_wrapper(model):
            unused = self.cfg.get("find_unused_parameters", False)
            settings = model_wrapper_cfg or {"broadcast_buffers": False, "find_unused_parameters": unused}
            model_wrapper_cfg, model = {**settings, "device_ids": None}, revert_sync_batchnorm(model)
        return wrap_model(self, model_wrapper_cfg, model)

    mmengine.dist.utils._init_dist_pytorch = start_gloo
    Runner.wrap_model = wrap_on_cpu  # type: ignore[method-assign]


def _offer_tf32() -> None:
    """`env_cfg.allow_tf32`, as timm's scripts set it. In plain fp32 the Triton kernels spill registers."""
    set_up = Runner.setup_env

    def set_up_precision(self: Runner, env_cfg: dict) -> None:
        if "allow_tf32" in env_cfg and torch.cuda.is_available():
            torch.backends.cuda.matmul.allow_tf32 = bool(env_cfg["allow_tf32"])
        set_up(self, env_cfg)

    Runner.setup_env = set_up_precision  # type: ignore[method-assign]


def _resume_without_replay() -> None:
    """A resumed run loads and discards every batch that it has trained on, for hours. Skip their indices."""
    run = IterBasedTrainLoop.run

    def skip_and_run(self: IterBasedTrainLoop) -> Any:
        loader = self.dataloader
        if self.iter > 0 and type(loader.sampler) is InfiniteSampler and loader.batch_size:
            seen = self.iter * loader.batch_size
            loader.sampler.indices = itertools.islice(loader.sampler._indices_of_rank(), seen, None)
            del self.dataloader_iterator  # stops its workers, which have read ahead from the start
            self.dataloader_iterator = itertools.chain(itertools.repeat(None, self.iter), iter(loader))
        return run(self)

    IterBasedTrainLoop.run = skip_and_run  # type: ignore[method-assign]


def _count_attention() -> None:
    """The counter skips fused softmax attention, and the elementwise products of LiSA's local branch."""

    def fused_attention(inputs: list[Any], outputs: list[Any]) -> int:
        query, key, value = map(get_shape, inputs[:3])
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    def dot_product(inputs: list[Any], outputs: list[Any]) -> int:
        return math.prod(get_shape(inputs[0])) if inputs[0].node().kind() == "aten::mul" else 0

    complexity_analysis._DEFAULT_SUPPORTED_FLOP_OPS.update(
        {
            "aten::scaled_dot_product_attention": fused_attention,
            "aten::sum": dot_product,
            "aten::addcmul": lambda inputs, outputs: math.prod(get_shape(outputs[0])),
        }
    )


def _draw_on_any_layout() -> None:
    """browse_dataset.py hands over a transposed picture, on whose copy OpenCV refuses to write labels."""
    draw = SegLocalVisualizer._draw_sem_seg

    def draw_contiguous(self: SegLocalVisualizer, image: np.ndarray, *arguments: Any, **options: Any) -> Any:
        return draw(self, np.ascontiguousarray(image), *arguments, **options)

    SegLocalVisualizer._draw_sem_seg = draw_contiguous

"""Repairs that mmengine needs on current PyTorch and Python. They last for the process."""

import functools
import importlib.util
import itertools
import os
import pickle
import pkgutil
from collections.abc import Callable
from typing import Any

import mmengine.dist.utils
import mmengine.runner.checkpoint
import mmengine.runner.runner
import numpy as np
import torch
from mmengine.dataset import InfiniteSampler
from mmengine.device import get_device
from mmengine.logging import HistoryBuffer
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.optim.scheduler import OneCycleParamScheduler
from mmengine.runner import CheckpointLoader, IterBasedTrainLoop, Runner

from lisa_models.runtime.files import verify_archive

# The methods that a checkpoint refers to, beside the logs and the state of the schedule.
_SAVED_METHODS = {
    HistoryBuffer: ("min", "max", "mean", "current"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}


def replaces(owner: Any, name: str) -> Callable[[Callable], Callable]:
    """Put the decorated function in place of `owner.name`. It gets the original as its first argument."""

    def install(repair: Callable) -> Callable:
        original = getattr(owner, name)

        @functools.wraps(original)
        def repaired(*arguments: Any, **options: Any) -> Any:
            return repair(original, *arguments, **options)

        setattr(owner, name, repaired)
        return repair

    return install


def checkpoint_globals() -> torch.serialization.safe_globals:
    """A context in which torch's safe loader accepts what mmengine saves beside the weights."""

    def saved_method(owner: Any, name: str) -> Any:
        # The file asks for `getattr`. The real one would let it reach any code at all.
        if not isinstance(owner, type) or name not in _SAVED_METHODS.get(owner, ()):
            raise pickle.UnpicklingError(
                f"the checkpoint asks for {owner!r}.{name}, which is not safe to load"
            )
        return getattr(owner, name)

    builders: tuple[Any, Any] = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    return torch.serialization.safe_globals(
        [
            *_SAVED_METHODS,
            *((saved_method, f"{module}.getattr") for module in ("builtins", "__builtin__")),
            # NumPy 2 moved them, and a checkpoint names the place that it was saved with.
            *((f, f"numpy.{core}.multiarray.{f.__name__}") for f in builders for core in ("core", "_core")),
            np.ndarray,
            np.dtype,
            *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
        ]
    )


@CheckpointLoader.register_scheme("", force=True)
def _load_safely(filename: str, map_location: Any) -> Any:
    """Since torch 2.6, `--resume`, test.py and the inferencers end in "Weights only load failed"."""
    filename = os.path.expanduser(filename)
    verify_archive(filename)
    with checkpoint_globals():
        return torch.load(filename, map_location=map_location, weights_only=True)


@replaces(mmengine.runner.checkpoint, "load_url")
def _download_safely(download: Callable, url: str, **options: Any) -> Any:
    with checkpoint_globals():
        return download(url, **options, weights_only=True)


@replaces(mmengine.runner.runner, "save_checkpoint")
def _save_plain(save: Callable, checkpoint: dict, *arguments: Any, **options: Any) -> None:
    """Tools that read no config, such as publish_model.py, call `torch.load` without our repairs.

    It refuses the history of logged values, which the logs hold too, and NumPy's numbers.
    """
    if hub := checkpoint.get("message_hub"):
        checkpoint["message_hub"] = _plain(hub | {"log_scalars": {}})
    save(checkpoint | {"meta": _plain(checkpoint.get("meta", {}))}, *arguments, **options)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


@replaces(Runner, "setup_env")
def _offer_tf32(set_up: Callable, runner: Runner, env_cfg: dict) -> None:
    """`env_cfg.allow_tf32`, as timm's scripts set it. In plain fp32 the Triton kernels spill registers."""
    if "allow_tf32" in env_cfg and torch.cuda.is_available():
        torch.backends.cuda.matmul.allow_tf32 = bool(env_cfg["allow_tf32"])
    set_up(runner, env_cfg)


@replaces(IterBasedTrainLoop, "run")
def _resume_without_replay(run: Callable, loop: IterBasedTrainLoop) -> Any:
    """A resumed run loads and discards every batch that it has trained on, for hours. Skip their indices."""
    loader = loop.dataloader
    replays = type(loader.sampler) is InfiniteSampler and not hasattr(loader.sampler, "skip")  # OneDL's skips
    if replays and loop.iter > 0 and loader.batch_size:
        seen = loop.iter * loader.batch_size
        loader.sampler.indices = itertools.islice(loader.sampler._indices_of_rank(), seen, None)
        del loop.dataloader_iterator  # stops its workers, which have read ahead from the start
        loop.dataloader_iterator = itertools.chain(itertools.repeat(None, loop.iter), iter(loader))
    return run(loop)


# Without a GPU, dist_train.sh still selects one, hands it to DDP and keeps SyncBN, which needs one.
if get_device() == "cpu":

    @replaces(mmengine.dist.utils, "_init_dist_pytorch")
    def _start_gloo(_: Callable, backend: str, init_backend: str = "torch", **options: Any) -> None:
        torch.distributed.init_process_group("gloo", **options)

    @replaces(Runner, "wrap_model")
    def _wrap_on_cpu(wrap: Callable, runner: Runner, model_wrapper_cfg: dict | None, model: Any) -> Any:
        if runner.distributed and not is_model_wrapper(model):
            unused = runner.cfg.get("find_unused_parameters", False)
            settings = model_wrapper_cfg or {"broadcast_buffers": False, "find_unused_parameters": unused}
            model_wrapper_cfg, model = {**settings, "device_ids": None}, revert_sync_batchnorm(model)
        return wrap(runner, model_wrapper_cfg, model)


def _restore_find_loader() -> None:
    """mmengine asks `pkgutil.find_loader` whether mmcv has its ops, and Python 3.14 removed that."""
    if not hasattr(pkgutil, "find_loader"):
        vars(pkgutil)["find_loader"] = lambda name: getattr(importlib.util.find_spec(name), "loader", None)


_restore_find_loader()

"""mmengine's checkpoints and torch's safe loader, which refuses them as they are."""

import functools
import os
import pickle
from typing import Any

import mmengine.runner.checkpoint
import mmengine.runner.runner
import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleParamScheduler
from mmengine.runner import CheckpointLoader

from lisa_models.runtime.files import verify_archive

# The methods that a checkpoint refers to, beside the logs and the state of the schedule.
_SAVED_METHODS = {
    HistoryBuffer: ("min", "max", "mean", "current"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}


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


def load_checkpoints_safely() -> None:
    """Since torch 2.6, `--resume`, test.py and the inferencers end in "Weights only load failed"."""

    def load(filename: str, map_location: Any) -> Any:
        filename = os.path.expanduser(filename)
        verify_archive(filename)
        with checkpoint_globals():
            return torch.load(filename, map_location=map_location, weights_only=True)

    download = mmengine.runner.checkpoint.load_url

    @functools.wraps(download)
    def load_url(url: str, **options: Any) -> Any:
        with checkpoint_globals():
            return download(url, **options, weights_only=True)

    CheckpointLoader.register_scheme("", load, force=True)
    mmengine.runner.checkpoint.load_url = load_url


def save_plain_checkpoints() -> None:
    """Tools that read no config, such as publish_model.py, call `torch.load` without our repairs.

    It refuses the history of logged values, which the logs hold too, and NumPy's numbers.
    """
    save = mmengine.runner.runner.save_checkpoint

    @functools.wraps(save)
    def save_plain(checkpoint: dict, *arguments: Any, **options: Any) -> None:
        if hub := checkpoint.get("message_hub"):
            checkpoint["message_hub"] = _plain(hub | {"log_scalars": {}})
        save(checkpoint | {"meta": _plain(checkpoint.get("meta", {}))}, *arguments, **options)

    mmengine.runner.runner.save_checkpoint = save_plain


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value

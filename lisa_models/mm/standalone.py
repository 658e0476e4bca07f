"""Keeping a run folder free of the place that it was trained in, and of its backbone's source."""

import functools
from pathlib import Path
from typing import Any

import mmengine.runner.runner
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from lisa_models.mm.backbone import LiSABackbone
from lisa_models.storage.mm_runs import last_checkpoint


@functools.cache
def apply() -> None:
    dump_config, init_weights = Runner.dump_config, Runner._init_model_weights
    find_latest = mmengine.runner.runner.find_latest_checkpoint

    def dump_standalone(self: Runner) -> None:
        """Checkpoints copy the same config."""
        for name, backbone in _backbones(self):
            settings: Any = self.cfg
            for part in ("model", *name.split(".")):
                settings = settings.get(part) if hasattr(settings, "get") else None
            if isinstance(settings, dict) and "model_name" in settings:
                settings.update(backbone.standalone_settings())
        dump_config(self)
        self.visualizer.add_config(self.cfg)  # the copy beside the logs, which was written earlier

    def init_unless_resuming(self: Runner) -> None:
        if self._resume and (self._load_from or last_checkpoint(Path(self.work_dir))):
            for _, backbone in _backbones(self):
                backbone._is_init = True  # the checkpoint replaces every weight
        init_weights(self)

    def find_latest_here(folder: str) -> str | None:
        found = last_checkpoint(Path(folder))
        return str(found) if found else find_latest(folder)

    Runner.dump_config = dump_standalone  # type: ignore[method-assign]
    Runner._init_model_weights = init_unless_resuming  # type: ignore[method-assign]
    mmengine.runner.runner.find_latest_checkpoint = find_latest_here


def _backbones(runner: Runner) -> list[tuple[str, LiSABackbone]]:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return [(name, part) for name, part in model.named_modules() if isinstance(part, LiSABackbone)]

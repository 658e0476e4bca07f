"""Taking a config as far as its first step, or building one part of it."""

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, DefaultScope
from mmengine.runner import Runner

import lisa_models.mm  # noqa: F401
from tests.mm.support import SLIM, SLIM_HEADS, copy_template


class FirstStep(Exception):
    pass


class StopAtFirstStep(Hook):
    def before_train_iter(self, *_, **__):
        raise FirstStep

    before_test_iter = before_train_iter


def start(path, folder, changes=None, action=Runner.train):
    config = Config.fromfile(path)
    config.merge_from_dict({**SLIM, "work_dir": str(folder / "run"), "log_level": "ERROR", **(changes or {})})
    if config.default_scope == "mmdet":
        config.merge_from_dict(SLIM_HEADS)
        config.val_dataloader.dataset.pipeline[1].scale = (96, 64)
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    runner = Runner.from_cfg(config)
    runner.register_hook(StopAtFirstStep())
    return action(runner)


def edited(template, root, **settings):
    return Config.fromfile(copy_template(template, root, data_root=root, **settings))


def dataset_of(config, split="val"):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return DATASETS.build(config[f"{split}_dataloader"].dataset)


def said(records):
    return "\n".join(record.getMessage() for record in records if record.levelname == "WARNING")

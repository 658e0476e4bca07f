import functools
import logging
from types import SimpleNamespace

import pytest
from mmengine import Config
from mmengine.logging import MMLogger


@pytest.fixture(scope="package", autouse=True)
def quick_start():
    """Spares each run what would be most of its time.

    mmengine reads a toolbox's whole model index for each `mmseg::` base, runs yapf over the config three
    times, asks the compiler for its version, and collects garbage after reading each dataset.
    """
    find = functools.cache(Config._get_cfg_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Config, "_get_cfg_path", lambda base, child: find(base, "" if "::" in base else child))
        patch.setattr("mmengine.config.config.FormatCode", lambda text, **_: (text, False))
        patch.setattr("mmengine.runner.runner.collect_env", dict)
        patch.setattr("mmengine.dataset.base_dataset.gc", SimpleNamespace(collect=lambda: None))
        yield


@pytest.fixture
def mm_log():
    """The records of a fresh current logger. mmengine's loggers do not propagate, so caplog misses them."""
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    MMLogger.get_instance(f"test-{id(records)}-{len(MMLogger._instance_dict)}").addHandler(handler)
    return records


@pytest.fixture
def benchmarks(real_data, tmp_path, monkeypatch):
    """A working directory with real data where the shipped configs look for it."""
    places = {"ade/ADEChallengeData2016": "ade20k-sample", "coco": "coco-mini", "camvid": "camvid"}
    (tmp_path / "data/ade").mkdir(parents=True)
    for place, name in places.items():
        (tmp_path / "data" / place).symlink_to(real_data / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path

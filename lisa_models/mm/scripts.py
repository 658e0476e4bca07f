"""Repairs for upstream's own scripts, which hold only while one of them runs."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import mmengine.analysis
import numpy as np
from mmengine.runner import Runner

from lisa_models.errors import InputError
from lisa_models.runtime.printing import printable_message

_SPLITS = {"train.py": ("train", "val"), "test.py": ("test",)}


@functools.cache
def apply() -> None:
    _shorten_errors()
    # The script has defined its functions by the time that it reads the config.
    script = vars(sys.modules["__main__"])
    if script.get("get_model_complexity_info") is mmengine.analysis.get_model_complexity_info:
        script["get_model_complexity_info"] = _count_inputs
    if (path := _running_script()) and path.match("mmseg/.mim/tools/analysis_tools/confusion_matrix.py"):
        script["calculate_confusion_matrix"] = _confusion_matrix


def _count_inputs(model: Any, input_shape: Any = None, inputs: Any = None, **options: Any) -> Any:
    """mmseg's get_flops.py passes both a shape and inputs, which mmengine refuses, whatever the model."""
    shape = input_shape if inputs is None else None
    return mmengine.analysis.get_model_complexity_info(model, shape, inputs, **options)


def _confusion_matrix(dataset: Any, masks: list[np.ndarray]) -> np.ndarray:
    """mmseg's knows only built-in classes, overflows past 16 of them, and applies reduce_zero_label twice.

    `masks` are those of `test.py --out`, in the order of their files' names.
    """
    dataset.METAINFO = dataset.metainfo  # where the script goes on to read the names
    count = len(dataset.metainfo["classes"])
    names = [f"{Path(dataset.get_data_info(index)['img_path']).stem}.png" for index in range(len(dataset))]
    if len(names) != len(masks):
        raise InputError(
            f"there are {len(masks)} masks for {len(names)} pictures. Give test.py --out an empty folder, "
            "and each picture a name of its own"
        )
    matrix = np.zeros((count, count))
    for index, mask in zip(np.argsort(names), masks, strict=True):
        true = dataset[int(index)]["data_samples"].gt_sem_seg.data[0].numpy()
        kept = true != dataset.ignore_index
        np.add.at(matrix, (true[kept], mask[kept] - int(dataset.reduce_zero_label)), 1)
    return matrix


def _shorten_errors() -> None:
    """The scripts log some 500 lines before they look for their data, and then print a traceback."""
    from_config, print_traceback = Runner.from_cfg.__func__, sys.excepthook  # type: ignore[attr-defined]

    def find_data_first(runner: type[Runner], cfg: Any) -> Runner:
        if script := _running_script():
            _require_data(cfg, _SPLITS.get(script.name, ()))
        return from_config(runner, cfg)

    def print_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, InputError) and _running_script():
            print(f"error: {printable_message(error)}", file=sys.stderr)
        else:
            print_traceback(kind, error, trace)

    Runner.from_cfg = classmethod(find_data_first)  # type: ignore[method-assign, assignment]
    sys.excepthook = print_error


def _require_data(config: Any, splits: tuple[str, ...]) -> None:
    wanted = (path for split in splits for path in _paths(config.get(f"{split}_dataloader") or {}))
    if missing := [path for path in dict.fromkeys(wanted) if not path.exists()]:
        raise InputError(
            f"the config's data is not in {Path.cwd()}. Put it, or links to it, at "
            f"{', '.join(map(str, missing))}, or correct data_root"
        )


def _running_script() -> Path | None:
    """The toolboxes' scripts are installed under `.mim`. A user's own program keeps its tracebacks."""
    script = Path(sys.argv[0] if sys.argv else "")
    return script if ".mim" in script.parts else None


def _paths(settings: dict) -> Iterator[Path]:
    """What a dataloader reads from this machine's disks, through any wrappers."""
    for inner in settings.get("datasets") or filter(None, [settings.get("dataset")]):
        yield from _paths(inner)
    root = settings.get("data_root") or ""
    for name in [*(settings.get("data_prefix") or {}).values(), settings.get("ann_file")]:
        if name and isinstance(name, str) and "://" not in root + name and not settings.get("backend_args"):
            yield Path(root, name)

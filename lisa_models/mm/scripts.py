"""Short errors from upstream's own scripts, which log some 500 lines before they look for their data."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from mmengine.runner import Runner

from lisa_models.errors import InputError
from lisa_models.printing import printable_message

_SPLITS = {"train.py": ("train", "val"), "test.py": ("test",)}


@functools.cache
def apply() -> None:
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

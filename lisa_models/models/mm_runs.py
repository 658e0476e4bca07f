"""Recognising what mmengine has saved, without importing it."""

import os
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

from lisa_models.errors import InputError
from lisa_models.models.repository import CONFIG_FILE

_MARK = "last_checkpoint"
_CHECKPOINTS = ("iter_*.pth", "epoch_*.pth", "best_*.pth")


def is_run(path: str | os.PathLike) -> bool:
    """A work directory of mmseg or mmdet, or one of its checkpoints."""
    path = Path(path)
    if path.is_file():
        return path.suffix == ".pth"
    return not (path / CONFIG_FILE).exists() and ((path / _MARK).is_file() or bool(_checkpoints(path)))


def require_toolboxes(run: str | os.PathLike) -> None:
    if missing := [name for name in ("mmengine", "mmcv", "mmseg", "mmdet") if not find_spec(name)]:
        raise InputError(
            f"{run} is not a saved model's folder. If mmseg or mmdet wrote it, it needs {missing[0]}, "
            "which is missing. Run: lisa mm install"
        )


def last_checkpoint(folder: Path) -> Path | None:
    """mmengine records an absolute path, which leads elsewhere once the folder is moved or copied."""
    if not (folder / _MARK).is_file():
        return None
    name = PureWindowsPath(os.fsdecode((folder / _MARK).read_bytes()).strip()).name  # splits at / too
    return folder / name if (folder / name).is_file() else None


def checkpoint_of(run: Path) -> Path:
    if run.is_file():
        return run
    found = _checkpoints(run)
    if chosen := last_checkpoint(run) or (len(found) == 1 and found[0]):
        return chosen
    if not found:
        raise InputError(f"{run} holds no checkpoint. Restore one, or name the .pth file itself")
    raise InputError(f"{run} does not say which checkpoint is its last. Name one, such as {found[-1]}")


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(path for pattern in _CHECKPOINTS for path in folder.glob(pattern))

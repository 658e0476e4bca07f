"""Recognising and reading what mmengine has saved, without importing it."""

import ast
import os
import re
from collections.abc import Container
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath
from typing import Any

from lisa_models.errors import InputError
from lisa_models.storage.repository import CONFIG_FILE, HUB_PREFIX

_MARK = "last_checkpoint"
_CHECKPOINTS = ("iter_*.pth", "epoch_*.pth", "best_*.pth")
# Given any other dotted name, a registry would import and call it.
_REGISTERED_NAME = re.compile(r"((mmseg|mmdet|mmcv|mmengine)\.)?\w+")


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


def read_settings(text: str, names: Container[str]) -> dict[str, Any]:
    """Some settings of a config that mmengine wrote, which is never run. Raises `ValueError` on any code."""
    try:
        return {
            target.id: _literal(statement.value)
            for statement in ast.parse(text).body
            if isinstance(statement, ast.Assign)
            and isinstance(target := statement.targets[0], ast.Name)
            and target.id in names
        }
    except (SyntaxError, TypeError) as error:
        raise ValueError(error) from None


def _literal(node: ast.expr) -> Any:
    """As `ast.literal_eval`, with the `dict(...)` that mmengine writes."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=arguments, keywords=keywords):
            return _checked(dict(*map(_literal, arguments)) | {k.arg: _literal(k.value) for k in keywords})
        case ast.Dict(keys=keys, values=values):
            return _checked({key and _literal(key): _literal(v) for key, v in zip(keys, values, strict=True)})
        case ast.List(elts=items):
            return [_literal(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_literal(item) for item in items)
        case ast.Name(id="inf"):
            return float("inf")
        case ast.Call():
            raise ValueError(ast.unparse(node))
    return ast.literal_eval(node)


def _checked(settings: dict) -> dict:
    if not _REGISTERED_NAME.fullmatch(str(settings.get("type"))):
        raise ValueError(f"type={settings['type']!r}")
    return settings


def saved_name(name: str) -> str:
    """A model's name from a saved config, which may hold timm's older spelling of the Hub's prefix."""
    return HUB_PREFIX + name.removeprefix("hf_hub:") if name.startswith("hf_hub:") else name

"""Reading the settings and the last scores that timm's, mmseg's and mmdet's `train.py` leave in a folder."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lisa_models.errors import InputError
from lisa_models.storage.mm_runs import read_settings
from lisa_models.storage.repository import one_line

MM_SETTINGS = (
    *("model", "train_cfg", "optim_wrapper", "param_scheduler", "train_dataloader", "val_dataloader"),
    *("load_from", "resume"),
)
_TIMM_ARGUMENTS, _MM_SCALARS = "args.yaml", "*/vis_data/scalars.json"
_METHODS = {"FPNHead": "fpn", "UPerHead": "upernet", "MaskRCNN": "mask-rcnn"}
# The name in mmengine's log, and the factor that makes a percentage of it.
_MM_SCORES = {
    "mIoU": ("mIoU", 1),
    "mAcc": ("mAcc", 1),
    **{
        f"{kind} AP{overlap}": (f"coco/{logged}_mAP{overlap and '_'}{overlap}", 100)
        for kind, logged in (("box", "bbox"), ("mask", "segm"))
        for overlap in ("", "50", "75")
    },
}


@dataclass(frozen=True)
class Run:
    folder: Path
    method: str  # "classifier", or a segmentor or detector as our configs' names spell it
    model: str
    options: dict[str, Any]  # the model's, or its backbone's
    settings: dict[str, Any]  # timm's arguments, or mmengine's config
    scores: dict[str, float]  # in percent, at the last validation
    done: int  # epochs or steps at that validation
    total: int
    unit: str
    source: str  # what the logs cannot vouch for: a classifier's data, or a backbone's weights
    ranks: int | None = None  # timm does not record them


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Every run in these folders, or at any depth below them."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (runs := list(_run_folders(folder))):
            raise InputError(
                f"{folder} holds no run of timm's, mmseg's or mmdet's train.py. Name the folder with timm's "
                f"{_TIMM_ARGUMENTS}, a --work-dir that has logged a step, or a folder above them"
            )
        found |= {run.resolve(): run for run in runs}
    return [_read(folder) for folder in found.values()]


def weights_of(backbone: dict[str, Any]) -> str | None:
    """What a backbone's settings say that it starts from."""
    steps = backbone.get("init_cfg") or {}
    sources = (
        step.get("checkpoint") or step.get("model")
        for step in (steps if isinstance(steps, list) else [steps])
    )
    return next(filter(None, sources), None)


def _run_folders(top: Path) -> Iterator[Path]:
    for name, subfolders, files in os.walk(top):
        subfolders.sort()
        if _TIMM_ARGUMENTS in files or any(Path(name).glob(_MM_SCALARS)):
            yield Path(name)


def _read(folder: Path) -> Run:
    try:
        return _read_timm(folder) if (folder / _TIMM_ARGUMENTS).is_file() else _read_mm(folder)
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError, csv.Error) as error:
        raise InputError(
            f"the logs in {folder} cannot be read ({one_line(error)}). Restore them, or leave that run out"
        ) from None


def _read_timm(folder: Path) -> Run:
    settings, summary = yaml.safe_load((folder / _TIMM_ARGUMENTS).read_bytes()), folder / "summary.csv"
    scores, done, header = {}, 0, []
    lines = summary.read_text().split("\n")[:-1] if summary.is_file() else []  # a kill may cut the last
    for cells in csv.reader(lines):
        if cells[:1] == ["epoch"]:  # a resumed run writes it again
            header = cells
        elif top1 := dict(zip(header, cells, strict=False)).get("eval_top1"):
            scores, done = {"top-1": float(top1)}, int(cells[0]) + 1
    return Run(
        folder,
        method="classifier",
        model=settings["model"],
        options=settings["model_kwargs"] or {},
        settings=settings,
        scores=scores,
        done=done,
        total=settings["epochs"],
        unit="epoch",
        source=f"on {settings.get('data_dir') or settings.get('data') or settings.get('dataset')}",
    )


def _read_mm(folder: Path) -> Run:
    """Each start of train.py has a folder named by its time. The last that has a score stands for the run."""
    starts = {path.parents[1]: _last_validation(path) for path in sorted(folder.glob(_MM_SCALARS))}
    start = [*starts, *filter(starts.get, starts)][-1]
    settings = read_settings((start / "vis_data/config.py").read_text(encoding="utf-8"), MM_SETTINGS)
    model, length, logged = settings["model"], settings["train_cfg"], starts[start]
    kind = model.get("decode_head", model)["type"]
    options = dict(model["backbone"])
    log = (start / f"{start.name}.log").read_text(encoding="utf-8", errors="replace")
    return Run(
        folder,
        method=_METHODS.get(kind, kind),
        model=options.get("model_name", options["type"]),
        options=options,
        settings=settings,
        scores={
            name: round(scale * logged[key], 2) for name, (key, scale) in _MM_SCORES.items() if key in logged
        },
        done=logged.get("step", 0),
        total=length.get("max_epochs") or length["max_iters"],
        unit="epoch" if length.get("max_epochs") else "step",
        source=f"from {weights_of(options) or 'scratch'}",
        ranks=int(re.findall(r"GPU number: (\d+)", log)[0]),
    )


def _last_validation(scalars: Path) -> dict[str, Any]:
    for line in reversed(scalars.read_bytes().splitlines()):
        with suppress(ValueError):  # a kill may cut the last line
            logged = json.loads(line)
            if any(key in logged for key, _ in _MM_SCORES.values()):
                return logged
    return {}

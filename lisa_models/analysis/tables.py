"""`lisa tables`: reading the runs of timm, mmseg and mmdet, and placing them in the paper's rows."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import yaml

from lisa_models.analysis.paper import DEIT_SMALL_RIVALS, DETECTION, PAPER_ROWS, SEGMENTATION
from lisa_models.errors import InputError
from lisa_models.shipped_configs import config_folder
from lisa_models.storage.mm_runs import read_settings, require_toolboxes
from lisa_models.storage.repository import one_line

_MM_SETTINGS = (
    *("model", "train_cfg", "optim_wrapper", "param_scheduler", "train_dataloader", "val_dataloader"),
    *("load_from", "resume"),
)
_TIMM_ARGUMENTS, _MM_SCALARS = "args.yaml", "*/vis_data/scalars.json"
_METHODS = {"FPNHead": "fpn", "UPerHead": "upernet", "MaskRCNN": "mask-rcnn"}
# Each score's name in mmengine's log. COCO's are shares there, and the others percentages.
_PRECISIONS = {
    f"{kind} AP{overlap}": f"coco/{logged}_mAP_{overlap}".rstrip("_")
    for kind, logged in (("box", "bbox"), ("mask", "segm"))
    for overlap in ("", "50", "75")
}
_MM_SCORES = {"mIoU": "mIoU", "mAcc": "mAcc"} | _PRECISIONS
# timm's defaults, which no recipe repeats. Any other value makes another experiment.
_TIMM_DEFAULTS = {
    **dict.fromkeys(["lr", "img_size", "input_size", "crop_pct"]),
    **{"pretrained": False, "initial_checkpoint": "", "model_ema": False, "num_classes": 1000},
    **{"train_split": "train", "val_split": "validation"},
}
# They change where and how fast a run goes, and not what it learns. The total batch is compared by itself.
_TIMM_FREE = ("model_kwargs", "device_modules", "batch_size")
_MM_FREE = (
    *("data_root", "backend_args", "batch_size", "accumulative_counts", "num_workers", "persistent_workers"),
    *("val_interval", "with_cp", "init_cfg", "pretrained", "loss_scale", "dtype", "fused", "_scope_"),
    "resume",
)
# LiSABackbone's own arguments. The rest go to the model.
_ADAPTER = (
    *("type", "model_name", "out_indices", "frozen_stages", "with_cp", "norm_eval", "out_norm", "sync_bn"),
    *("init_cfg", "pretrained", "linearize", "_delete_"),
)
_RECIPE_RANKS = 8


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
    ranks: int = 1  # timm does not record them


@dataclass(frozen=True)
class Row:
    method: str
    model: str
    attention: str
    paper: dict[str, float | None]  # None where the paper gives no figure
    runs: list[Run] = field(default_factory=list)

    @property
    def recipe(self) -> Path:
        """Table 5's attentions take LiSA's recipe, with `--model-kwargs attention=...`."""
        if self.method == "classifier":
            own = config_folder("timm") / f"{self.model.replace('lisa', self.attention)}.yaml"
            return own if own.is_file() else own.with_name(f"{self.model}.yaml")
        _, host, size = self.model.split("_")
        folder = config_folder("mmdet" if self.method == "mask-rcnn" else "mmseg")
        return next(folder.glob(f"{self.method}_{self.attention}-{host}-{size[0]}_*.py"))


def paper_tables() -> dict[str, list[Row]]:
    top1 = {("classifier", *key): (row.top1,) for key, row in PAPER_ROWS.items()}
    rivals = {("classifier", "lisa_deit_small", name): (top,) for name, top in DEIT_SMALL_RIVALS.items()}
    tables: dict[str, tuple[Sequence[str], dict]] = {
        "ImageNet-1K (the paper's Tables 1 and 2)": (["top-1"], top1),
        "ADE20K (the paper's Tables 2 and 3)": (["mIoU", "mAcc"], SEGMENTATION),
        "COCO (the paper's Table 4)": (list(_PRECISIONS), DETECTION),
        "Other attentions on ImageNet-1K (the paper's Table 5)": (["top-1"], rivals),
    }
    return {
        title: [
            Row(method, model, attention, dict(zip(names, scores, strict=True)))
            for (method, model, attention), scores in rows.items()
        ]
        for title, (names, rows) in tables.items()
    }


def place(runs: Sequence[Run], tables: dict[str, list[Row]]) -> list[tuple[Run, list[str]]]:
    """Add each run to its row. Returns the runs that belong in none, each with the reasons."""
    rows = {(row.method, row.model, row.attention): row for table in tables.values() for row in table}
    others = []
    for run in runs:
        departures = _timm_departures if run.method == "classifier" else _mm_departures
        if (row := rows.get((run.method, run.model, run.options.get("attention") or "lisa"))) is None:
            others.append((run, [f"the paper has no such row: {run.method}, {run.model}"]))
        elif reasons := list(departures(run, row)):
            others.append((run, reasons))
        else:
            row.runs.append(run)
    return others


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
    starts = {path.parents[1]: _last_scores(path) for path in sorted(folder.glob(_MM_SCALARS))}
    start = max(starts, key=lambda one: (bool(starts[one][0]), one))
    settings = read_settings((start / "vis_data/config.py").read_text(encoding="utf-8"), _MM_SETTINGS)
    model, length, (scores, done) = settings["model"], settings["train_cfg"], starts[start]
    kind = model.get("decode_head", model)["type"]
    options = dict(model["backbone"])
    log = (start / f"{start.name}.log").read_text(encoding="utf-8", errors="replace")
    return Run(
        folder,
        method=_METHODS.get(kind, kind),
        model=options.get("model_name", options["type"]),
        options=options,
        settings=settings,
        scores=scores,
        done=done,
        total=length.get("max_epochs") or length["max_iters"],
        unit="epoch" if length.get("max_epochs") else "step",
        source=f"from {_weights_of(options) or 'scratch'}",
        ranks=int(re.findall(r"GPU number: (\d+)", log)[0]),
    )


def _last_scores(scalars: Path) -> tuple[dict[str, float], int]:
    """Those of the last validation, and its step or epoch."""
    for line in reversed(scalars.read_bytes().splitlines()):
        with suppress(ValueError):  # a kill may cut the last line
            logged = json.loads(line)
            scores = {
                name: round(logged[key] * (100 if name in _PRECISIONS else 1), 2)
                for name, key in _MM_SCORES.items()
                if key in logged
            }
            if scores:
                return scores, logged.get("step", 0)
    return {}, 0


def _weights_of(backbone: dict[str, Any]) -> str | None:
    """What a backbone's settings say that it starts from."""
    given = backbone.get("init_cfg") or {}
    steps = given if isinstance(given, list) else [given]
    return next(filter(None, (step.get("checkpoint") or step.get("model") for step in steps)), None)


def _timm_departures(run: Run, row: Row) -> Iterator[str]:
    wanted = _TIMM_DEFAULTS | yaml.safe_load(row.recipe.read_text())
    wanted["model"] = _resolved(run.model, wanted["model_kwargs"] | {"attention": row.attention})
    used = {key: run.settings.get(key) for key in wanted}
    used |= {"num_classes": run.settings["num_classes"] or 1000, "model": _resolved(run.model, run.options)}
    return _differences(used, wanted, _TIMM_FREE)


def _mm_departures(run: Run, row: Row) -> Iterator[str]:
    require_toolboxes(run.folder)
    from mmengine import Config

    recipe = Config.fromfile(row.recipe, import_custom_modules=False).to_dict()
    used = _comparable(run.settings, run.ranks) | {"pretrained backbone": bool(_weights_of(run.options))}
    return _differences(used, _comparable(recipe, _RECIPE_RANKS) | {"pretrained backbone": True}, _MM_FREE)


def _comparable(config: dict[str, Any], ranks: int) -> dict[str, Any]:
    model, optimiser = config["model"], config["optim_wrapper"]
    backbone = {key: value for key, value in model["backbone"].items() if key in _ADAPTER and value}
    options = {key: value for key, value in model["backbone"].items() if key not in _ADAPTER}
    # A model folder brings its own size, which only sizes the tables, and its classifier's pool.
    resolved = _resolved(backbone["model_name"], options, ("img_size", "global_pool", "drop_rate"))
    batch = ranks * config["train_dataloader"]["batch_size"] * optimiser.get("accumulative_counts", 1)
    return {
        "batch": batch,
        **{name: config.get(name) for name in _MM_SETTINGS},
        "model": model | {"backbone": backbone | resolved},
        "optim_wrapper": optimiser | {"type": None},  # --amp changes it
        "load_from": None if config.get("resume") else config.get("load_from"),
    }


def _resolved(name: str, options: dict[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
    """With the defaults filled in, so that naming one is no departure."""
    try:
        model: Any = timm.create_model(name, **options, device="meta")
    except (TypeError, ValueError):  # such as an attention of the user's own, which is not imported
        return options
    resolved = model.resolved_options()
    return {key: value for key, value in resolved.items() if key not in (*without, "num_classes")}


def _differences(used: Any, wanted: Any, free: tuple[str, ...], name: str = "") -> Iterator[str]:
    """Each as `setting: the run's, not the recipe's`. A run that has none can stand beside the paper's."""
    if isinstance(used, dict) and isinstance(wanted, dict):
        for key in wanted | used:
            if key not in free:
                yield from _differences(used.get(key), wanted.get(key), free, f"{name}.{key}".lstrip("."))
        return
    differs = used != wanted
    if isinstance(used, list | tuple) and isinstance(wanted, list | tuple) and len(used) == len(wanted):
        differs = any(next(_differences(*pair, free, name), None) for pair in zip(used, wanted, strict=True))
    if differs:
        values = f"{used!r}, not {wanted!r}"
        yield f"{name}: {values}" if len(values) < 60 else name

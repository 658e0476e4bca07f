"""Where a run departs from the recipe that we ship for its row of the paper."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import yaml

from lisa_models.analysis.tables.logs import MM_SETTINGS, Run, weights_of
from lisa_models.shipped_configs import config_folder
from lisa_models.storage.mm_runs import require_toolboxes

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
    *(
        "val_interval",
        "with_cp",
        "init_cfg",
        "pretrained",
        "loss_scale",
        "dtype",
        "fused",
        "_scope_",
        "resume",
    ),
)
# LiSABackbone's own arguments. The rest go to the model.
_ADAPTER = (
    *("type", "model_name", "out_indices", "frozen_stages", "with_cp", "norm_eval", "out_norm", "sync_bn"),
    *("init_cfg", "pretrained", "linearize", "_delete_"),
)
_RECIPE_RANKS = 8


def recipe_of(method: str, model: str, attention: str) -> Path:
    """Table 5's attentions take LiSA's recipe, with `--model-kwargs attention=...`."""
    if method == "classifier":
        own = config_folder("timm") / f"{model.replace('lisa', attention)}.yaml"
        return own if own.is_file() else own.with_name(f"{model}.yaml")
    _, host, size = model.split("_")
    folder = config_folder("mmdet" if method == "mask-rcnn" else "mmseg")
    return next(folder.glob(f"{method}_{attention}-{host}-{size[0]}_*.py"))


def departures(run: Run, attention: str) -> list[str]:
    """Each as `setting: the run's, not the recipe's`. A run that has none can stand beside the paper's."""
    recipe = recipe_of(run.method, run.model, attention)
    if run.method == "classifier":
        return list(_differences(*_timm_settings(run, recipe, attention), _TIMM_FREE))
    return list(_differences(*_mm_settings(run, recipe), _MM_FREE))


def _timm_settings(run: Run, path: Path, attention: str) -> tuple[dict, dict]:
    recipe = _TIMM_DEFAULTS | yaml.safe_load(path.read_text())
    used = {key: run.settings.get(key) for key in recipe} | {
        "num_classes": run.settings["num_classes"] or 1000
    }
    options = recipe["model_kwargs"] | {"attention": attention}
    return used | {"model": _resolved(run.model, run.options)}, recipe | {
        "model": _resolved(run.model, options)
    }


def _mm_settings(run: Run, path: Path) -> tuple[dict, dict]:
    require_toolboxes(run.folder)
    from mmengine import Config

    recipe = Config.fromfile(path, import_custom_modules=False).to_dict()
    used = _comparable(run.settings, run.ranks or 1) | {"pretrained backbone": bool(weights_of(run.options))}
    return used, _comparable(recipe, _RECIPE_RANKS) | {"pretrained backbone": True}


def _comparable(config: dict[str, Any], ranks: int) -> dict[str, Any]:
    settings = {name: config.get(name) for name in MM_SETTINGS}
    model, optimiser = config["model"], config["optim_wrapper"]
    backbone = {key: value for key, value in model["backbone"].items() if key in _ADAPTER and value}
    options = {key: value for key, value in model["backbone"].items() if key not in _ADAPTER}
    # A model folder brings its own size, which only sizes the tables, and its classifier's pool.
    resolved = _resolved(backbone["model_name"], options, ("img_size", "global_pool", "drop_rate"))
    batch = ranks * config["train_dataloader"]["batch_size"] * optimiser.get("accumulative_counts", 1)
    return (
        {"batch": batch}
        | settings
        | {
            "model": model | {"backbone": backbone | resolved},
            "optim_wrapper": optimiser | {"type": None},  # --amp changes it
            "load_from": None if config.get("resume") else config.get("load_from"),
        }
    )


def _resolved(name: str, options: dict[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
    """With the defaults filled in, so that naming one is no departure."""
    try:
        model: Any = timm.create_model(name, **options, device="meta")
    except (TypeError, ValueError):  # such as an attention of the user's own, which is not imported
        return options
    resolved = model.resolved_options()
    return {key: value for key, value in resolved.items() if key not in (*without, "num_classes")}


def _differences(used: Any, wanted: Any, free: tuple[str, ...], name: str = "") -> Iterator[str]:
    if isinstance(used, dict) and isinstance(wanted, dict):
        for key in wanted | used:
            if key not in free:
                yield from _differences(used.get(key), wanted.get(key), free, f"{name}.{key}".lstrip("."))
    elif isinstance(used, list | tuple) and isinstance(wanted, list | tuple) and len(used) == len(wanted):
        if any(next(_differences(*pair, free, name), None) for pair in zip(used, wanted, strict=True)):
            yield _difference(name, used, wanted)
    elif used != wanted:
        yield _difference(name, used, wanted)


def _difference(name: str, used: Any, wanted: Any) -> str:
    values = f"{used!r}, not {wanted!r}"
    return f"{name}: {values}" if len(values) < 60 else name

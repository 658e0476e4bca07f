"""What upstream's flags and tools need: `--tta`, `--out`, the analysis scripts, and errors in one line."""

import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mmengine.analysis
import numpy as np
import torch
from mmcv.ops import batched_nms
from mmdet.models.test_time_augs import DetTTAModel
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.analysis import complexity_analysis
from mmengine.analysis.jit_handles import get_shape
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from mmseg.visualization import SegLocalVisualizer

from lisa_models.errors import InputError
from lisa_models.mm.compat import replaces
from lisa_models.mm.masks import read_mask
from lisa_models.mm.pictures import records_of
from lisa_models.runtime.printing import printable_message

_SPLITS = {"train.py": ("train", "val"), "test.py": ("test",)}

RATIOS = (0.75, 1.0, 1.25)  # within the scales that the templates train on
_FLIPPED_AXES = {"horizontal": [-1], "vertical": [-2], "diagonal": [-2, -1]}


def augmented(test_pipeline: Sequence[dict]) -> list[dict]:
    """A segmentor's `tta_pipeline`: its test pipeline at three scales, each plain and mirrored."""
    load, *steps = test_pipeline
    choices = []
    for step in steps:
        if step["type"] == "LoadAnnotations":  # after the flip, so that the mask stays as it is
            choices.append([{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)])
        choices.append([_scaled(step, ratio) for ratio in RATIOS] if step["type"] == "Resize" else [step])
    return [load, {"type": "TestTimeAug", "transforms": choices}]


def _scaled(resize: dict, ratio: float) -> dict:
    if "scale" in resize:
        return {**resize, "scale": tuple(round(side * ratio) for side in resize["scale"])}
    return {**resize, "scale_factor": resize["scale_factor"] * ratio}


# mmseg's `--tta` needs one, and the configs that earlier runs saved have none.
Config.tta_pipeline = property(  # type: ignore[attr-defined]
    lambda config: config.get("tta_pipeline") or augmented(config.test_dataloader.dataset.pipeline)
)


@replaces(DetTTAModel, "_merge_single_sample")
def _merge_masks_too(merge_boxes: Callable, model: DetTTAModel, views: list[DetDataSample]) -> DetDataSample:
    """mmdet refuses to merge the views of a detector with masks. Each box that survives keeps its mask."""
    # mmdet's default of 100 would undo a detector's own higher limit.
    longest = max(len(view.pred_instances) for view in views)
    model.tta_cfg["max_per_img"] = max(model.tta_cfg["max_per_img"], longest)
    if "masks" not in views[0].pred_instances:
        return merge_boxes(model, views)
    found = InstanceData.cat([view.pred_instances for view in views])
    if len(found):
        boxes = [view.pred_instances.bboxes for view in views]
        found.bboxes = model.merge_aug_bboxes(boxes, None, [view.metainfo for view in views])
        found.masks = torch.cat([_unflipped_masks(view) for view in views])
        _, kept = batched_nms(found.bboxes, found.scores, found.labels, model.tta_cfg["nms"])
        views[0].pred_instances = found[kept[: model.tta_cfg["max_per_img"]]]
    return views[0]


def _unflipped_masks(view: DetDataSample) -> torch.Tensor:
    masks = view.pred_instances.masks
    return masks.flip(_FLIPPED_AXES[view.flip_direction]) if view.flip else masks


def name_files_apart(runner: Runner) -> None:
    """`test.py --out` and `--show-dir` name a file after its picture's base name, which several may share."""
    names = _file_names(runner.test_dataloader.dataset)
    for metric in getattr(runner.test_evaluator, "metrics", ()):
        metric.file_names = names
    draw = functools.partial(type(runner.visualizer).add_datasample, runner.visualizer)

    def draw_named(name: str, image: np.ndarray, data_sample: Any = None, **options: Any) -> None:
        if own := names.get(path := getattr(data_sample, "img_path", "")):
            name = name.replace(Path(path).name, own)
            if options.get("out_file"):
                options["out_file"] = str(Path(options["out_file"]).with_name(own))
        draw(name, image, data_sample, **options)

    runner.visualizer.add_datasample = draw_named  # type: ignore[method-assign, assignment]


def _file_names(dataset: Any) -> dict[str, str]:
    """By path. Base names where they differ, and else `SUBFOLDER--NAME`, or at worst a number before each."""
    paths = {record["img_path"]: Path(record["img_path"]).absolute() for record in records_of(dataset)}
    depth = len(Path(os.path.commonpath([path.parent for path in paths.values()] or [Path()])).parts)
    for start in (-1, depth):
        names = {given: "--".join(path.parts[start:]) for given, path in paths.items()}
        if len({Path(name).stem.casefold() for name in names.values()}) == len(names):
            return names
    return {given: f"{index}--{name}" for index, (given, name) in enumerate(names.items())}


@replaces(SegLocalVisualizer, "_draw_sem_seg")
def _draw_on_any_layout(draw: Callable, visualizer: Any, image: Any, *arguments: Any, **options: Any) -> Any:
    """browse_dataset.py hands over a transposed picture, on whose copy OpenCV refuses to write labels."""
    return draw(visualizer, np.ascontiguousarray(image), *arguments, **options)


def _count_fused_attention(inputs: list[Any], outputs: list[Any]) -> int:
    query, key, value = map(get_shape, inputs[:3])
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _count_dot_product(inputs: list[Any], outputs: list[Any]) -> int:
    return math.prod(get_shape(inputs[0])) if inputs[0].node().kind() == "aten::mul" else 0


# The counter skips fused softmax attention, and the elementwise products of LiSA's local branch.
complexity_analysis._DEFAULT_SUPPORTED_FLOP_OPS |= {
    "aten::scaled_dot_product_attention": _count_fused_attention,
    "aten::sum": _count_dot_product,
    "aten::addcmul": lambda inputs, outputs: math.prod(get_shape(outputs[0])),
}


def _count_inputs(model: Any, input_shape: Any = None, inputs: Any = None, **options: Any) -> Any:
    """mmseg's get_flops.py passes both a shape and inputs, which mmengine refuses, whatever the model."""
    shape = input_shape if inputs is None else None
    return mmengine.analysis.get_model_complexity_info(model, shape, inputs, **options)


def _confusion_matrix(dataset: Any, folder: Path) -> np.ndarray:
    """mmseg's knows only built-in classes, overflows past 16 of them, and applies reduce_zero_label twice."""
    dataset.METAINFO = dataset.metainfo  # where the script goes on to read the names
    matrix, names = np.zeros([len(dataset.metainfo["classes"])] * 2), _file_names(dataset)
    for sample in (dataset[index]["data_samples"] for index in range(len(dataset))):
        predicted = read_mask(folder / f"{Path(names[sample.img_path]).stem}.png").labels
        true = sample.gt_sem_seg.data[0].numpy()
        kept = true != dataset.ignore_index
        np.add.at(matrix, (true[kept], predicted[kept] - int(dataset.reduce_zero_label)), 1)
    return matrix


@replaces(sys, "excepthook")
def _print_in_one_line(print_traceback: Callable, kind: type, error: BaseException, trace: Any) -> None:
    if isinstance(error, InputError) and _running_script():
        print(f"error: {printable_message(error)}", file=sys.stderr)
    else:
        print_traceback(kind, error, trace)


@replaces(Runner, "__init__")
def _find_data_first(set_up: Callable, runner: Runner, *arguments: Any, **options: Any) -> None:
    """The scripts log some 500 lines before they look for their data."""
    splits = _SPLITS.get(script.name, ()) if (script := _running_script()) else ()
    wanted = (path for split in splits for path in _paths(options.get(f"{split}_dataloader") or {}))
    if missing := [path for path in dict.fromkeys(wanted) if not path.exists()]:
        raise InputError(
            f"the config's data is not in {Path.cwd()}. Put it, or links to it, at "
            f"{', '.join(map(str, missing))}, or correct data_root"
        )
    set_up(runner, *arguments, **options)


def _paths(settings: dict) -> Iterator[Path]:
    """What a dataloader reads from this machine's disks, through any wrappers."""
    for inner in settings.get("datasets") or filter(None, [settings.get("dataset")]):
        yield from _paths(inner)
    root = settings.get("data_root") or ""
    for name in [*(settings.get("data_prefix") or {}).values(), settings.get("ann_file")]:
        if name and isinstance(name, str) and "://" not in root + name and not settings.get("backend_args"):
            yield Path(root, name)


def _running_script() -> Path | None:
    """The toolboxes' scripts are installed under `.mim`. A user's own program keeps its tracebacks."""
    script = Path(sys.argv[0] if sys.argv else "")
    return script if ".mim" in script.parts else None


def _repair_running_script() -> None:
    """It has defined its functions by the time that it reads the config, which imports this module."""
    script = vars(sys.modules["__main__"])
    if script.get("get_model_complexity_info") is mmengine.analysis.get_model_complexity_info:
        script["get_model_complexity_info"] = _count_inputs
    if (path := _running_script()) and path.match("mmseg/.mim/tools/analysis_tools/confusion_matrix.py"):
        folder = Path(script["parse_args"]().prediction_path)
        script["calculate_confusion_matrix"] = lambda dataset, _: _confusion_matrix(dataset, folder)


_repair_running_script()

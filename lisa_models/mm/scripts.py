"""What upstream's flags and tools need: `--tta`, `--out`, the analysis scripts, and errors in one line."""

import functools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import TracebackType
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
from lisa_models.mm.masks import read_mask
from lisa_models.mm.pictures import records_of
from lisa_models.runtime.printing import printable_message

_SPLITS = {"train.py": ("train", "val"), "test.py": ("test",)}

RATIOS = (0.75, 1.0, 1.25)  # within the scales that the templates train on
_FLIPPED_AXES = {"horizontal": [-1], "vertical": [-2], "diagonal": [-2, -1]}


@functools.cache
def apply() -> None:
    Config.tta_pipeline = property(_tta_pipeline)  # type: ignore[attr-defined]
    _merge_masks_too()
    _count_attention()
    _draw_on_any_layout()
    _shorten_errors()
    # The script has defined its functions by the time that it reads the config.
    script = vars(sys.modules["__main__"])
    if script.get("get_model_complexity_info") is mmengine.analysis.get_model_complexity_info:
        script["get_model_complexity_info"] = _count_inputs
    if (path := _running_script()) and path.match("mmseg/.mim/tools/analysis_tools/confusion_matrix.py"):
        folder = Path(script["parse_args"]().prediction_path)
        script["calculate_confusion_matrix"] = lambda dataset, _: _confusion_matrix(dataset, folder)


def augmented(test_pipeline: Sequence[dict]) -> list[dict]:
    """A segmentor's `tta_pipeline`: its test pipeline at three scales, each plain and mirrored."""
    load, *steps = test_pipeline
    choices = []
    for step in steps:
        if step["type"] == "LoadAnnotations":  # after the flip, so that the mask stays as it is
            choices.append([{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)])
        choices.append([_scaled(step, ratio) for ratio in RATIOS] if step["type"] == "Resize" else [step])
    return [load, {"type": "TestTimeAug", "transforms": choices}]


def _tta_pipeline(config: Config) -> list[dict]:
    """mmseg's `--tta` needs one, and the configs that earlier runs saved have none."""
    return config.get("tta_pipeline") or augmented(config.test_dataloader.dataset.pipeline)


def _scaled(resize: dict, ratio: float) -> dict:
    if "scale" in resize:
        return {**resize, "scale": tuple(round(side * ratio) for side in resize["scale"])}
    return {**resize, "scale_factor": resize["scale_factor"] * ratio}


def _merge_masks_too() -> None:
    """mmdet refuses to merge the views of a detector with masks. Each box that survives keeps its mask."""
    merge_boxes = DetTTAModel._merge_single_sample

    def merge(self: DetTTAModel, views: list[DetDataSample]) -> DetDataSample:
        # mmdet's default of 100 would undo a detector's own higher limit.
        longest = max(len(view.pred_instances) for view in views)
        self.tta_cfg["max_per_img"] = max(self.tta_cfg["max_per_img"], longest)
        if "masks" not in views[0].pred_instances:
            return merge_boxes(self, views)
        found = InstanceData.cat([view.pred_instances for view in views])
        if len(found):
            boxes = [view.pred_instances.bboxes for view in views]
            found.bboxes = self.merge_aug_bboxes(boxes, None, [view.metainfo for view in views])
            found.masks = torch.cat([_unflipped_masks(view) for view in views])
            _, kept = batched_nms(found.bboxes, found.scores, found.labels, self.tta_cfg["nms"])
            views[0].pred_instances = found[kept[: self.tta_cfg["max_per_img"]]]
        return views[0]

    DetTTAModel._merge_single_sample = merge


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


def _count_attention() -> None:
    """The counter skips fused softmax attention, and the elementwise products of LiSA's local branch."""

    def fused_attention(inputs: list[Any], outputs: list[Any]) -> int:
        query, key, value = map(get_shape, inputs[:3])
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    def dot_product(inputs: list[Any], outputs: list[Any]) -> int:
        return math.prod(get_shape(inputs[0])) if inputs[0].node().kind() == "aten::mul" else 0

    complexity_analysis._DEFAULT_SUPPORTED_FLOP_OPS.update(
        {
            "aten::scaled_dot_product_attention": fused_attention,
            "aten::sum": dot_product,
            "aten::addcmul": lambda inputs, outputs: math.prod(get_shape(outputs[0])),
        }
    )


def _draw_on_any_layout() -> None:
    """browse_dataset.py hands over a transposed picture, on whose copy OpenCV refuses to write labels."""
    draw = SegLocalVisualizer._draw_sem_seg

    def draw_contiguous(self: SegLocalVisualizer, image: np.ndarray, *arguments: Any, **options: Any) -> Any:
        return draw(self, np.ascontiguousarray(image), *arguments, **options)

    SegLocalVisualizer._draw_sem_seg = draw_contiguous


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

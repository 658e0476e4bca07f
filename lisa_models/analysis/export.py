"""A model as an ONNX file, which appears only once it has passed its check."""

import importlib.util
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lisa_models.analysis.export_check import Comparison, compare
from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.folder import preprocessing_of
from lisa_models.models.lisa_swin import WindowedBlock
from lisa_models.ops.backends import use_backend

FORMAT_VERSION = 1  # of the metadata
OPSET = 18  # the first with an antialiased Resize
MAX_WEIGHT_BYTES = 2_000_000_000  # protobuf's limit is 2³¹, and the graph needs room too
PACKAGES = ("onnx", "onnxscript", "onnxruntime")


@dataclass(frozen=True)
class Export:
    output_name: str
    fixed_because: str | None  # why height and width are not dynamic
    comparisons: list[Comparison]


def export_onnx(
    model: Any, output: Path, size: tuple[int, int] | None = None, tolerance: float = 1e-4
) -> Export:
    """Write `model`, which is on the CPU in eval mode. `size` is the input size to record and check."""
    _check_request(model, output, tolerance)
    size = size or model.img_size
    if min(size) < (smallest := model.smallest_side()):
        raise InputError(f"this model needs at least {smallest} pixels a side, not {size[0]}x{size[1]}")
    fixed_because = _why_size_is_fixed(model)
    output_name = "logits" if model.num_classes else "features"

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
        draft = Path(scratch) / "model.onnx"
        graph = _convert(model, size if fixed_because else None, output_name)
        graph.metadata_props.update(_metadata(model, size))
        _save(graph, draft)
        comparisons = compare(model, draft, _shapes_to_check(model, size, bool(fixed_because)), tolerance)
        _require_free(output)  # minutes may have passed
        draft.replace(output)
    return Export(output_name, fixed_because, comparisons)


def _check_request(model: Any, output: Path, tolerance: float) -> None:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"exporting needs more packages. Run: pip install {' '.join(missing)}")
    if not isinstance(model, Backbone):
        raise InputError(f"a {type(model).__name__} is not one of our models; `lisa list` shows them")
    if output.suffix != ".onnx":
        raise InputError(f"--output must name a file that ends in .onnx, not {output}")
    _require_free(output)
    if not tolerance >= 0:
        raise InputError(f"--tolerance must be 0 or more, not {tolerance}")
    if (weights := sum(tensor.nbytes for tensor in model.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds 2. "
            "Call torch.onnx.export with external_data=True instead"
        )


def _require_free(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists. Remove it, or choose another --output")


def _why_size_is_fixed(model: Any) -> str | None:
    if any(isinstance(module, WindowedBlock) for module in model.modules()):
        return "windowed linear Swin cuts its border windows to fit each size"
    reasons = (module.why_one_size() for module in model.modules() if hasattr(module, "why_one_size"))
    return next(filter(None, reasons), None)


def _shapes_to_check(model: Any, size: tuple[int, int], fixed: bool) -> list[tuple[int, int, int]]:
    """Batch, height and width: the recorded size, one that needs padding, and the last level's 1 × 2 grid."""
    if fixed:
        return [(1, *size), (3, *size)]
    stride = model.reductions[-1]
    height, width = 6 * stride + 3, 9 * stride + 1
    if (height, width) == size:
        height, width = width, height
    return [(1, *size), (3, height, width), (1, stride, 2 * stride)]


def _convert(model: Any, fixed_size: tuple[int, int] | None, output_name: str) -> Any:
    # The exporter takes a count of 1 for a constant, so the example has several images, windows and regions.
    options = model.resolved_options()
    cells = 2 * max(options.get("window_size") or 7, options.get("n_win") or 7) + 1
    size = fixed_size or (cells * model.reductions[-1], (cells + 2) * model.reductions[-1])
    axes = {0: "batch"} if fixed_size else {0: "batch", 2: "height", 3: "width"}
    with use_backend("portable"), torch.no_grad(), _quiet():
        program = torch.onnx.export(
            model,
            (torch.zeros(2, model.in_chans, *size),),
            input_names=["images"],
            output_names=[output_name],
            dynamic_shapes=(axes,),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        _simplify(program.model)
    return program.model


def _simplify(graph: Any) -> None:
    """The exporter's own optimiser takes minutes, on rewrites that inference engines make anyway."""
    from onnx_ir import passes
    from onnx_ir.passes import common
    from onnxscript import optimizer

    optimizer.inline(graph)
    optimizer.fold_constants(graph)
    passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(graph)


def _save(graph: Any, path: Path) -> None:
    import onnx_ir

    for node in graph.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    onnx_ir.save(graph, path)


def _metadata(model: Any, size: tuple[int, int]) -> dict[str, str]:
    """Every value is JSON."""
    settings = model.pretrained_cfg
    preprocessing = preprocessing_of(model, settings) | {"input_size": (model.in_chans, *size)}
    facts = {
        "format_version": FORMAT_VERSION,
        "architecture": settings["architecture"],
        "preprocessing": preprocessing,
        "class_names": settings.get("label_names") if model.num_classes else None,
        "license": settings.get("license"),
    }
    return {name: json.dumps(value) for name, value in facts.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, at length. The check is what judges the file."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)

"""A script that tries each part of the stack and writes what happened as JSON.

It runs in a process of its own: a mismatched extension can crash the interpreter, and what pip has just
replaced cannot be imported again.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import sys
import tempfile
import traceback
from pathlib import Path


def opencv() -> str:
    return importlib.import_module("cv2").__version__


def ops() -> str:
    """Run a compiled op, and return the CUDA version that the ops were built with."""
    import torch

    # Loaded without its package, so that a fault in mmengine or OpenCV is not blamed on the ops.
    package = importlib.util.find_spec("mmcv")
    spec = package and importlib.machinery.PathFinder.find_spec("_ext", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'mmcv._ext'", name="mmcv._ext")
    spec.name = "mmcv._ext"
    extension = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    cuda_version = extension.get_compiling_cuda_version()
    # Ops that were built for another GPU load, and fail only when they are launched.
    with torch.device("cuda" if cuda_version != "not available" and torch.cuda.is_available() else "cpu"):
        extension.nms(torch.tensor([[0.0, 0.0, 1.0, 1.0]]), torch.ones(1), iou_threshold=0.5, offset=0)
    return cuda_version


def imports() -> None:
    for module in ("mmengine.runner", "mmcv.ops", "mmseg.apis", "mmdet.apis"):
        importlib.import_module(module)


def bases() -> None:
    from mmengine.config import Config

    for scope in ("mmseg", "mmdet"):
        Config.fromstring(f"_base_ = '{scope}::_base_/default_runtime.py'", ".py")


def training() -> None:
    """One step through mmengine's runner, which reaches code that no import does."""
    import torch
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    importlib.import_module("lisa_models.mm")

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.norm = torch.nn.SyncBatchNorm(1)

        def forward(self, inputs: torch.Tensor, mode: str) -> dict:  # type: ignore[override]
            return {"loss": self.norm(inputs).sum()}

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Runner(
            Model(),
            folder,
            train_dataloader=torch.utils.data.DataLoader([{"inputs": torch.ones(1)}] * 2, 2),  # type: ignore[arg-type]
            train_cfg={"by_epoch": False, "max_iters": 1},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
            default_hooks={"checkpoint": None},  # type: ignore[dict-item]
        ).train()


def main(destination: Path) -> None:
    outcomes: dict[str, dict[str, str | None]] = {}
    for step in (opencv, ops, imports, bases, training):
        if step is training and any("error" in outcome for outcome in outcomes.values()):
            break  # it would only repeat their faults
        outcomes[step.__name__] = {"error": "Python crashed", "trace": ""}
        destination.write_text(json.dumps(outcomes))
        try:
            outcomes[step.__name__] = {"value": step()}
        except Exception as error:
            outcomes[step.__name__] = {
                "error": f"{type(error).__name__}: {error}",
                "trace": traceback.format_exc(),
            }
    destination.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

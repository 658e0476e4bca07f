"""Time onnxruntime beside PyTorch, on one thread: python -m tools.onnx_speed FOLDER PICTURES

FOLDER keeps the ONNX files, and those that are missing are exported first. Empty it when the code changes.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import onnxruntime
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models import use_backend
from lisa_models.analysis.bench.meters import median_seconds
from lisa_models.analysis.export.graph import quantise
from lisa_models.analysis.export.subject import Subject, subject_of
from lisa_models.analysis.export.write import Request, export_onnx, outputs_of, read_pictures, runner
from lisa_models.pictures.finding import gather_images
from lisa_models.runtime.files import atomic_write

PRETRAINED = "lisa_vit_small_patch14_dinov2"
FAMILIES = [f"lisa_{family}_tiny" for family in ("deit", "pvt", "swin", "biformer")]
CASES = [*((name, 224, 15) for name in FAMILIES), (PRETRAINED, 224, 15), (PRETRAINED, 672, 5)]  # side, calls
COLUMNS = ("PyTorch", "portable", "PyTorch, bf16", "onnxruntime", "its linear layers", "int8")


def open_model(name: str, side: int) -> Subject:
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=name == PRETRAINED).eval()
    return subject_of(model, (side, side), patches=name == PRETRAINED)


def files_of(name: str, subject: Subject, folder: Path) -> tuple[Path, Path]:
    """In fp32 and in int8."""
    full, small = folder / f"{name}.onnx", folder / f"{name}-int8.onnx"
    if not full.exists():
        export_onnx(subject, Request(full))
    if not small.exists():
        with atomic_write(small) as file:
            file.write(quantise(full.read_bytes()))
    return full, small


def linear_layers_ms(path: Path, images: Tensor) -> float:
    """By onnxruntime's profiler."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = f"{scratch}/profile"
        session = onnxruntime.InferenceSession(path, options)
        for _ in range(3):
            session.run(None, {"images": images.numpy()})
        events = json.loads(Path(session.end_profiling()).read_text())
    microseconds = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["args"]["op_name"] in ("Gemm", "FusedGemm"):
            microseconds[event["name"]].append(event["dur"])
    return sum(map(statistics.median, microseconds.values())) / 1e3


def times(subject: Subject, full: Path, small: Path, count: int) -> list[float]:
    images = torch.randn(1, 3, *subject.size)
    eager = partial(outputs_of, subject)

    def portable(images: Tensor) -> None:
        with use_backend("portable"):
            eager(images)

    ways = eager, portable, partial(in_bf16, subject), runner(full), runner(small)
    *others, in_int8 = (
        1e3 * taken for taken in median_seconds([partial(way, images) for way in ways], count)
    )
    return [*others, linear_layers_ms(full, images), in_int8]


def in_bf16(subject: Subject, images: Tensor) -> tuple[Tensor, ...]:
    with torch.autocast("cpu", torch.bfloat16):
        return outputs_of(subject, images)


def likeness(subject: Subject, full: Path, small: Path, paths: list[Path]) -> list[float]:
    """The mean cosine of the patches with PyTorch's in fp32: for bf16, onnxruntime and int8."""
    ways, cosines = (partial(in_bf16, subject), runner(full), runner(small)), []
    for images in read_pictures(subject, paths):
        wanted = outputs_of(subject, images)[0]
        cosines.append([F.cosine_similarity(way(images)[0].float(), wanted, -1).mean() for way in ways])
    return torch.tensor(cosines).mean(0).tolist()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pictures", type=Path, help="a folder of real ones, for the likeness")
    parser.add_argument("--only", choices=("export", "times", "likeness"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    paths, cases = gather_images([arguments.pictures], print), []
    for name, side, count in CASES:
        subject = open_model(name, side)
        cases.append((name, side, count, subject, files_of(name, subject, arguments.folder)))
    if arguments.only in (None, "times"):
        print_row("Milliseconds", "Side", *COLUMNS)
        for name, side, count, subject, files in cases:
            print_row(f"`{name}`", side, *(f"{ms:,.0f}" for ms in times(subject, *files, count)))
    if arguments.only in (None, "likeness"):
        print_row("Mean cosine", "Side", "PyTorch, bf16", "onnxruntime", "int8")
        for name, side, _, subject, files in cases:
            if name == PRETRAINED:
                print_row(f"`{name}`", side, *(f"{value:.4f}" for value in likeness(subject, *files, paths)))


if __name__ == "__main__":
    main()

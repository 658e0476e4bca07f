"""An ONNX file in onnxruntime, beside its model in PyTorch, where landmark attention is exact softmax."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor

from lisa_models.analysis.bench.meters import median_seconds
from lisa_models.analysis.export import landmarks
from lisa_models.analysis.export.subject import Subject
from lisa_models.errors import InputError
from lisa_models.ops.landmark import placeholder
from lisa_models.pictures.reading import read_normalised

MAX_PICTURES = 16

Shape = tuple[int, int, int]  # batch, height, width
Runner = Callable[[Tensor], list[Tensor]]


class Comparison(NamedTuple):
    """Of a file's outputs with PyTorch's, on some inputs of one shape."""

    shape: Shape
    difference: float  # the largest, as a share of the largest output where that passes 1
    cosines: dict[str, float]  # for each output, the mean over all its vectors
    same_class: float | None  # the share of pictures or pixels
    fullness: float  # see `with_softmax`

    @property
    def place(self) -> str:
        return "batch {}, {}x{}".format(*self.shape)

    @property
    def likeness(self) -> str:
        parts = [f"{name} has a mean cosine of {cosine:.4f}" for name, cosine in self.cosines.items()]
        if self.same_class is not None:
            parts.append(f"{self.same_class:.1%} get the same class")
        return "; ".join(parts)

    def is_like(self, min_cosine: float) -> bool:
        return all(cosine >= min_cosine for cosine in self.cosines.values())


def compare(subject: Subject, run: Runner, inputs: Sequence[Tensor]) -> Comparison:
    differences, cosines, same = [], [], []
    for images in inputs:
        wanted, fullness = with_softmax(subject, images)
        both = list(zip(run(images), wanted, subject.outputs.values(), strict=True))
        differences += [_difference(actual, expected) for actual, expected, _ in both]
        cosines.append(
            [F.cosine_similarity(actual, expected, axis).mean() for actual, expected, axis in both]
        )
        actual, expected, axis = both[0]
        if "logits" in subject.outputs and expected.shape[axis] > 1:
            same.append((actual.argmax(axis) == expected.argmax(axis)).float().mean().item())
    return Comparison(
        shape=(len(images), images.shape[2], images.shape[3]),
        difference=torch.stack(differences).max().item(),
        cosines=dict(zip(subject.outputs, torch.tensor(cosines).mean(0).tolist(), strict=True)),
        same_class=sum(same) / len(same) if same else None,
        fullness=fullness,
    )


@torch.no_grad()
def with_softmax(subject: Subject, images: Tensor) -> tuple[tuple[Tensor, ...], float]:
    """The outputs, and the most tokens in any layer as a share of those from which a file uses landmarks."""
    with placeholder.collecting() as cases:
        outputs = outputs_of(subject, images)
    return outputs, max((tokens / landmarks.limit(case) for case, tokens in cases.items()), default=0)


def _difference(actual: Tensor, expected: Tensor) -> Tensor:
    if not expected.isfinite().all():
        raise InputError("the model's own output is not finite. Export weights from before it diverged")
    if actual.shape != expected.shape:
        raise InputError(
            f"onnxruntime gives the shape {tuple(actual.shape)} and PyTorch {tuple(expected.shape)}. "
            "No file was written; try newer torch and onnxscript"
        )
    return (actual - expected).abs().max() / expected.abs().max().clamp_min(1)


@torch.no_grad()
def seconds_per_call(subject: Subject, path: Path) -> dict[str, float]:
    """Each runtime's median for one picture of the recorded size, on PyTorch's number of threads."""
    images = pattern(subject, (1, *subject.size))
    # PyTorch goes first, because onnxruntime's idle threads spin.
    (in_pytorch,) = median_seconds([partial(subject.module, images)], 15, warm_up=3)
    (in_onnxruntime,) = median_seconds([partial(runner(path), images)], 15, warm_up=3)
    return {"onnxruntime": in_onnxruntime, "PyTorch": in_pytorch}


def outputs_of(subject: Subject, images: Tensor) -> tuple[Tensor, ...]:
    result = subject.module(images)
    return (result,) if isinstance(result, Tensor) else result


def runner(file: Path | bytes) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its failures are raised as well

    def guarded(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise InputError(
                "onnxruntime cannot run the exported model. If the model's own code fixes its size, give "
                f"--fixed-size; or try newer onnxruntime and onnxscript. {error}"
            ) from None

    session = guarded(lambda: onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]))
    return lambda images: [
        torch.from_numpy(output) for output in guarded(lambda: session.run(None, {"images": images.numpy()}))
    ]


def pattern(subject: Subject, shape: Shape) -> Tensor:
    """Noise at four scales, as in a photograph. Plain noise would give landmarks nothing to cluster."""
    (batch, height, width), generator = shape, torch.Generator().manual_seed(0)
    scales = [
        torch.randn(batch, subject.channels, height // step + 1, width // step + 1, generator=generator)
        for step in (1, 8, 32, 128)
    ]
    return torch.stack([F.interpolate(noise, (height, width), mode="bilinear") for noise in scales]).sum(0)


def read_pictures(subject: Subject, paths: Sequence[Path]) -> list[Tensor]:
    """Some from all through the list, each cut to the recorded size and normalised."""
    settings, inputs = subject.facts["preprocessing"], []
    is_bgr = subject.facts.get("channel_order") == "BGR"
    if paths and subject.channels not in (1, 3):
        raise InputError(f"--int8 is checked on pictures, which do not have {subject.channels} channels")
    for index in np.linspace(0, len(paths) - 1, min(len(paths), MAX_PICTURES)).round().astype(int):
        inputs.append(read_normalised(paths[index], subject.size, settings, is_bgr))
    return inputs

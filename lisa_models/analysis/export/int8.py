"""Linear layers in 8 bits, and a check on real pictures of what that costs."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor

from lisa_models.analysis.export.check import outputs_of, runner
from lisa_models.analysis.export.graph import quiet
from lisa_models.analysis.export.subject import Subject
from lisa_models.errors import InputError
from lisa_models.pictures.picture import to_array
from lisa_models.pictures.reading import read_picture

MAX_PICTURES = 16
MIN_WEIGHTS = 2**13  # which leaves out LiSA's gate


class Likeness(NamedTuple):
    pictures: int
    cosines: dict[str, float]  # for each output, over all its vectors
    same_class: float | None  # the share of pictures or pixels

    def __str__(self) -> str:
        parts = [f"{name} has a mean cosine of {cosine:.4f}" for name, cosine in self.cosines.items()]
        if self.same_class is not None:
            parts.append(f"{self.same_class:.1%} get the same class")
        return f"on {self.pictures} picture(s), {'; '.join(parts)}"


def read_pictures(subject: Subject, paths: Sequence[Path]) -> list[Tensor]:
    """Some from all through the list, each cut to the recorded size and normalised."""
    settings, inputs = subject.facts["preprocessing"], []
    if paths and subject.channels not in (1, 3):
        raise InputError(f"--int8 is checked on pictures, which do not have {subject.channels} channels")
    for index in np.linspace(0, len(paths) - 1, min(len(paths), MAX_PICTURES)).round().astype(int):
        picture = read_picture(paths[index], max(subject.size), settings.get("pixel_range"))
        (height, width), (across, down) = subject.size, picture.size
        zoom = max(width / across, height / down)
        left, top = max(0, across - width / zoom) / 2, max(0, down - height / zoom) / 2
        picture = picture.resize((width, height), box=(left, top, across - left, down - top))
        pixels = torch.tensor(to_array(picture, subject.channels)) / 255
        if subject.facts.get("channel_order") == "BGR":
            pixels = pixels.flip(-1)
        pixels = (pixels - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])
        inputs.append(pixels.permute(2, 0, 1)[None].contiguous())
    return inputs


def quantise(path: Path) -> None:
    """In place. Weights get a scale for each output channel, and a layer's input gets one at each call."""
    file = onnx.load(path)
    facts = {entry.key: entry.value for entry in file.metadata_props} | {"precision": json.dumps("int8")}
    large = {weight.name for weight in file.graph.initializer if math.prod(weight.dims) >= MIN_WEIGHTS}
    layers = [node.name for node in file.graph.node if node.op_type == "Gemm" and node.input[1] in large]
    if not layers:
        raise InputError(f"no linear layer has {MIN_WEIGHTS:,} weights, so none would gain. Leave out --int8")
    with quiet():
        renamed = [f"{name}_MatMul" for name in layers]  # the quantiser first rewrites each Gemm
        quantize_dynamic(file, path, ["MatMul"], per_channel=True, nodes_to_quantize=renamed)
    file = onnx.load(path)
    onnx.helper.set_model_props(file, facts)  # without the quantiser's own note, which is not JSON
    onnx.save(file, path)


@torch.no_grad()
def compare(subject: Subject, path: Path, pictures: Sequence[Tensor], min_cosine: float) -> Likeness:
    """Raises unless each output is that like PyTorch's in fp32."""
    run, cosines, same = runner(path), [], []
    for images in pictures:
        both = list(zip(run(images), outputs_of(subject, images), subject.outputs.values(), strict=True))
        cosines.append([F.cosine_similarity(ours, theirs, axis).mean() for ours, theirs, axis in both])
        ours, theirs, axis = both[0]
        if "logits" in subject.outputs and theirs.shape[axis] > 1:
            same.append((ours.argmax(axis) == theirs.argmax(axis)).float().mean().item())
    means = dict(zip(subject.outputs, torch.tensor(cosines).mean(0).tolist(), strict=True))
    likeness = Likeness(len(pictures), means, sum(same) / len(same) if same else None)
    if not all(cosine >= min_cosine for cosine in means.values()):
        raise InputError(
            f"int8 is too unlike fp32: {likeness}, and the least allowed is {min_cosine:g}. "
            "No file was written; leave out --int8, or if you can accept that much, lower --min-cosine"
        )
    return likeness

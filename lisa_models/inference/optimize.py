"""`optimize`: which layers are packed and fused, and in which precision."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.inference import fusion, samples
from lisa_models.inference.linear import DTYPES, PackedLinear, freeze
from lisa_models.layers.hops import HopMixer
from lisa_models.layers.unmodified import is_just
from lisa_models.models.blocks import Block
from lisa_models.models.lisa_swin import SwinTransformer
from lisa_models.runtime.hardware import Hardware, Precision, cpu_has_bf16

MIN_COSINE = 0.999
MIN_SAMPLE_COSINE = 0.99975  # other pictures may lose four times as much as the two samples
MIN_WEIGHTS = 2**13  # below this, a call of oneDNN costs more than it saves


@dataclass(frozen=True)
class Optimization:
    """What `optimize` chose. A result holds it as its `optimization`."""

    precision: str
    cosine: float | None
    """To the original, in bf16 or int8: the worst picture's pooled vector, or its patches' mean if less."""


def optimize(model: Any, precision: str = "auto", *, pictures: Tensor | None = None) -> Any:
    """A copy of `model` for inference on this CPU. It takes and gives the same tensors, at any size.

    The copy cannot be trained or moved, and has no state dict. Where there is nothing to gain, as on a GPU
    or in a network without transformer blocks, the result is `model` itself.

    Args:
        model: one of ours, or a transformer of any library, in fp32. Call `linearize` first, if at all.
        precision: `"auto"` takes bf16 if this CPU has it and the features keep a cosine of 0.999, and
            otherwise fp32. `"fp32"`, `"bf16"` and `"int8"` are taken as given.
        pictures: a normalised batch on which that cosine is measured. By default it is two
            photographs, which must keep 0.99975, and a Swin stays in fp32.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module; got {type(model).__name__}")
    if precision not in ("auto", *DTYPES):
        raise InputError(f"precision takes auto, {', '.join(DTYPES)}; not {precision!r}.")
    if hasattr(model, "optimization"):
        raise InputError("this model is optimized already. Give optimize() the original.")
    is_plain = all(x.is_cpu and x.dtype == torch.float32 for x in model.parameters())
    if not (is_plain and torch.backends.mkldnn.is_available() and any(_worth_packing(model))):
        return model
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        # The steps below replace modules and write to no tensor, so for now the weights can be shared.
        original = copy.deepcopy(model, {id(x): x for x in model.parameters()}).eval()
        if precision != "auto":
            return _optimized(original, precision, pictures)
        # Rounding can flip single patches of a Swin, on few pictures and not on the samples.
        if cpu_has_bf16() and (pictures is not None or not isinstance(model, SwinTransformer)):
            in_bf16 = _optimized(original, "bf16", pictures)
            if (in_bf16.optimization.cosine or 0) >= (MIN_SAMPLE_COSINE if pictures is None else MIN_COSINE):
                return in_bf16
        return _optimized(original, "fp32", pictures)


def optimize_for(hardware: Hardware, *models: Any) -> tuple[list[Any], Precision]:
    """The models as a command runs them, all in one precision, and that precision."""
    if hardware.device.type != "cpu" or hardware.scoring_precision == Precision.fp16:
        return list(models), hardware.scoring_precision
    results = [optimize(model, hardware.asked_precision.value) for model in models]
    if hardware.asked_precision != Precision.auto:
        return results, hardware.asked_precision
    if all(_is_in_bf16(result) for result in results):
        return results, Precision.bf16
    if any(_is_in_bf16(result) for result in results):
        results = [optimize(model, "fp32") for model in models]
    return results, Precision.fp32


def _is_in_bf16(model: Any) -> bool:
    return hasattr(model, "optimization") and model.optimization.precision == "bf16"


def _optimized(original: Any, precision: str, pictures: Tensor | None) -> Any:
    packed = {id(linear): PackedLinear(linear, precision) for linear in _worth_packing(original)}
    model = copy.deepcopy(original, dict(packed)).requires_grad_(False)
    for name, module in original.named_modules():
        if (gelu := fusion.gelu_between(module)) and {id(module.fc1), id(module.fc2)} <= packed.keys():
            fusion.fuse_mlp(model.get_submodule(name), gelu)
    for block in _blocks(model):
        if isinstance(block, Block) and "forward" in vars(block.mlp):
            fusion.fuse_residuals(block)
        if precision == "bf16":
            fusion.run_in_bf16(block)
    cosine = None if precision == "fp32" else samples.cosine(original, model, pictures)
    freeze(model)
    model.optimization = Optimization(precision, cosine)
    return model


def _worth_packing(module: nn.Module, is_in_list: bool = False) -> Iterator[nn.Linear]:
    """Those among the repeated layers. A head is too small to matter, and its logits want every digit."""
    if is_in_list and isinstance(module, nn.Linear) and is_just(module, nn.Linear):
        if type(module.weight) is nn.Parameter and module.weight.numel() >= MIN_WEIGHTS:
            yield module
        return
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential) and any(_blocks(module))
    for name, child in module.named_children():
        if not (isinstance(module, HopMixer) and name == "gate"):  # the kernels read its weights
            yield from _worth_packing(child, is_in_list or is_stack)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost members of lists that have as many linear layers as an attention and an MLP need."""
    found = []
    for child in module.children():
        if inner := _blocks(child):
            found += inner
        elif isinstance(module, nn.ModuleList | nn.Sequential):
            linears = sum(isinstance(part, nn.Linear | PackedLinear) for part in child.modules())
            found += [child] * (linears >= 3)
    return found

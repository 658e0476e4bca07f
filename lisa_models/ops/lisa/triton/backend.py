"""The fused GPU kernels as a backend, which `auto` takes once they have proved themselves on the card."""

import importlib.util
import operator
import os

import torch
from torch import Tensor

from lisa_models.ops.lisa import portable
from lisa_models.ops.lisa.fused import FusedBackend, layout_of, maps_features_ahead
from lisa_models.ops.lisa.operands import Settings, Sizes, Weights, read_sizes, weight_shapes
from lisa_models.ops.lisa.triton import layer, proof

INSTALLED = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The first has more than one tile, and a ragged one, along every axis. The second's sums are not split.
PROBE_BATCH, PROBE_GRIDS = 2, ((13, 21), (7, 9))


class TritonBackend(FusedBackend):
    name = "triton"
    why_chosen = "if it matches portable on this card; the first call compiles and checks it"
    launcher = "lisa_models.ops.lisa.triton.launch"
    reads_alpha_logit = True

    def why_not_on(self, device: torch.device) -> str | None:
        if INTERPRETED and INSTALLED and device.type in ("cpu", "cuda"):
            return None
        if device.type != "cuda" or torch.version.hip is not None:
            return "it runs on NVIDIA GPUs only"
        if not INSTALLED:
            return "Triton is not installed"
        if torch.cuda.get_device_properties(device).major < 8:
            return "it needs compute capability 8.0 or later"
        return None

    def why_not(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        reason = super().why_not(qkv, weights, settings)
        return reason or layer.exceeded_limit(read_sizes(qkv, weights, layout_of(settings)))

    def why_untrusted(self, qkv: Tensor, weights: Weights, settings: Settings) -> str | None:
        return proof.failure(_probe, qkv.device, *_case(qkv, weights, settings))

    def describe(self) -> str:
        if not (INTERPRETED or torch.cuda.is_available()):
            return "unavailable: no NVIDIA GPU"
        reason = self.why_not_on(torch.device("cuda"))
        if reason:
            return f"unavailable: {reason}"
        return "available (in Triton's interpreter)" if INTERPRETED else "available"

    def empty_kept(self, qkv: Tensor, weights: Weights, sizes: Sizes) -> tuple[Tensor, Tensor]:
        return layer.empty_kept(qkv, weights, sizes)


TRITON = TritonBackend()


def _case(qkv: Tensor, weights: Weights, settings: Settings) -> tuple:
    """A call without its batch and grid. `index` makes `torch.compile` settle on a size."""
    sizes = read_sizes(qkv, weights, layout_of(settings))
    probed = Sizes(PROBE_BATCH, sizes.heads, sizes.head_width, *PROBE_GRIDS[0], *sizes[5:])
    dtypes = tuple([None if x is None else x.dtype for x in weights])
    feature_map = "elu" if maps_features_ahead(weights, settings) else "relu"
    numbers = tuple([operator.index(size) for size in probed])
    # Backward kernels take longer to compile than forward ones, and may not fit the card.
    gradients = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (qkv, *weights))
    return qkv.dtype, numbers, dtypes, feature_map, gradients


def _probe(
    device: torch.device, dtype: torch.dtype, numbers: tuple, dtypes: tuple, feature_map: str, gradients: bool
) -> None:
    for height, width in PROBE_GRIDS:
        sizes = Sizes(*numbers)._replace(height=height, width=width)
        _compare(device, dtype, sizes, dtypes, feature_map == "elu", gradients)


def _compare(
    device: torch.device, dtype: torch.dtype, sizes: Sizes, dtypes: tuple, elu: bool, gradients: bool
) -> None:
    generator = torch.Generator().manual_seed(0)
    settings = Settings(sizes.heads, sizes.height, sizes.width, sizes.prefix, sizes.window, sizes.power, elu)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        x = 0.5 * torch.randn(shape, generator=generator, dtype=torch.float32)
        if name == "fc1_bias":  # far from the ReLU's corner, where rounding alone would change a gradient
            return torch.where(torch.arange(len(x)) % 3 == 1, -2.0, 2.0) + x / 4
        if name in ("fc1_weight", "fc2_weight", "conv_weight"):
            return x * 0.5 * x[0].numel() ** -0.5
        if name in ("alpha", "hop_weights") or (name in ("q", "k") and Weights(*dtypes).scale is None):
            return x.sigmoid()
        return x

    inputs = {name: draw(name, (sizes.batch, sizes.tokens, sizes.channels)).to(dtype) for name in "qkv"}
    shapes = weight_shapes(sizes)
    for name, weight_dtype in zip(Weights._fields, dtypes, strict=True):
        if weight_dtype is not None:
            inputs[name] = draw(name, shapes[name]).to(weight_dtype)

    def fused(q: Tensor, k: Tensor, v: Tensor, **weights: Tensor) -> Tensor:
        return TRITON.attend(torch.cat([q, k, v], dim=-1), Weights(**weights), settings, by_name=True)

    def plain(q: Tensor, k: Tensor, v: Tensor, **weights: Tensor) -> Tensor:
        return portable.attend(torch.cat([q, k, v], dim=-1), Weights(**weights), settings)

    proof.compare(fused, plain, inputs, device, gradients)

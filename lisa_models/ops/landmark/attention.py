"""The way into landmark attention, and the record of how good it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from lisa_models.ops.capture import is_traced_or_exported
from lisa_models.ops.dispatch import choose_backend, requested_backend
from lisa_models.ops.landmark import placeholder, portable, reference
from lisa_models.ops.landmark.native import NativeSteps
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.ops.landmark.planning import Choice, Level, Plan, Steps, attend_head, plan_heads
from lisa_models.ops.native import library
from lisa_models.ops.precision import full_precision
from lisa_models.ops.torch_internals import autograd_inside_operator, is_transformed

# There softmax is one launch, and each head of ours is hundreds that wait for the device between them.
EXACT_BELOW_OFF_CPU = 2**18


def landmark_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    tolerance: float | None = None,
    exact_below: int | None = None,
) -> Tensor:
    """Nearly `scaled_dot_product_attention(q, k, v, attn_mask, scale=scale)`, for much less on many keys.

    Args:
        q: queries, `(batch, h, m, d)`.
        k: keys, `(batch, h, n, d)`.
        v: values, `(batch, h, n, any width)`.
        attn_mask: which keys are real, `(batch, 1, 1, n)`: true or 0 for those, and false or −∞ for padding.
        scale: of the logits; 1/√d by default.
        tolerance: the error that each head may measure, 0.08 by default. 0 is exact softmax.
        exact_below: fewer keys than this, 1,400 by default, get exact softmax.
    """
    options = LandmarkOptions(tolerance, exact_below)
    if not (
        q.ndim == k.ndim == 4
        and k.shape == (*q.shape[:2], k.shape[2], q.shape[3]) == (*v.shape[:-1], q.shape[3])
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(
            f"q, k and v must be (batch, heads, tokens, width), with one width for q and k, and the same "
            f"tokens in k and v; got {shapes}"
        )
    if attn_mask is not None and not (
        isinstance(attn_mask, Tensor)
        and attn_mask.shape[2:] == (1, k.shape[2])
        and all(given in (1, size) for given, size in zip(attn_mask.shape[:2], k.shape[:2], strict=True))
    ):
        found = tuple(attn_mask.shape) if isinstance(attn_mask, Tensor) else attn_mask
        raise ValueError(
            f"attn_mask must be a tensor of (batch, 1, 1, {k.shape[2]}) that marks padded keys, got {found}. "
            "Landmark attention takes no grid, and other masks need scaled_dot_product_attention"
        )
    return attend(q, k, v, attn_mask, scale, options, requested_backend())


def stays_exact(q: Tensor, k: Tensor, options: LandmarkOptions) -> bool:
    """Whether the call is left to `scaled_dot_product_attention`, whatever its numbers are."""
    if options.tolerance == 0:
        return True
    if placeholder.is_wanted():
        return False
    # A graph cannot hold choices that depend on the data, and `torch.func` cannot follow them.
    if is_traced_or_exported() or (not torch.compiler.is_compiling() and is_transformed()):
        return True
    if k.shape[2] < fewest_keys(q.device, options) or q.numel() == 0:
        return True
    return not Level.first(k.shape[2]).pays(q.shape[2], k.shape[2])


def fewest_keys(device: torch.device, options: LandmarkOptions) -> int:
    return max(options.exact_below, 0 if device.type in ("cpu", "meta") else EXACT_BELOW_OFF_CPU)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    options: LandmarkOptions,
    backend: str,
) -> Tensor:
    if stays_exact(q, k, options):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if placeholder.is_wanted():
        if mask is not None:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return placeholder.node(q, k, v, scale, options)
    if not q.is_meta and torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(
            f"q, k and v must have one floating-point dtype; got {q.dtype}, {k.dtype}, {v.dtype}"
        )
    return _forward(q, k, v, mask, scale, options.tolerance, options.exact_below, backend)


def backend_for(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    reasons = {
        "triton": "it has no kernels for landmark attention",
        "native": library.why_not_on(device) or ("it takes no fp64" if dtype == torch.float64 else None),
    }
    return choose_backend(requested, reasons.get)


def _steps(requested: str, q: Tensor) -> Steps:
    steps: dict[str, Steps] = {"native": NativeSteps(q.dtype), "portable": portable, "reference": reference}
    return steps[backend_for(requested, q.device, q.dtype)]


def plans_of(q: Tensor, k: Tensor, v: Tensor, scale: float, options: LandmarkOptions) -> list[Plan | None]:
    """What each head chooses for the first picture, for whoever wants to look at its weights."""
    if stays_exact(q, k, options):
        return [None] * q.shape[1]
    heads = _planned_parts(q[:1], k[:1], v[:1], None, scale, options, _steps(requested_backend(), q))
    return [part.choice.plan for part in heads]


class _Part(NamedTuple):
    """Some queries of one head, and the keys that they see. Both index a whole batch."""

    queries: tuple[int, int, Tensor | slice]
    keys: tuple[int, int, Tensor | slice]
    choice: Choice
    operands: tuple[Tensor, Tensor, Tensor]  # dense, in at least fp32, and with `q` scaled

    def attend(self, q: Tensor, k: Tensor, v: Tensor, steps: Steps, dtype: torch.dtype) -> Tensor:
        if self.choice.plan is None:
            q, k, v = (x[None, None].to(dtype) for x in (q, k, v))  # the fused kernels want a batch and heads
            return F.scaled_dot_product_attention(q, k, v, scale=1.0)[0, 0]
        return attend_head(q, k, v, self.choice.plan, steps)


def _dense(heads: Tensor) -> Tensor:
    """A new copy, in at least fp32. A head is read many times, and rows that lie far apart come slowly."""
    return heads.new_empty(heads.shape, dtype=torch.promote_types(heads.dtype, torch.float32)).copy_(heads)


def _planned_parts(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, options: LandmarkOptions, steps: Steps
) -> Iterator[_Part]:
    """Each picture is planned alone, so that its result does not depend on its batch."""
    for picture in range(len(q)):
        real: Any = slice(None)
        sets_of_queries = [real]
        if mask is not None:
            real = _real_keys(mask.expand(len(q), -1, -1, -1)[picture, :, 0])
            if q.shape[2] == k.shape[2]:  # the padding's own queries would take the others' groups and probes
                sets_of_queries = [rows for rows in (real, ~real) if rows.any()]
        keys, values = _dense(k[picture][:, real]), _dense(v[picture][:, real])
        for rows in sets_of_queries:
            queries = _dense(q[picture][:, rows]).mul_(scale)
            choices = [Choice(None, 0.0, keys.shape[1])] * q.shape[1]
            if keys.shape[1] >= options.exact_below:
                choices = plan_heads(queries, keys, values, options.tolerance, steps)
            for head, choice in enumerate(choices):
                operands = queries[head], keys[head], values[head]
                yield _Part((picture, head, rows), (picture, head, real), choice, operands)


def _real_keys(mask: Tensor) -> Tensor:
    real = mask if mask.dtype == torch.bool else mask == 0
    if not (real == real[0]).all() or not (mask.dtype == torch.bool or (real | (mask <= -1e4)).all()):
        raise ValueError(
            "attn_mask must mark the same padded keys for every head, by false or −∞. "
            "A bias needs scaled_dot_product_attention"
        )
    return real[0]


def _empty_result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    """Laid out as `q` is. Its heads mostly lie side by side in memory, as the projection reads them."""
    if q.is_contiguous():
        return q.new_empty(*q.shape[:3], v.shape[3])
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


# As operators, the two passes keep their choices out of the sight of `torch.compile`.
@torch.library.custom_op("lisa_models::landmark_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    tolerance: float,
    exact_below: int,
    backend: str,
) -> Tensor:
    steps, y = _steps(backend, q), _empty_result(q, k, v)
    errors, work = torch.zeros(2, *q.shape[:2], device="cpu", dtype=torch.float64)
    with full_precision(q.device):
        for part in _planned_parts(q, k, v, mask, scale, LandmarkOptions(tolerance, exact_below), steps):
            y[part.queries] = result = part.attend(*part.operands, steps, q.dtype).to(q.dtype)
            head = part.queries[:2]
            errors[head] = max(errors[head].item(), part.choice.error)
            work[head] += part.choice.work * len(result) / q.shape[2]
    for record in _records.get():
        record.calls.append(Call(errors, work, q.shape[2], k.shape[2]))
    return y


@torch.library.custom_op("lisa_models::landmark_attention_backward", mutates_args=())
def _backward(
    grad_y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    tolerance: float,
    exact_below: int,
    backend: str,
) -> list[Tensor]:
    """Plans again, and differentiates one head at a time in plain PyTorch, with its choices as given."""
    steps, grads = _steps(backend, q), _zero_gradients(grad_y, q, k, v)
    with full_precision(q.device):
        for part in _planned_parts(q, k, v, mask, scale, LandmarkOptions(tolerance, exact_below), steps):
            places = part.queries, part.keys, part.keys
            with autograd_inside_operator():
                queries, keys, values = leaves = [x.detach().requires_grad_() for x in part.operands]
                y = part.attend(queries, keys, values, reference if steps is reference else portable, q.dtype)
                found = torch.autograd.grad(y, leaves, grad_y.detach()[part.queries].to(y.dtype))
            for grad, place, addend, factor in zip(grads, places, found, (scale, 1, 1), strict=True):
                grad[place] += (factor * addend).to(grad.dtype)
    return grads


def _zero_gradients(grad_y: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_zeros(x.shape) for x in (q, k, v)]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


_forward.register_fake(_empty_result)
_backward.register_fake(_zero_gradients)
_forward.register_autograd(
    lambda ctx, grad_y: (*_backward(grad_y, *ctx.saved_tensors, *ctx.settings), *[None] * 5),
    setup_context=_keep_inputs,
)


@register_flop_formula(torch.ops.lisa_models.landmark_attention)
def _(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    """The work depends on the picture. This is that of the first level, which most heads take."""
    return round(2 * q[0] * q[1] * Level.first(k[2]).work(q[2], k[2]) * (k[3] + v[3]))


class Call(NamedTuple):
    errors: Tensor  # (batch, h)
    work: Tensor  # (batch, h), in exact keys for each query
    queries: int
    keys: int


@dataclass
class LandmarkRecord:
    """What landmark attention measured. Calls that went straight to exact softmax are not in it."""

    calls: list[Call] = field(default_factory=list)
    """Each has `errors` and `work`, of `(batch, h)`, and its numbers of `queries` and `keys`."""

    @property
    def error(self) -> float:
        """The root mean square of the heads' errors. Each is at most the tolerance, and 0 where exact."""
        errors = [call.errors.flatten() for call in self.calls]
        return torch.cat(errors).square().mean().sqrt().item() if errors else 0.0

    @property
    def work(self) -> float:
        """The arithmetic, with the check and the levels that failed it, as a share of exact softmax's."""
        spent = sum(call.work.sum().item() * call.queries for call in self.calls)
        exact = sum(call.work.numel() * call.keys * call.queries for call in self.calls)
        return spent / exact if exact else 1.0


_records: ContextVar[tuple[LandmarkRecord, ...]] = ContextVar("records", default=())


@contextmanager
def record_landmarks() -> Iterator[LandmarkRecord]:
    """Keep the error and the work of this thread's calls of landmark attention, in any model."""
    record = LandmarkRecord()
    token = _records.set((*_records.get(), record))
    try:
        yield record
    finally:
        _records.reset(token)

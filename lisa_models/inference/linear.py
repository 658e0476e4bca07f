"""A linear layer whose weights lie as oneDNN's products read them, in fp32, bf16 or int8."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.ops import torch_internals as onednn
from lisa_models.ops.precision import cast

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
# Without one of these, a product adds pairs in 16 bits, which weights of 8 bits could overflow.
_WIDE_INT8_SUMS = ("avx512_vnni", "avx_vnni", "amx_int8")


class PackedLinear(nn.Module):
    """It holds no second copy of the weights, so it refuses whatever would need one."""

    def __init__(self, linear: nn.Linear, precision: str) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.dtype, self.training = DTYPES[precision], False
        weight, self.scales = linear.weight.detach(), None
        if self.dtype == torch.int8:
            is_wide = any(map(torch.cpu.get_capabilities().get, _WIDE_INT8_SUMS))
            weight, scales = _in_steps(weight, 127 if is_wide else 63)
            weight, self.scales = weight.round(), scales.flatten()
        self.packed = onednn.pack(weight.to(self.dtype))
        floats = torch.float32 if precision == "int8" else self.dtype
        self.bias = None if linear.bias is None else linear.bias.detach().to(floats, copy=True)
        freeze(self)

    @property
    def weight(self) -> Tensor:
        """Unpacked anew, for code that reads a layer in place of calling it."""
        weight = onednn.unpack(self.packed).float()
        return weight if self.scales is None else weight * self.scales[:, None]

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return cast(self.product(x), dtype)

    def product(self, x: Tensor, gelu: str | None = None) -> Tensor:
        """In bf16 if the weights are, else in fp32. `gelu` is the `approximate` of a GELU that follows."""
        if (x.requires_grad and torch.is_grad_enabled()) or not x.is_cpu:
            _refuse("gives no gradients, and runs only on the CPU")
        if self.scales is None:
            return onednn.packed_linear(cast(x, self.dtype), self.packed, self.bias, gelu)
        # Each token has its own scale, so that no picture's result depends on its batch.
        steps, scales = _in_steps(x.float(), 127)
        y = onednn.packed_int8_linear(steps.add_(128.5).to(torch.uint8), self.packed, self.scales)
        y = y.view(*x.shape[:-1], self.out_features)  # an empty batch comes back flat
        y = y.mul_(scales) if self.bias is None else torch.addcmul(self.bias, y, scales, out=y)
        return F.gelu(y, approximate=gelu) if gelu else y

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, dtype={self.dtype}"

    def __getstate__(self) -> dict[str, Any]:
        """For copies and for other processes. The packed layout belongs to one processor."""
        return vars(self) | {"packed": onednn.unpack(self.packed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"packed": onednn.pack(state["packed"])})


def freeze(module: nn.Module) -> None:
    """Has it refuse, before anything in it has changed, whatever needs the plain weights."""
    no_state = partial(_refuse, "has no state dict")
    vars(module).update(train=partial(_train, module), _apply=partial(_apply, module))
    vars(module).update(_save_to_state_dict=no_state, _load_from_state_dict=no_state)


def _train(module: nn.Module, mode: bool = True) -> nn.Module:
    return _refuse("cannot be trained") if mode else module


def _apply(module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    changed = change(torch.zeros(0, device="cpu"))
    return module if changed.is_cpu and changed.dtype == torch.float32 else _refuse("cannot be moved or cast")


def _in_steps(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each row in steps of a size that brings its largest entry to `most`, and those sizes."""
    sizes = rows.abs().amax(-1, keepdim=True).clamp_min_(1e-30).div_(most)
    return rows * sizes.reciprocal(), sizes


def _refuse(what: str, *_: Any) -> NoReturn:
    raise RuntimeError(f"an optimized model {what}. Use the model that was given to optimize()")

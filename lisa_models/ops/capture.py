"""Other forms of a formula, for graphs and for speed, attached by decorators so that it reads unbroken.

TorchScript compiles the bare function under each of these, and never sees the other form.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lisa_models.ops.torch_internals import is_exported, is_transformed

Formula = TypeVar("Formula", bound=Callable[..., Any])


def is_traced_or_exported() -> bool:
    """Being turned into a graph that must run elsewhere, at any size."""
    return torch.jit.is_tracing() or is_exported()


def is_recorded() -> bool:
    """Being turned into any graph, `torch.compile`'s too."""
    return is_traced_or_exported() or torch.compiler.is_compiling()


def replaced_by(form: Callable[..., Any], when: Callable[..., bool]) -> Callable[[Formula], Formula]:
    """Calls `form` in the formula's place if `when` holds. All three take the same arguments."""

    def decorate(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def either(*arguments: Any, **named: Any) -> Any:
            return (form if when(*arguments, **named) else formula)(*arguments, **named)

        either.__prepare_scriptable__ = lambda: inspect.unwrap(formula)  # type: ignore[attr-defined]
        return cast(Formula, either)

    return decorate


def exported_as(form: Callable[..., Any]) -> Callable[[Formula], Formula]:
    return replaced_by(form, when=lambda *_, **__: is_exported())


def recomputed(formula: Formula) -> Formula:
    """Runs again in the backward pass, for a formula that is cheap and would keep much."""
    again = functools.partial(checkpoint, formula, use_reentrant=False, preserve_rng_state=False)
    return replaced_by(again, when=_can_recompute)(formula)


def _can_recompute(*arguments: object) -> bool:
    """Tracers and function transforms cannot."""
    if is_recorded() or not torch.is_grad_enabled() or is_transformed():
        return False
    return any(isinstance(x, Tensor) and x.requires_grad for x in arguments)

"""Additions to Triton's interpreter: bf16 as a card computes it, and a watch on every load and store."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@contextlib.contextmanager
def faithful_bf16() -> Iterator[None]:
    """Left alone, the interpreter truncates to bf16, and multiplies bf16 matrices as integers."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self: Any, x: Any, to: Any) -> Any:
        if to.scalar != tl.bfloat16:
            return cast(self, widened(x), to)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def wide_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, widened(a), widened(b), *rest)

    with mock.patch.multiple(InterpreterBuilder, cast_impl=rounding_cast, create_dot=wide_dot):
        yield


@contextlib.contextmanager
def quick_calls() -> Iterator[None]:
    """Spare the interpreter patching its language at every inner call, and checks that it ignores."""
    call = interpreter.InterpretedFunction.__call__

    def call_without_patching(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self.fn.__module__.startswith("lisa_models") and not patched:
            patched.append(True)  # Triton's own functions see the language through another module
            return call(self, *arguments, **keywords)
        return self.rewrite()(*arguments, **keywords)

    def run(self: Any, *arguments: Any, **keywords: Any) -> None:
        patched.clear()
        execute(self, *arguments, **keywords)

    patched: list[bool] = []
    execute, builder = interpreter.GridExecutor.__call__, interpreter.interpreter_builder
    with (
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_without_patching),
        mock.patch.object(interpreter.GridExecutor, "__call__", run),
        _remembered_types(),
    ):
        yield


@contextlib.contextmanager
def _remembered_types() -> Iterator[None]:
    """The interpreter would work out the same few types again for every operation."""
    describe_block, numpy_type = tl.block_type.__init__, interpreter._get_np_dtype
    blocks: dict[tuple, dict[str, Any]] = {}
    numpy_types: dict[str, np.dtype] = {}

    def describe_block_once(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *[getattr(side, "value", side) for side in shape])
        if key not in blocks:
            describe_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = dict(blocks[key])

    def numpy_type_once(kind: Any) -> np.dtype:
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    with (
        mock.patch.object(tl.block_type, "__init__", describe_block_once),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_type_once),
    ):
        yield


@dataclass
class Use:
    """What one launch did to one tensor. `read` and `written` have a flag for each element."""

    start: int
    element_size: int
    read: np.ndarray
    written: np.ndarray
    written_twice: bool = False

    @property
    def could_race(self) -> bool:
        """Programs run in turn here and together on a card, where their order would then matter."""
        return self.written_twice or bool((self.read & self.written).any())

    @property
    def moved(self) -> float:
        """In multiples of the tensor. An element counts once if read, however often, and once if written."""
        return float(self.read.mean() + self.written.mean())


@contextlib.contextmanager
def watch_memory() -> Iterator[list[tuple[str, dict[str, Use]]]]:
    """Lists each launch's name and its use of each tensor. Raises on an address outside them all."""
    launches: list[tuple[str, dict[str, Use]]] = []
    execute = interpreter.GridExecutor.__call__
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def run(self: Any, *arguments: Any, **keywords: Any) -> None:
        uses: dict[str, Use] = {}
        for name, x in (dict(zip(self.arg_names, arguments, strict=False)) | keywords).items():
            starts = [use.start for use in uses.values()]
            if isinstance(x, torch.Tensor) and x.numel() and x.data_ptr() not in starts:
                uses[name] = Use(x.data_ptr(), x.element_size(), *np.zeros((2, x.numel()), bool))
        launches.append((self.fn.__name__, uses))
        execute(self, *arguments, **keywords)

    def note(pointers: Any, mask: Any, writing: bool) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        (kernel, uses), found = launches[-1], 0
        for use in uses.values():
            if found == len(addresses):
                break
            at = (addresses - use.start) // use.element_size
            at = at[(at >= 0) & (at < len(use.read))]
            if writing and (use.written[at].any() or len(np.unique(at)) < len(at)):
                use.written_twice = True
            (use.written if writing else use.read)[at] = True
            found += len(at)
        if found != len(addresses):
            raise AssertionError(f"{kernel} reaches outside its tensors")

    def watched_load(self: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        note(pointers, mask, writing=False)
        return load(self, pointers, mask, *rest)

    def watched_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        note(pointers, mask, writing=True)
        return store(self, pointers, value, mask, *rest)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", run),
        mock.patch.multiple(
            InterpreterBuilder, create_masked_load=watched_load, create_masked_store=watched_store
        ),
    ):
        yield launches

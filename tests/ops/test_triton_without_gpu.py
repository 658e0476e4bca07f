"""The GPU kernels on a CPU: run by Triton's interpreter, and compiled for three architectures."""

import os
from dataclasses import replace

import pytest
import torch

from tests.ops.agreement import CASES, Case, check_layer, check_operator

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(
    not INTERPRETED, reason="needs TRITON_INTERPRET=1; `make test` runs it that way"
)
compiled = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # per block


@interpreted
@pytest.mark.parametrize("case", CASES, ids=str)
def test_interpreted_layer(case):
    # The interpreter takes a tenth of a second over each program.
    check_layer(replace(case, batch=1, heads=min(case.heads, 2)), "triton")


@interpreted
@pytest.mark.parametrize(("hops", "prefix", "window"), [(3, 2, 3), (1, 0, 1)])
def test_interpreted_operator(hops, prefix, window):
    check_operator("triton", hops=hops, prefix=prefix, window=window)


@interpreted
def test_interpreted_fp16():
    """Not bf16: the interpreter's `tl.dot` is wrong there."""
    check_layer(Case((5, 6), prefix=1), "triton", dtype=torch.float16, tolerance=0.05)


def assert_compiles(case, dtype, capability):
    from tests.ops.ahead_of_time import compile_launch, record_launches

    launches = record_launches(case, dtype)
    for kernel, arguments, tuning in launches:
        binary = compile_launch(kernel, arguments, tuning, capability)
        assert binary.metadata.shared <= SHARED_MEMORY[capability], kernel.__name__
    return {kernel.__name__ for kernel, _, _ in launches}


@compiled
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
def test_every_kernel_compiles_for_the_widest_head(dtype, capability):
    from lisa_models.ops.triton.plan import TUNING

    assert assert_compiles(CASES[0], dtype, capability) == set(TUNING)


@compiled
@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [*CASES[1:], Case((2, 2), 1, 64, options={"truncation": 16, "local_window": 7})], ids=str
)
def test_every_option_compiles_for_the_smallest_shared_memory(case):
    assert assert_compiles(case, torch.float32, 86)


@compiled
def test_launches_do_not_depend_on_the_image_size():
    from tests.ops.ahead_of_time import record_launches, specialisation

    def specialisations(case):
        return [
            (kernel, specialisation(kernel, arguments), tuning)
            for kernel, arguments, tuning in record_launches(case, torch.float32)
        ]

    assert specialisations(Case((1, 1), batch=1)) == specialisations(Case((64, 80), batch=3))

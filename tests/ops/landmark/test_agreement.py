"""Each backend against the dense reference. The assignment is discontinuous, so it is checked apart."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lisa_models.ops.landmark import tiled
from tests.ops.landmark.cases import CASES, Case, check_assignment, check_attention

on_every_backend = pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("portable", "cpu"),
        ("native", "cpu"),
        pytest.param("portable", "cuda", marks=pytest.mark.gpu),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
    ],
)


@on_every_backend
@pytest.mark.parametrize("case", CASES, ids=str)
def test_output_gradients_and_assignment(backend, device, case):
    check_attention(case, backend, device)
    check_assignment(case, backend, device)


@on_every_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)], ids=str)
@pytest.mark.parametrize("case", [CASES[1], CASES[4]], ids=str)
def test_half_precision(backend, device, case, dtype, tolerance):
    check_attention(case, backend, device, dtype, tolerance)


@pytest.mark.parametrize("backend", ["portable", "native"])
@settings(max_examples=25)
@given(
    case=st.builds(
        Case,
        grid=st.tuples(st.integers(2, 22), st.integers(1, 22)),
        prefix=st.integers(0, 3),
        width=st.integers(1, 40),
        landmarks=st.integers(1, 120),
        window=st.sampled_from([8, 10, 14, 18]),
    )
)
def test_random_shapes(backend, case):
    check_attention(case, backend, tolerance=1e-4)


def test_portable_gradients_are_the_derivatives():
    case = Case((2, 11), width=2, landmarks=3, heads=1, batch=1)
    members = torch.randint(3, (1, 1, 22))

    def attend(qkv):
        return tiled.attend(qkv[0, :, :, 1:], qkv[1], qkv[2], members, case.grid, 0.5, 3, 8)

    assert torch.autograd.gradcheck(attend, case.tensors(torch.float64).requires_grad_(), fast_mode=True)

"""The GPU kernels without a GPU: their results in Triton's interpreter, and their builds for real cards."""

import os
import warnings
from dataclasses import replace

import pytest
import torch

from lisa_models import use_backend
from lisa_models.ops import landmark_attention, proof
from tests.ops.landmark.cases import CASES, Case, check_assignment, check_attention

pytest.importorskip("triton")


@pytest.fixture
def interpreter(monkeypatch, tmp_path):
    """Deterministic mode fills fresh memory with NaN, which exposes anything read before it is written."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1; `make test` runs it that way")
    from tools.interpreter import faithful_bf16, quick_calls

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(proof, "_verdicts", {})
    monkeypatch.setattr(proof, "_warned", set())
    torch.use_deterministic_algorithms(True)
    with quick_calls(), faithful_bf16():
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_interpreted_output_gradients_and_assignment(interpreter, case):
    if case.grid[0] * case.grid[1] > 50:
        case = replace(case, batch=1, heads=1)
    check_attention(case, "triton")
    check_assignment(case, "triton")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)], ids=str)
def test_interpreted_half_precision_and_split_sums(interpreter, monkeypatch, dtype, tolerance):
    monkeypatch.setattr("lisa_models.ops.landmark.triton.launch.TOKENS_PER_SUM", 64)
    monkeypatch.setattr("lisa_models.ops.landmark.triton.launch.TILES_PER_SUM", 2)
    check_attention(Case((5, 19), batch=1), "triton", dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_interpreted_kernels_are_taken_only_once_proved(interpreter, monkeypatch, is_wrong):
    from lisa_models.ops.landmark.triton import launch

    forward, tokens = launch.forward, []

    def watched(inputs, bias, *rest):
        tokens.append(inputs[0].shape[2])
        forward(inputs, bias + is_wrong, *rest)

    monkeypatch.setattr(launch, "forward", watched)
    qkv = Case((2, 13), heads=1, batch=1).tensors()

    def attend():
        return landmark_attention(*qkv, (2, 13), 1, landmarks=3, window=8, exact_below=0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = attend(), attend()
    with use_backend("reference"):
        torch.testing.assert_close(results, (attend(), attend()))
    assert tokens[1:] == ([] if is_wrong else [26, 26])  # the first is the probe
    assert sum("could not be proved" in str(warning.message) for warning in caught) == is_wrong


@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [
        (90, torch.bfloat16, 64),
        pytest.param(80, torch.float16, 72, marks=pytest.mark.slow),
        pytest.param(86, torch.float32, 64, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_kernels_compile_once_for_every_size(capability, dtype, width):
    from tools.no_card import pretend_card

    with pretend_card(capability) as driver, use_backend("triton"), pytest.MonkeyPatch.context() as patch:
        # No kernel runs, so no key is really assigned.
        patch.setattr("torch.Tensor.new_empty", torch.Tensor.new_zeros)
        for grid in [(48, 32), (41, 37)]:
            qkv = Case(grid, width=width).tensors(dtype).requires_grad_()
            y = landmark_attention(*qkv, grid, 1)
            y.backward(torch.zeros_like(y))
    count = len(driver.launches) // 2
    first, second = driver.launches[:count], driver.launches[count:]
    assert len({launch.name for launch in first}) == 6
    assert [launch.binary for launch in first] == [launch.binary for launch in second]

"""The proof that `auto` asks of the GPU kernels. The CPU kernel stands in for them, whole or spoilt."""

import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from typer.testing import CliRunner

from lisa_models import use_backend
from lisa_models.analysis import checkup
from lisa_models.cli.app import build_app
from lisa_models.cli.commands import doctor
from lisa_models.ops.lisa import fused
from lisa_models.ops.lisa import native as launch
from lisa_models.ops.lisa.triton import backend as triton
from lisa_models.ops.lisa.triton import proof
from tests.ops.agreement import Case, assert_agree, layer_results

CASE = Case((5, 6), prefix=1, table=(3, 4))
PROBES = triton.PROBE_GRIDS


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The launches that the `triton` backend makes, and the grid of each forward one."""

    def forward(qkv, weights, sizes, *outputs):
        card.grids.append((sizes.height, sizes.width))
        launch.forward(qkv, weights, sizes, *outputs)

    card = SimpleNamespace(forward=forward, backward=launch.backward, grids=[], cache=tmp_path / "cache")
    card.probes = lambda: card.grids.count(PROBES[0])
    monkeypatch.setattr(fused, "_launcher", lambda name: card if name == "triton" else launch)
    monkeypatch.setattr(triton.TritonBackend, "why_not_on", lambda *_: None)
    monkeypatch.setattr(triton.TritonBackend, "reads_alpha_logit", False)
    monkeypatch.setattr(triton.TritonBackend, "empty_kept", launch.NativeBackend.empty_kept)
    monkeypatch.setenv("XDG_CACHE_HOME", str(card.cache))
    start_again()
    yield card
    start_again()


def start_again():
    """Forget what a new process would not know."""
    proof._verdicts.clear()
    proof._warned.clear()


def warnings_on_the_way_to_right_results(*cases):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in cases:
            layer, x = case.build()
            grad_y = torch.randn_like(x)
            expected = layer_results(layer, x, case.grid, grad_y, "reference")
            assert_agree(layer_results(layer, x, case.grid, grad_y, "auto"), expected, 1e-3)
    return [str(warning.message) for warning in caught]


def test_right_kernels_are_proved_once_for_all_sizes_and_processes(card):
    assert warnings_on_the_way_to_right_results(CASE, Case((9, 2), prefix=1, batch=3)) == []
    start_again()
    assert warnings_on_the_way_to_right_results(CASE) == []
    assert card.grids == [*PROBES, (5, 6), (9, 2), (5, 6)]


def test_other_shapes_versions_and_sources_are_proved_anew(card, monkeypatch, tmp_path):
    warnings_on_the_way_to_right_results(CASE, Case((5, 6), width=12, prefix=1))
    assert card.probes() == 2
    monkeypatch.setattr(proof, "SOURCES", tmp_path)
    for change in (
        lambda: (tmp_path / "kernel.py").write_text("one"),
        lambda: (tmp_path / "kernel.py").write_text("two"),
        lambda: monkeypatch.setattr(proof, "_versions", lambda: ("another torch",)),
        lambda: monkeypatch.setattr(proof, "_card", lambda _: "another card"),
        lambda: [record.write_text("{") for record in card.cache.rglob("*.json")],
    ):
        before = card.probes()
        change()
        start_again()
        assert warnings_on_the_way_to_right_results(CASE) == []
        assert card.probes() == before + 1


def spoil_the_last_token(card):
    right = card.forward

    def forward(qkv, weights, sizes, y, *kept):
        right(qkv, weights, sizes, y, *kept)
        y[-1, -1] = 0

    card.forward = forward


def test_a_wrong_kernel_is_passed_over_with_one_warning(card):
    spoil_the_last_token(card)
    for _ in range(2):  # the second time, by the record
        start_again()
        (message,) = warnings_on_the_way_to_right_results(CASE, CASE, Case((5, 6), width=12))
        assert "the output differs" in message
        assert card.grids == [PROBES[0]] * 2


def test_a_kernel_that_is_wrong_only_where_sums_are_not_split_is_passed_over(card):
    def forward(qkv, weights, sizes, y, *kept):
        launch.forward(qkv, weights, sizes, y, *kept)
        if sizes.tokens <= 256:
            y[-1, -1] = 0

    card.forward = forward
    (message,) = warnings_on_the_way_to_right_results(CASE)
    assert "the output differs" in message


@pytest.mark.parametrize("name", ["scale", "fc1_weight", "fc2_bias", "alpha", "conv_weight"])
@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_one_wrong_gradient_is_enough(card, name, factor):
    def backward(*arguments):
        grad_qkv, grads = launch.backward(*arguments)
        return grad_qkv, grads._replace(**{name: getattr(grads, name) * factor})

    card.backward = backward
    (message,) = warnings_on_the_way_to_right_results(CASE)
    assert f"the gradient of {name}" in message


def outgrow_shared_memory(*_):
    raise pytest.importorskip("triton.runtime.errors").OutOfResources(200_000, 101_376, "shared memory")


def test_a_kernel_that_does_not_fit_is_passed_over_and_not_compiled_again(card):
    card.backward = outgrow_shared_memory
    for _ in range(2):
        start_again()
        (message,) = warnings_on_the_way_to_right_results(CASE, CASE)
        assert "shared memory" in message
        assert card.grids == [PROBES[0]]


@pytest.mark.parametrize("frozen", [False, True])
def test_inference_needs_no_backward_kernel(card, frozen):
    card.backward = outgrow_shared_memory
    layer, x = CASE.build()
    with torch.set_grad_enabled(frozen):
        layer.requires_grad_(not frozen)(x, CASE.grid)
    assert card.grids == [*PROBES, CASE.grid]
    (message,) = warnings_on_the_way_to_right_results(CASE)  # and its pass does not vouch for training
    assert "shared memory" in message


def test_a_kernel_on_a_full_card_is_passed_over_and_tried_by_the_next_process(card):
    right = card.backward

    def backward(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    card.backward = backward
    (message,) = warnings_on_the_way_to_right_results(CASE, CASE)
    assert "out of memory" in message
    card.backward = right
    start_again()
    assert warnings_on_the_way_to_right_results(CASE) == []
    assert card.grids[-1] == CASE.grid


def test_an_unwritable_cache_costs_only_a_proof_in_each_process(card):
    card.cache.write_text("a file, where even root cannot make a folder")
    assert warnings_on_the_way_to_right_results(CASE, CASE) == []
    assert card.grids == [*PROBES, CASE.grid, CASE.grid]


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_a_pass_on_record_does_not_vouch_for_another_of_tritons_caches(card, monkeypatch, variable):
    def forward(*_):
        raise PermissionError(13, "Permission denied")

    assert warnings_on_the_way_to_right_results(CASE) == []
    monkeypatch.setenv(variable, str(card.cache / "read-only"))
    card.forward = forward
    start_again()
    (message,) = warnings_on_the_way_to_right_results(CASE)
    assert "TRITON_CACHE_DIR" in message


def test_the_untimed_choices_of_deterministic_mode_are_proved_too(card):
    assert warnings_on_the_way_to_right_results(CASE) == []
    spoil_the_last_token(card)
    torch.use_deterministic_algorithms(True)
    try:
        (message,) = warnings_on_the_way_to_right_results(CASE)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "the output differs" in message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"feature_map": "elu", "hop_weighting": "geometric", "alpha": 0.3}])
def test_the_probe_ignores_the_callers_modes_and_leaves_random_state_alone(card, dtype, options):
    layer, x = Case((5, 6), options=options).build()
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", dtype):
        layer(x, (5, 6))
    assert card.grids == [*PROBES, (5, 6)]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_first_call_under_checkpointing(card):
    layer, x = CASE.build()
    checkpoint(layer, x, CASE.grid, use_reentrant=False).sum().backward()
    assert card.grids == [*PROBES, CASE.grid, CASE.grid]


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.filterwarnings("ignore:.*could not be proved")
def test_a_first_call_under_torch_compile(card, wrong):
    if wrong:
        spoil_the_last_token(card)
    torch.compiler.reset()
    layer, x = CASE.build()
    y = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(x, CASE.grid)
    assert card.grids == ([PROBES[0]] if wrong else [*PROBES, CASE.grid])
    with use_backend("reference"):
        torch.testing.assert_close(y, layer(x, CASE.grid))


def test_no_probe_runs_inside_a_graph_capture(card, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(proof, "_is_capturing", lambda _: True)
        (message,) = warnings_on_the_way_to_right_results(CASE)
    assert "before capturing" in message
    assert card.grids == []
    warnings_on_the_way_to_right_results(CASE)
    assert card.grids == [*PROBES, CASE.grid]


def test_eight_ranks_that_finish_together_leave_one_whole_record(card):
    together, verdicts = threading.Barrier(8), []

    def rank():  # past the lock, which only threads of one process share
        verdicts.append(proof._prove(lambda _: together.wait(60), torch.device("cpu"), ()))

    ranks = [threading.Thread(target=rank) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in ranks:
            step(thread)
    assert verdicts == [None] * 8
    assert len(list(card.cache.glob("*/proofs/*"))) == 1
    assert proof.failure(lambda _: 1 / 0, torch.device("cpu")) is None


def test_doctor_proves_again_and_times(card, monkeypatch):
    def report():
        result = CliRunner().invoke(build_app(), ["doctor"])
        assert result.exit_code == 0, result.output
        return " ".join(result.output.split())

    monkeypatch.setattr("lisa_models.mm_setup.diagnose.inspect_stack", lambda: SimpleNamespace(absent=True))
    monkeypatch.setattr(doctor, "_devices", lambda: {"cpu": "a processor"})
    monkeypatch.setattr(checkup, "BATCH_BY_SIDE", {"cpu": {64: 2}})
    monkeypatch.setattr(checkup, "TIMED_SECONDS", 0)
    right = card.forward
    spoil_the_last_token(card)
    warnings_on_the_way_to_right_results(CASE)
    assert "Triton kernels NOT USED, portable runs instead: the output differs" in report()
    card.forward = right
    words = report()
    assert "Triton kernels match portable in float32" in words
    assert all(part in words for part in ("2 × 17 tokens", "× flatten's", "× softmax's"))
    assert warnings_on_the_way_to_right_results(CASE) == []
    assert card.grids[-1] == CASE.grid

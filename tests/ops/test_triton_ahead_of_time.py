"""The GPU kernels compiled, tuned and launched by Triton itself, on a driver that runs nothing."""

import os
from dataclasses import replace

import pytest
import torch

from lisa_models import use_backend
from tests.ops.agreement import CASES

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"
)

from tools.kernel_costs import Step, record_launches, report, torch_operations  # noqa: E402
from tools.no_card import SHARED_MEMORY, fixed_choices, pretend_card  # noqa: E402

WIDTH_64, WIDTH_32 = Step(batch=1, grid=(32, 32)), Step(batch=1, grid=(32, 32), prefix=0, heads=2, width=32)
# Quick to compile, and still with sums that are split.
SMALL = Step(
    batch=2, grid=(9, 11), heads=1, width=16, options={"alpha": 0, "truncation": 2, "dwc_kernel_size": 1}
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def compiled(step, capability):
    """Triton itself refuses a kernel that outgrows the card's shared memory."""
    launches = [launch for launched in record_launches(step, capability) for launch in launched]
    assert max(launch.binary.shared for launch in launches) <= SHARED_MEMORY[capability]
    return launches


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("step", [WIDTH_32, WIDTH_64], ids=["32", "64"])
@pytest.mark.parametrize("dtype", ["bf16", slow("fp16")])
def test_no_register_spills(dtype, step, capability):
    launches = compiled(replace(step, dtype=dtype), capability)
    assert [launch.name for launch in launches if launch.binary.registers_and_spills()[1]] == []


@pytest.mark.parametrize(("width", "dtype"), [(80, "bf16"), slow(128, "bf16"), slow(64, "fp16")])
def test_wide_heads_fit_the_smallest_shared_memory(width, dtype):
    assert len(compiled(replace(WIDTH_64, width=width, dtype=dtype), 86)) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [*(case.options for case in CASES if case.options), {"truncation": 16, "local_window": 15}],
    ids=str,
)
def test_every_option_compiles(options):
    options = {name: value for name, value in options.items() if name != "lepe"}  # a host's choice
    assert compiled(replace(WIDTH_32, options=options), 86)


@pytest.mark.parametrize(("batch", "side", "counts"), [(1, 32, [4, 8]), (128, 14, [3, 7])])
def test_torch_launches_nothing_and_waits_for_nothing(batch, side, counts):
    step = replace(WIDTH_64, batch=batch, grid=(side, side))
    assert [len(launched) for launched in record_launches(step, 90)] == counts
    assert torch_operations(step, 90) == [[], []]


def test_torchs_own_launches_would_be_seen():
    step = replace(SMALL, options=SMALL.options | {"feature_map": "elu"})
    assert "aten::cat" in torch_operations(step, 90)[0]


def binaries(driver, step):
    driver.launches = []
    with use_backend("triton"):
        for run in step.passes():
            run()
    return {launch.name: launch.binary for launch in driver.launches}


def test_a_layer_is_tuned_once_whatever_the_size():
    from lisa_models.ops.lisa.triton import launch

    with pretend_card(90) as driver:
        with fixed_choices():
            fixed = binaries(driver, SMALL)
        assert driver.timed == 0

        passes, random_state = SMALL.passes(), torch.get_rng_state()
        with use_backend("triton"):
            for run in passes:
                run()
        assert torch.equal(random_state, torch.get_rng_state())
        timed, tuned = driver.timed, binaries(driver, SMALL)
        assert timed > 0
        assert tuned["summarise"] != fixed["summarise"]  # the pretended timings favour the last candidate

        compilations = []
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_post_compile_hook = lambda **details: compilations.append(
                details["repr"]
            )
            for batch, grid in [(1, (1, 1)), (16, (16, 16)), (3, (1, 15)), (1, (200, 336))]:
                step = replace(SMALL, batch=batch, grid=grid)
                launch._plans.clear()  # as in a new process, which finds the timings on disk
                binaries(driver, step)
                assert tuned.items() <= binaries(driver, step).items()
        assert (compilations, driver.timed) == ([], timed)

        with fixed_choices():
            assert binaries(driver, SMALL) == fixed


def test_launches_are_those_that_triton_would_make():
    """Launches skip Triton's look at their arguments, so each must suit the binary that it reuses."""
    from lisa_models.ops.lisa.triton import plan

    checked = []

    def launch_and_check(self, kernel, programs, operands):
        launch(self, kernel, programs, operands)
        arguments = [operands[name] for name in kernel.arg_names[:-2]]
        config = plan.candidates(kernel.__name__, self.layer)[0]
        chosen = kernel.warmup(*arguments, self.layer, grid=(1,), **config.all_kwargs())
        checked.append(chosen is self._compiled[kernel.__name__][0])

    launch = plan.Plan.launch
    with pretend_card(90) as driver, fixed_choices(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan.Plan, "launch", launch_and_check)
        for batch, grid, prefix in [(1, (1, 1), 1), (16, (16, 16), 16), (3, (1, 15), 3), (1, (57, 41), 5)]:
            binaries(driver, replace(WIDTH_64, batch=batch, grid=grid, prefix=prefix))
    assert len(checked) == 48 and all(checked)


@pytest.mark.slow
def test_the_report_counts_at_most_ten_tensors_forward():
    lines = report(replace(WIDTH_32, batch=128, grid=(56, 56)), [90])
    (total,) = (line.split() for line in lines if line.startswith("FORWARD"))
    assert 9 < float(total[1]) < 10

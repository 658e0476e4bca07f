"""`landmark_attention` as its callers use it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lisa_models import use_backend
from lisa_models.errors import BackendError
from lisa_models.layers.landmark import LandmarkAttention, LiSALandmarkAttention
from lisa_models.ops import landmark_attention
from tests.ops.landmark.cases import Case

GRID, SMALL = (12, 19), {"landmarks": 6, "window": 8, "exact_below": 0}
on_both = pytest.mark.parametrize("backend", ["portable", "native"])


def attend(qkv, backend="auto", grid=GRID, **options):
    with use_backend(backend):
        return landmark_attention(*qkv, grid, qkv[0].shape[2] - grid[0] * grid[1], **SMALL | options)


def test_a_small_grid_is_softmax_to_the_bit():
    q, k, v = Case((37, 37), heads=1, batch=1).tensors()  # DINOv2's own 518 pixels
    assert torch.equal(landmark_attention(q, k, v, (37, 37), 1), F.scaled_dot_product_attention(q, k, v))


@on_both
def test_prefix_tokens_attend_exactly_and_the_rest_as_the_reference(backend):
    qkv = Case(GRID, prefix=3).tensors()
    y = attend(qkv, backend)
    torch.testing.assert_close(y, attend(qkv, "reference"))
    torch.testing.assert_close(y[:, :, :3], F.scaled_dot_product_attention(*qkv)[:, :, :3])


@on_both
def test_a_picture_does_not_depend_on_its_batch(backend):
    qkv = Case(GRID, batch=3).tensors()
    qkv[:, 0] = float("nan")
    y = attend(qkv, backend)
    torch.testing.assert_close(y[2:], attend(qkv[:, 2:], backend))
    assert y[0].isnan().all()


@on_both
def test_keys_far_from_the_origin_change_nothing(backend):
    q, k, v = Case(GRID).tensors()
    torch.testing.assert_close(
        attend((q, k + 100, v), backend), attend((q, k, v), backend), atol=1e-3, rtol=0
    )


@on_both
def test_a_flat_picture_in_fp16_with_more_tokens_than_fp16_can_count(backend):
    qkv = torch.full((3, 1, 1, 260 * 260, 8), 30, dtype=torch.float16)
    assert torch.equal(attend(qkv, backend, (260, 260)), qkv[2])


def test_native_repeats_exactly_on_any_number_of_threads():
    qkv, before = Case(GRID).tensors(), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or attend(qkv[:, :, :, 1:], "native") for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_autocast_gives_softmaxs_dtype_and_an_empty_batch_its_shape():
    qkv = Case(GRID).tensors()
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(qkv).dtype == F.scaled_dot_product_attention(*qkv).dtype == torch.bfloat16
    assert attend(qkv[:, :0]).shape == qkv[0, :0].shape


@on_both
def test_operations_and_kept_memory_grow_with_the_tokens(backend):
    def cost(side):
        qkv, kept = Case((side, side), heads=1, batch=1).tensors().requires_grad_(), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
        with FlopCounterMode(display=False) as counter, hooks:
            attend(qkv, backend, (side, side))
        return counter.get_total_flops(), sum(kept)

    for small, large in zip(cost(24), cost(48), strict=True):
        assert 3.5 < large / small < 4.1


def test_auto_leaves_the_kernel_for_what_it_cannot_do():
    qkv = Case(GRID).tensors()
    torch.testing.assert_close(attend(qkv.double()).float(), attend(qkv))
    leaf = qkv.clone().requires_grad_()
    attend(leaf).square().sum().backward()
    torch.testing.assert_close(
        torch.func.grad(lambda x: attend(x).square().sum())(qkv), leaf.grad, atol=1e-4, rtol=0
    )
    with pytest.raises(BackendError, match=r"native backend cannot run this call.*float64"):
        attend(qkv.double(), "native")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (19, 13)}, "19x13 grid after 1 prefix"),
        ({"k": torch.zeros(2, 2, 5, 16)}, "one shape"),
        ({"v": torch.zeros(2, 2, 229, 16).half()}, "one floating-point dtype"),
        ({"window": 9}, "window must be even"),
        ({"window": 4}, "window must be a whole number from 8 to 64"),
        ({"landmarks": 10**9}, "landmarks must be a whole number from 1 to 4,096"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip("qkv", Case(GRID).tensors(), strict=True), grid=GRID, num_prefix_tokens=1)
    with pytest.raises(ValueError, match=message):
        landmark_attention(**arguments | SMALL | change)


@pytest.fixture
def x():
    return torch.randn(2, 1 + GRID[0] * GRID[1], 32, requires_grad=True)


def test_the_walk_starts_at_nothing_and_can_learn(x):
    plain, walking = (kind(32, 2, GRID, 1, **SMALL) for kind in (LandmarkAttention, LiSALandmarkAttention))
    walking.load_state_dict(plain.state_dict(), strict=False)
    y = walking(x, GRID)
    assert torch.equal(y, plain(x, GRID))
    y.square().sum().backward()
    assert walking.walk_gain.grad.abs().min() > 0


@pytest.mark.parametrize("kind", [LandmarkAttention, LiSALandmarkAttention])
def test_a_layer_scripts_and_compiles_whole(kind, x):
    layer = kind(32, 2, GRID, 1, **SMALL)
    expected = layer(x, GRID)
    torch.testing.assert_close(torch.jit.script(layer)(x, GRID), expected)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, GRID)
    torch.testing.assert_close(compiled, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (compiled, expected)))


def test_checkpointing_recomputes_on_the_forward_passs_backend(x):
    layer = LandmarkAttention(32, 2, GRID, 1, **SMALL)
    expected = layer(x, GRID)
    with use_backend("portable"):
        y = checkpoint(layer, x, GRID, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (y, expected)))

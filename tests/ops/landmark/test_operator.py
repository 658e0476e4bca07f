"""`landmark_attention` as its callers use it, held to softmax."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from lisa_models import use_backend
from lisa_models.errors import BackendError
from lisa_models.layers.landmark import LandmarkAttention, LiSALandmarkAttention
from lisa_models.ops import landmark_attention, record_landmarks
from tests.ops.landmark.cases import error, scene

on_both = pytest.mark.parametrize("backend", ["portable", "native"])
seeds = given(seed=st.integers(0, 10**6))
few = settings(max_examples=4)


def approximated(*inputs, backend="auto", **options):
    """The result, which must have taken less arithmetic than softmax."""
    with use_backend(backend), record_landmarks() as record:
        y = landmark_attention(*inputs, **options)
    assert record.work < 0.9
    return y


def test_few_keys_few_queries_and_no_tolerance_are_softmax_to_the_bit():
    q, k, v = scene()
    for inputs, options in (
        (scene(1 + 37 * 37), {}),  # DINOv2's own 518 pixels
        ((q[:, :, :100], k, v), {}),
        ((q, k, v), {"tolerance": 0}),
        ((q[:0], k[:0], v[:0]), {}),
    ):
        assert torch.equal(landmark_attention(*inputs, **options), F.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize("backend", ["reference", "portable", "native"])
def test_it_is_near_softmax_and_exact_for_the_first_queries(backend):
    q, k, v = scene()
    q, v = q[:, :, :1100], v[..., :5]
    y = approximated(q, k, v, backend=backend, scale=0.2)
    assert 1e-4 < error(y, q, k, v, scale=0.2) < 0.08
    assert error(y[:, :, :16], q[:, :, :16], k, v, scale=0.2) < 1e-5


def test_the_record_tells_the_error_and_a_lower_tolerance_buys_a_lower_one():
    qkv, records = scene(6000, heads=1, kinds=100, noise=0.3), []
    for tolerance in (1.0, 0.03):
        with record_landmarks() as record:
            y = landmark_attention(*qkv, tolerance=tolerance)
        assert record.error <= tolerance and 1 / 3 < error(y, *qkv) / record.error < 3
        records.append(record)
    assert records[1].error < records[0].error and records[0].work < records[1].work < 1


def test_inputs_without_structure_end_in_softmax():
    q, k, v = torch.randn(3, 1, 2, 1500, 64)
    with record_landmarks() as record:
        torch.testing.assert_close(landmark_attention(q, k, v), F.scaled_dot_product_attention(q, k, v))
    assert record.error == 0 and 1 < record.work < 1.3


@on_both
@few
@seeds
def test_each_of_16_queries_finds_its_one_key(backend, seed):
    q, k, v = scene(width=32, heads=1, seed=seed)
    generator = torch.Generator().manual_seed(seed + 1)
    seekers, needles = torch.randperm(1500, generator=generator)[:32].chunk(2)
    q[:, :, seekers] = k[:, :, needles] = 20 * torch.eye(32)[:16]
    y = approximated(q, k, v, backend=backend, tolerance=1.0)  # so no higher level comes to the rescue
    torch.testing.assert_close(y[:, :, seekers], v[:, :, needles])


@on_both
@few
@seeds
def test_equal_keys_give_the_mean_value(backend, seed):
    q, k, v = scene(heads=1, seed=seed)
    y = approximated(q, k[:, :, :1].expand_as(k), v, backend=backend)
    torch.testing.assert_close(y, v.mean(2, keepdim=True).expand_as(y), atol=1e-4, rtol=0)


@on_both
@few
@seeds
def test_very_sharp_attention_in_fp16(backend, seed):
    q, k, v = scene(heads=1, seed=seed).half()
    q, k = 200 * q, 200 * k  # the logits pass fp16's largest number
    y = approximated(q, k, v, backend=backend)
    assert y.dtype == torch.float16 and error(y, q, k, v) < 0.12


@on_both
@few
@given(row=st.integers(0, 1499))
def test_a_nan_in_one_query_stays_there(backend, row):
    q, k, v = scene(heads=1)
    q[0, 0, row, 3], others = math.nan, torch.arange(1500) != row
    y = approximated(q, k, v, backend=backend)
    assert y[:, :, row].isnan().all() and error(y[:, :, others], q[:, :, others], k, v) < 0.08


@on_both
def test_a_picture_does_not_depend_on_its_batch(backend):
    qkv = scene(heads=1, batch=2)
    qkv[:, 0] = math.nan
    with use_backend(backend):
        y = landmark_attention(*qkv)
    assert y[0].isnan().all() and torch.equal(y[1:], approximated(*qkv[:, 1:], backend=backend))


def test_keys_far_from_the_origin_change_little():
    q, k, v = scene()
    assert error(approximated(q, k + 100, v), q, k, v) < 1.2 * error(approximated(q, k, v), q, k, v)


@pytest.mark.parametrize("padding", [None, -math.inf, torch.finfo().min])
def test_padded_keys_count_for_nothing(padding):
    q, k, v = scene(2000, batch=2)
    real = (torch.arange(2000) < torch.tensor([[1500], [2000]]))[:, None, None]
    v[0, :, 1500:] = 1e4
    mask = real if padding is None else torch.where(real, 0, padding)
    assert error(approximated(q, k, v, mask), q, k, v, attn_mask=real) < 0.08


@pytest.mark.parametrize("tokens", [600, 1500])
def test_a_padded_picture_gets_the_results_and_gradients_that_it_gets_alone(tokens):
    qkv = scene(3000, heads=1).requires_grad_()
    padded = landmark_attention(*qkv, (torch.arange(3000) < tokens)[None, None, None])[:, :, :tokens]
    alone = landmark_attention(*qkv[..., :tokens, :])
    torch.testing.assert_close(padded, alone)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), qkv) for y in (padded, alone)))


def test_contiguous_queries_give_a_contiguous_result_and_saved_tensors_may_be_offloaded():
    qkv = scene().contiguous().requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        y = approximated(*qkv)
        y.sum().backward()
    assert y.is_contiguous() and qkv.grad.abs().sum() > 0


def test_native_repeats_exactly_on_any_number_of_threads():
    qkv, before = scene(), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or approximated(*qkv, backend="native") for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["reference", "portable", "native"])
def test_gradients_are_near_softmaxs(backend):
    qkv = scene(heads=1).requires_grad_()
    grad_y = qkv[0].detach().sin()
    found = torch.autograd.grad(approximated(*qkv, backend=backend), qkv, grad_y)[0]
    wanted = torch.autograd.grad(F.scaled_dot_product_attention(*qkv), qkv, grad_y)[0]
    for part, truth in zip(found, wanted, strict=True):
        assert (part - truth).norm() < 0.1 * truth.norm()


@on_both
def test_no_tensor_grows_with_the_square_of_the_tokens(backend):
    def largest(tokens):
        qkv = scene(tokens, heads=1).requires_grad_()
        with torch.profiler.profile(profile_memory=True) as profile:
            approximated(*qkv, backend=backend).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest(6000) < 4.1 * largest(1500)


def test_autocast_fp64_and_transforms():
    qkv = scene(heads=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert approximated(*qkv).dtype == F.scaled_dot_product_attention(*qkv).dtype == torch.bfloat16
    assert error(approximated(*qkv.double()), *qkv) < 0.08
    assert error(torch.vmap(landmark_attention)(*qkv[:, None])[0], *qkv) < 1e-5
    with pytest.raises(BackendError, match=r"native backend cannot run this call.*fp64"):
        approximated(*qkv.double(), backend="native")


@pytest.mark.gpu
def test_a_gpu_stays_exact_on_a_large_picture_and_approximates_a_huge_one():
    qkv = scene(20_000, width=64).cuda().half()
    assert torch.equal(landmark_attention(*qkv), F.scaled_dot_product_attention(*qkv))
    q, k, v = scene(2**18, width=64, heads=1).cuda().half()
    assert error(approximated(q, k, v)[:, :, ::1000], q[:, :, ::1000], k, v) < 0.08


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_mask": (30, 50)}, "takes no grid"),
        ({"attn_mask": torch.ones(1, 1, 1500, 1500) > 0}, "marks padded keys"),
        ({"attn_mask": torch.rand(1, 1, 1, 1500)}, "A bias needs"),
        ({"k": torch.zeros(1, 2, 5, 16)}, "the same tokens in k and v"),
        ({"v": torch.zeros(1, 2, 1500, 16).half()}, "one floating-point dtype"),
        ({"tolerance": -1}, "tolerance must be a number from 0 up"),
        ({"exact_below": 1.5}, "exact_below must be a whole number"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        landmark_attention(**dict(zip("qkv", scene(), strict=True)) | change)


GRID = (30, 50)


@pytest.fixture
def x():
    return scene(1 + math.prod(GRID), heads=1)[0, 0].clone().requires_grad_()


def test_the_walk_starts_at_nothing_and_can_learn(x):
    plain, walking = (kind(16, 2, GRID, 1) for kind in (LandmarkAttention, LiSALandmarkAttention))
    walking.load_state_dict(plain.state_dict(), strict=False)
    y = walking(x, GRID)
    assert torch.equal(y, plain(x, GRID))
    y.square().sum().backward()
    assert walking.walk_gain.grad.abs().min() > 0


@pytest.mark.parametrize("kind", [LandmarkAttention, LiSALandmarkAttention])
def test_a_layer_compiles_whole_and_scripts_as_softmax(kind, x):
    layer, exact = kind(16, 2, GRID, 1), kind(16, 2, GRID, 1, tolerance=0)
    exact.load_state_dict(layer.state_dict())
    expected = layer(x, GRID)
    assert not torch.equal(expected, exact(x, GRID))
    torch.testing.assert_close(torch.jit.script(layer)(x, GRID), exact(x, GRID))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, GRID)
    torch.testing.assert_close(compiled, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (compiled, expected)))


def test_checkpointing_gives_the_same_gradients(x):
    layer = LandmarkAttention(16, 2, GRID, 1)
    with use_backend("portable"):
        results = layer(x, GRID), checkpoint(layer, x, GRID, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))

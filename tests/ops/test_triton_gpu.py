"""What only a real GPU can show."""

import pytest
import timm
import torch
from torch import distributed

from lisa_models import LiSAAttention, use_backend
from lisa_models.ops.lisa.attention import explain_choice
from lisa_models.ops.lisa.triton import proof
from tests.ops.agreement import Case, assert_agree, layer_results

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*could not be proved")]


@pytest.fixture(autouse=True)
def unproved(monkeypatch, tmp_path):
    """A verdict on record would skip the proof, and an earlier warning would hide a turn to `portable`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(proof, "_verdicts", {})
    proof._warned.clear()


def built(case):
    layer, x = case.build()
    return layer.cuda(), x.cuda(), torch.randn(x.shape, device="cuda")


@pytest.fixture(params=["ieee", "tf32"])
def each_fp32_precision(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield
    matmul.fp32_precision = before


def test_auto_takes_triton(each_fp32_precision):
    case = Case((11, 19), width=32)
    layer, x, grad_y = built(case)
    by_default, by_name = (layer_results(layer, x, case.grid, grad_y, name) for name in ("auto", "triton"))
    assert explain_choice("cuda")[0] == "triton"
    assert all(torch.equal(by_default[name], by_name[name]) for name in by_name)


def test_no_step_after_the_first_waits_for_the_card():
    layer, x, grad_y = built(Case((11, 19), width=32))
    layer_results(layer, x, (11, 19), grad_y, "auto")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = layer_results(layer, x[:1, :35], (5, 7), grad_y[:1, :35], "auto")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["x"].isfinite().all()


@pytest.mark.parametrize("case", [Case((128, 128), 3, 64, 1, batch=1), Case((200, 336), 2, 32)], ids=str)
def test_sums_that_are_split_many_ways(case):
    layer, x, grad_y = built(case)
    actual = layer_results(layer, x, case.grid, grad_y, "triton")
    # Among millions of ReLUs, a few sit close enough to zero for fp32 to flip them.
    assert_agree(actual, layer_results(layer.double(), x.double(), case.grid, grad_y, "portable"), 2e-3)


def test_a_new_image_size_compiles_nothing():
    import triton

    layer = LiSAAttention(64, 2, (14, 14), 1).cuda()

    def step(batch, grid):
        x = torch.randn(batch, 1 + grid[0] * grid[1], 64, device="cuda")
        layer_results(layer, x, grid, x, "triton")

    step(2, (9, 11))
    compiled = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        for batch, grid in [(1, (1, 1)), (16, (16, 16)), (3, (1, 15)), (1, (200, 336))]:
            step(batch, grid)
    assert compiled == []


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    # Without the walk and the key table, the last rows of one huge image equal those of a crop.
    grid, rows = (3400, 3400), 16
    layer = LiSAAttention(64, 2, alpha=1, use_key_pos=False).cuda().bfloat16()
    x = torch.randn(1, grid[0] * grid[1], 64, device="cuda", dtype=torch.bfloat16)
    crop, compared = x[:, -rows * grid[1] :], slice(-rows // 2 * grid[1], None)
    whole, part = (
        layer_results(layer, x, grid, x, "triton"),
        layer_results(layer, crop, (rows, grid[1]), crop, "triton"),
    )
    assert_agree(
        {name: whole[name][:, compared].float() for name in "yx"},
        {name: part[name][:, compared].float() for name in "yx"},
        1e-2,
    )
    del whole

    # With them, the last image of a huge batch equals that image alone.
    layer = LiSAAttention(64, 2, (340, 340)).cuda().bfloat16()
    x = x.view(100, -1, 64)
    whole, part = (
        layer_results(layer, x, (340, 340), x, "triton"),
        layer_results(layer, x[-1:], (340, 340), x[-1:], "triton"),
    )
    assert_agree(
        {name: whole[name][-1:].float() for name in "yx"}, {name: part[name].float() for name in "yx"}, 1e-2
    )


def test_cuda_graphs():
    case = Case((11, 19), width=32, table=(4, 5))
    layer, x, grad_y = built(case)
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        layer_results(layer, x, case.grid, grad_y, "auto")
    with torch.cuda.graph(graph, stream=side_stream):
        captured = layer_results(layer, x, case.grid, grad_y, "auto")
    x.normal_()
    graph.replay()
    assert_agree(captured, layer_results(layer, x, case.grid, grad_y, "triton"), 1e-5)


@pytest.mark.parametrize("name", ["lisa_deit_tiny", "lisa_pvt_tiny", "lisa_swin_tiny", "lisa_biformer_tiny"])
def test_models_train_under_ddp_autocast_and_checkpointing(name, tmp_path):
    model = timm.create_model(name, num_classes=10, drop_path_rate=0).cuda()
    images, labels = torch.randn(8, 3, 160, 192, device="cuda"), torch.arange(8, device="cuda")

    def gradient(module, backend, dtype):
        model.zero_grad()
        with use_backend(backend), torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = torch.nn.functional.cross_entropy(module(images), labels)
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    expected = gradient(model, "portable", None)
    model.set_grad_checkpointing()
    distributed.init_process_group("nccl", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # DDP reports unused parameters on the second step
            assert torch.cosine_similarity(gradient(wrapped, "auto", torch.bfloat16), expected, dim=0) > 0.99
    finally:
        distributed.destroy_process_group()

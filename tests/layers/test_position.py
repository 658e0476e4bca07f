import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lisa_models.layers import position
from lisa_models.layers.position import _resize_by_products, resize_table
from tests.ops.agreement import Case


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "bicubic_antialias"])
@pytest.mark.parametrize("grid", [(1, 1), (3, 20), (17, 4)])
def test_the_deterministic_resize_is_the_same_resize(grid, mode):
    table = torch.randn(5, 7, 3)
    torch.testing.assert_close(_resize_by_products(table, grid, mode), position.resampled(table, grid, mode))


@torch.no_grad()
def test_a_size_just_seen_is_not_resized_again(monkeypatch):
    table = nn.Parameter(torch.randn(3, 4, 2))
    first = resize_table(table, (8, 9))
    assert resize_table(table, (8, 9)) is first
    assert resize_table(table, (9, 8)).shape == (9, 8, 2)
    monkeypatch.setattr(position, "MAX_REMEMBERED_BYTES", first.nbytes - 1)
    assert resize_table(table, (8, 9)) is not resize_table(table, (8, 9))


def fused_step(table):
    table.grad = torch.ones_like(table)
    torch.optim.AdamW([table], lr=0.5, fused=True).step()


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.mul_(2),
        lambda table: table.data[2, 3].add_(1),
        lambda table: table.detach().numpy().fill(3),
        lambda table: setattr(table, "data", table.data.double()),
        lambda table: setattr(table, "data", table.data.view(4, 3, 2)),
        lambda table: torch.utils.swap_tensors(table, nn.Parameter(torch.randn(3, 4, 2))),
        fused_step,
    ],
)
@torch.no_grad()
def test_no_edit_leaves_a_stale_table(edit):
    table = nn.Parameter(torch.randn(3, 4, 2))
    resize_table(table, (8, 9))
    edit(table)
    expected = F.interpolate(table.permute(2, 0, 1)[None], (8, 9), mode="bilinear")[0].permute(1, 2, 0)
    torch.testing.assert_close(resize_table(table, (8, 9)), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_training_after_inference_at_the_same_size(frozen):
    layer, x = Case((5, 6), table=(2, 2)).build()
    layer.key_pos.requires_grad_(not frozen)
    twin = copy.deepcopy(layer)
    with torch.inference_mode():
        layer(x, (5, 6))
    for each in (layer, twin):
        each(x, (5, 6)).sum().backward()
    torch.testing.assert_close([p.grad for p in layer.parameters()], [p.grad for p in twin.parameters()])


@torch.no_grad()
def test_what_is_remembered_goes_with_its_table():
    gc.collect()
    before = len(position._latest)
    resize_table(nn.Parameter(torch.randn(3, 4, 2)), (8, 9))
    assert len(position._latest) == before

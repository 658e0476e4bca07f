import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lisa_models.analysis.attention_maps import attention_maps
from lisa_models.analysis.attention_maps.capture import Request, look
from lisa_models.analysis.attention_maps.figure import draw_figure
from lisa_models.errors import InputError
from lisa_models.ops.landmark import reference
from lisa_models.ops.lisa.portable import merge_heads, split_heads
from tests.analysis.test_attention_maps import all_rows, input_of, photograph, pixels
from tests.models.small import create, perturbed

GRID = (11, 19)
SMALL = {"landmarks": 6, "window": 10, "exact_below": 0}


@pytest.mark.parametrize("exact_below", [0, 1000])
@pytest.mark.parametrize("attention", ["landmark", "lisa_landmark"])
@torch.no_grad()
def test_the_rows_give_the_layers_output(attention, exact_below):
    options = SMALL | {"exact_below": exact_below}
    model = perturbed(create("deit", depth=1, reg_tokens=1, attention=attention, **options)).double()
    image, block = pixels(88, 152), model.blocks[0]
    maps, x = attention_maps(model, image)[0], input_of(block, model, image)
    mixed = all_rows(maps, "mixed") @ split_heads(block.attn.qkv(x).chunk(3, -1)[2], 2)
    assert_close(block.attn.proj(merge_heads(mixed)), block.attn(x, GRID))
    unit = F.normalize(mixed[0, :, 2:], dim=-1)
    assert_close(maps.mixed_similarity, ((unit @ unit.mT).sum((1, 2)) - 209) / (209 * 208))


@torch.no_grad()
def test_the_branches_and_hops_equal_the_dense_formulas():
    model = perturbed(create("deit", depth=1, attention="landmark", **SMALL)).double()
    image, block = pixels(88, 152), model.blocks[0]
    maps = attention_maps(model, image)[0]
    q, k, _ = split_heads(block.attn.qkv(input_of(block, model, image)), 6).chunk(3, 1)
    members = maps.clusters.flatten(1)
    direct, through = (
        part[0] for part in reference.shares(q[:, :, 1:], k, members[None], GRID, 8**-0.5, 6, 10)
    )
    assert maps.alpha == pytest.approx(direct.sum(-1).mean().item())
    together = F.pad((members[:, :, None] == members[:, None]).double(), (1, 0, 1, 0))
    together[:, 0, 0] = 1
    average = together / together.sum(-1, keepdim=True)
    hop = F.pad((q[0] @ (average @ k[0])[:, 1:].mT * 8**-0.5).softmax(-1), (1, 0))
    for patch in (0, 100, 208):
        rows = maps.rows(1 + patch, hops=4)
        assert_close(rows.local, F.normalize(direct[:, patch], p=1, dim=-1))
        assert_close(rows.walk, through[:, patch] / through[:, patch].sum(-1, keepdim=True))
        assert_close(rows.hops[3], (hop @ hop @ hop)[:, 1 + patch])
        assert_close(maps.exact_row(1 + patch), (q @ k.mT * 8**-0.5).softmax(-1)[0, :, 1 + patch])


@pytest.mark.parametrize(
    ("options", "point", "expected"),
    [
        (SMALL, (5, 5), ["the window", "through the landmarks", "the mix", "exact softmax, for", "clusters"]),
        (SMALL, None, ["exact softmax, for a prefix token", "clusters"]),
        ({}, (5, 5), ["exact softmax, at this size"]),
    ],
)
def test_the_picture_says_what_is_exact(options, point, expected):
    model, photo = create("deit", attention="landmark", **options), photograph()
    view = look(model, photo, "photo", Request([], point, None, None, 96), keep_all=False)
    titles = [axes.get_title() for axes in draw_figure(view).subfigs[0].axes if axes.get_title()][1:]
    assert all(part in title for part, title in zip(expected, titles, strict=True))
    assert view.alphas == {i: maps.alpha for i, maps in attention_maps(model, photo, img_size=96).items()}


@pytest.mark.parametrize("layout", ["pvt", "biformer"])
def test_a_pyramids_last_stage_is_shown(layout):
    (maps,) = attention_maps(create(layout, attention="landmark"), photograph()).values()
    assert_close(maps.rows(1).mixed.sum(-1), torch.ones(2))


def test_a_pyramid_with_no_landmark_layer_says_so():
    with pytest.raises(InputError, match="linear_stages"):
        attention_maps(create("swin", attention="landmark"), photograph())


def test_landmarks_inside_windows_are_refused():
    with pytest.raises(InputError, match="window_size"):
        attention_maps(create("swin_windowed", attention="landmark", linear_stages=[0]), photograph())

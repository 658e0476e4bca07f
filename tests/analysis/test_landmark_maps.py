import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lisa_models.analysis.attention_maps import attention_maps
from lisa_models.analysis.attention_maps.capture import Request, look
from lisa_models.analysis.attention_maps.figure import draw_figure
from lisa_models.errors import InputError
from lisa_models.ops.lisa.portable import split_heads
from tests.analysis.support import SIZE, input_of, photograph, pixels, with_landmarks
from tests.models.small import create


@pytest.mark.parametrize(
    ("attention", "options"),
    [("landmark", {}), ("landmark", {"tolerance": 0}), ("lisa_landmark", {"landmarks": 6})],
    ids=str,
)
@torch.no_grad()
def test_the_rows_give_the_layers_output(attention, options):
    model, image = with_landmarks(attention, **options).double(), pixels(*SIZE)
    block, maps = model.blocks[0], attention_maps(model, image)[0]
    x, block.attn.proj = input_of(block, model, image), torch.nn.Identity()
    y, v = split_heads(block.attn(x, maps.grid), 2)[0], split_heads(block.attn.qkv(x).chunk(3, -1)[2], 2)[0]
    for token in range(0, 727, 33):
        assert_close(torch.einsum("hn,hnd->hd", maps.rows(token).mixed, v), y[:, token])
    unit = F.normalize(y[:, 2:], dim=-1)
    assert_close(maps.mixed_similarity, ((unit @ unit.mT).sum((1, 2)) - 725) / (725 * 724))
    if attention == "landmark":
        assert_close(maps.similarity[1], maps.mixed_similarity)


@torch.no_grad()
def test_a_row_is_split_into_exact_keys_and_the_rest():
    model, image = with_landmarks().double(), pixels(*SIZE)
    maps, block = attention_maps(model, image)[0], model.blocks[0]
    q, k, _ = split_heads(block.attn.qkv(input_of(block, model, image)), 6)[0].chunk(3)
    softmax = (q @ k.mT * 8**-0.5).softmax(-1)
    assert_close(maps.rows(0).mixed, softmax[:, 0])
    assert maps.rows(0).walk is None and maps.clusters.shape == (2, 25, 29)
    rows = next(rows for token in range(300, 400) if (rows := maps.rows(token)).local.count_nonzero() == 256)
    assert ((rows.local > 0) != (rows.walk > 0)).all()
    assert_close(maps.exact_row(300), softmax[:, 300])
    shares = [(rows.mixed * (rows.local > 0)).sum(1) for rows in map(maps.rows, range(20, 727, 23))]
    assert maps.alpha == pytest.approx(torch.stack(shares).mean().item(), abs=0.1)
    with pytest.raises(InputError, match="no hops"):
        maps.rows(300, hops=2)


@pytest.mark.parametrize(
    ("size", "point", "expected"),
    [
        (SIZE, (70, 60), ["exact keys", "through the landmarks", "the mix", "for comparison", "clusters"]),
        (SIZE, None, ["exact softmax, for this token", "clusters"]),
        (48, (70, 60), ["exact softmax, as landmarks would not pay"]),
    ],
)
def test_the_picture_says_what_is_exact(size, point, expected):
    model, photo = with_landmarks(depth=2), photograph()
    view = look(model, photo, "photo", Request([], point, None, None, size, photo.size))
    titles = [axes.get_title() for axes in draw_figure(view).subfigs[0].axes if axes.get_title()][1:]
    assert all(part in title for part, title in zip(expected, titles, strict=True))
    assert view.alphas == {i: maps.alpha for i, maps in attention_maps(model, photo, img_size=size).items()}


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

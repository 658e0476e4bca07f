import copy
import math
import re
import shlex

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lisa_models import use_backend
from lisa_models.analysis.attention_maps import attention_maps, capture, figure
from lisa_models.analysis.attention_maps.capture import Request, look
from lisa_models.analysis.attention_maps.figure import draw_figure
from lisa_models.errors import InputError
from lisa_models.layers.position import resize_table
from lisa_models.models.folder import save_model_folder
from lisa_models.ops.lisa import reference
from lisa_models.ops.lisa.operands import Settings, Weights
from lisa_models.ops.lisa.portable import split_heads
from lisa_models.pictures import reading
from tests.analysis.support import all_rows, input_of, photograph, pixels
from tests.manual import run_snippets
from tests.models.small import create, perturbed
from tests.training.commands import lisa, refusal

GRID = (6, 7)
INFINITE = {"truncation": "inf", "hop_weighting": "geometric", "beta": 0.8}


class Dense:
    """The reference backend's n × n matrices for one layer of a ViT."""

    @torch.no_grad()
    def __init__(self, model, image, index):
        self.layer = layer = model.blocks[index].attn
        q, k, v = layer.qkv(input_of(model.blocks[index], model, image)).chunk(3, -1)
        k = k + torch.cat([layer.key_pos_prefix, resize_table(layer.key_pos, GRID).flatten(0, 1)])
        self.settings = Settings(2, *GRID, layer.num_prefix_tokens, layer.local_window, 3.0, False, None)
        q, k = (reference._features(part, layer.scale, self.settings) for part in (q, k))
        self.q, self.k, self.v = (split_heads(part, 2) for part in (q, k, v))
        self.local = reference._local_matrix(self.q, self.k, self.settings)[0]

    @torch.no_grad()
    def walk(self, **weights):
        given = Weights(**dict.fromkeys(Weights._fields) | weights)
        return reference._walk_matrix(self.q, self.k, given, self.settings)[0]

    def hop(self, t):
        return self.walk(hop_weights=F.one_hot(torch.tensor(t)).double())

    def gated(self):
        gate = self.layer.gate.named_parameters()
        return self.walk(**{name.replace(".", "_"): parameter for name, parameter in gate})


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2, "truncation": 5, "local_window": 5}], ids=str)
def test_rows_equal_the_dense_reference(options):
    model, image = perturbed(create("deit", **options)).double(), pixels()
    maps, dense = attention_maps(model, image)[1], Dense(model, image, 1)
    alpha = dense.layer.alpha_logit.sigmoid().item()
    hops = torch.stack([dense.hop(t) for t in range(6)])
    assert maps.grid == GRID and maps.alpha == pytest.approx(alpha)
    exact = {"rtol": 1e-9, "atol": 1e-12}
    assert_close(all_rows(maps, "hops", 6), hops, **exact)
    assert_close(all_rows(maps, "walk"), dense.gated(), **exact)
    assert_close(all_rows(maps, "local"), dense.local, **exact)
    assert_close(all_rows(maps, "mixed"), (1 - alpha) * dense.gated() + alpha * dense.local, **exact)
    weighted = maps.hop_weights[..., None] * hops[: options.get("truncation", 3)]
    assert_close(weighted.sum(0), dense.gated(), **exact)


def test_similarity_is_the_mean_cosine_over_all_pairs_of_patches():
    model, image = perturbed(create("deit")).double(), pixels()
    maps, dense = attention_maps(model, image)[1], Dense(model, image, 1)

    def mean_cosine(matrix):
        units = F.normalize(matrix @ dense.v[0], dim=-1)[:, 1:]
        return (units @ units.mT)[:, ~torch.eye(42, dtype=torch.bool)].mean(1)

    assert_close(maps.similarity, torch.stack([mean_cosine(dense.hop(t)) for t in range(12)]))
    assert_close(maps.mixed_similarity, mean_cosine(all_rows(maps, "mixed")))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *(("deit", {"attention": name}) for name in ("flatten", "linear", "agent", "lisa_agent")),
        ("deit", {"attention": "lisa_angular"}),
        ("deit", INFINITE),
        ("deit", {"hop_weighting": "geometric", "beta": 0.3, "feature_map": "elu", "focus_power": 2}),
        ("deit", {"alpha": 0}),
        ("deit", {"alpha": 1}),
        ("deit", {"alpha": 0, "truncation": 1}),
        ("deit", {"class_token": False, "alpha": 0.2}),
        ("pvt", {}),
        ("biformer", {}),
        ("swin", {}),
        ("swin", {"window_size": 4}),
        ("swin", {"window_size": 4, **INFINITE}),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_mix_gives_the_layers_own_output(layout, options):
    model = perturbed(create(layout, **options)).double()
    # A pyramid's first grid has at least 8 patches a side. Swin pads, which these sizes make it do.
    image = pixels(*{"deit": (48, 56), "swin": (22, 27)}.get(layout, (32, 38)))
    maps = attention_maps(model, image, layers=[1])[1]
    block = model.get_submodule(maps.name)
    x = input_of(block, model, image)
    block.attn.proj = torch.nn.Identity()
    for convolution in block.attn.modules():
        if isinstance(convolution, torch.nn.Conv2d):
            convolution.load_state_dict({name: 0 * p for name, p in convolution.named_parameters()})
    with use_backend("reference"):
        output = split_heads(block._attend(x, maps.grid), 2)
    v = split_heads(block.attn.qkv(x).chunk(3, -1)[2], 2)
    assert_close(all_rows(maps, "mixed") @ v, output, rtol=1e-9, atol=1e-12)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_a_large_image_allocates_no_token_by_token_matrix(tmp_path):
    save_model_folder(perturbed(create("deit", depth=1)), tmp_path)
    photograph().resize((1024, 1024)).save(tmp_path / "large.bmp")
    with LargestTensor() as largest:
        lisa("show", tmp_path, tmp_path / "large.bmp", "--img-size=1024", "--output", tmp_path / "out.png")
    assert largest.size == 3 * 1024**2  # the pixels; a matrix over these 16,385 tokens is 85 times that


def test_a_point_names_the_patch_under_it():
    model = create("deit")
    maps = attention_maps(model, photograph(160, 360), img_size=48)[0]
    assert maps.grid == (14, 6)
    # 180 is on a border, which a division by the patch's height of 25.71… would miss.
    for point, cell in {(0, 0): [0, 0], (159, 0): [0, 5], (80, 180): [7, 3], (79, 359): [13, 2]}.items():
        assert maps.on_grid(maps.rows(maps.token_at(*point)).hops[0, 0]).nonzero().tolist() == [cell]
    cut = attention_maps(model, pixels(23, 23))[0]
    assert [cut.token_at(x, 0) for x in (7, 8, 22)] == [1, 2, 2]


def test_a_photograph_gets_the_models_preprocessing():
    model, image = perturbed(create("deit")), photograph(56, 48)
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.9), "std": (0.5, 0.1, 0.3)}
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    values = torch.tensor(list(image.tobytes())).view(48, 56, 3) / 255
    expected = attention_maps(model, ((values - mean) / std).permute(2, 0, 1))[0]
    assert_close(attention_maps(model, image, img_size=48)[0].rows(9).mixed, expected.rows(9).mixed)


def test_the_model_runs_in_eval_mode_and_is_left_as_it_was():
    model, image = perturbed(create("biformer", drop_path_rate=0.5)), photograph()
    expected = attention_maps(model, image)[2].rows(0).mixed
    model.train().stages[1].eval()
    modes, state = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    with torch.autocast("cpu"):
        assert_close(attention_maps(model, image)[2].rows(0).mixed, expected)
    assert [module.training for module in model.modules()] == modes
    assert not any(module._forward_hooks for module in model.modules())
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_half_precision_model_gives_fp32_maps():
    model, image = perturbed(create("deit")), photograph()
    expected = attention_maps(model, image)[0].rows(9).mixed
    assert_close(attention_maps(model.bfloat16(), image)[0].rows(9).mixed, expected, rtol=0.1, atol=1e-3)


def with_nan_values(model):
    model.blocks[2].attn.qkv.bias.data[-1] = math.nan
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: attention_maps(m.blocks[0], pixels()), "need a whole model"),
        (lambda m: attention_maps(create("deit", attention="angular"), pixels()), "'angular' has no factor"),
        (lambda m: attention_maps(create("pvt", linear_stages=[0]), pixels(), layers=[2]), "softmax.*0, 1"),
        (lambda m: attention_maps(create("deit", in_chans=4), photograph()), "4 channels"),
        (lambda m: attention_maps(with_nan_values(m), pixels()), "blocks.2 is not finite"),
        (lambda m: attention_maps(m, "photo.jpg"), "PIL image or a tensor"),
        (lambda m: attention_maps(m, pixels()[None]), "one normalised image"),
        (lambda m: attention_maps(m, pixels().byte()), "one normalised image"),
        (lambda m: attention_maps(m, pixels(7, 56)), "at least 8"),
        (lambda m: attention_maps(m, pixels(), img_size=64), "leave it out"),
        (lambda m: attention_maps(m, photograph(), img_size=0), "at least 1"),
        (lambda m: attention_maps(m, photograph(9000, 1)), "Crop the image"),
        (lambda m: attention_maps(m, pixels(), layers=1), r"such as \[1\]"),
        (lambda m: attention_maps(m, pixels())[0].rows(43), "from 0 to 42"),
        (lambda m: attention_maps(m, pixels())[0].rows(0, hops=13), "from 0 to 12"),
    ],
)
def test_bad_input_from_python(call, message):
    with pytest.raises(InputError, match=message):
        call(create("deit"))


def panels(model, image, **request):
    """The view's maps, and the figure's axes by title."""
    usual = {"layers": [1], "point": (50, 90), "head": None, "hops": None, "img_size": 48}
    asked = Request(**usual | request, full_size=image.size)
    view = look(model, image, "photo.png", asked)
    return view.layers[1], {axes.get_title(): axes for axes in draw_figure(view).axes}


def test_the_picture_draws_the_rows_of_the_chosen_patch_and_head():
    model = perturbed(create("deit"))
    maps, drawn = panels(model, photograph(), head=1)
    rows = maps.rows(1 + 4 * 7 + 2)

    def titled(start):
        (axes,) = (axes for title, axes in drawn.items() if title.startswith(start))
        return axes

    expected = {
        "local": rows.local,
        "the mix": 43 * rows.mixed,
        **{f"hop {t}": 43 * rows.hops[t] for t in range(3)},
        **{f"gate: each patch's weight for hop {t}": maps.hop_weights[t] for t in range(3)},
    }
    for title, weights in expected.items():
        assert_close(torch.tensor(titled(title).images[-1].get_array().filled(0)), maps.on_grid(weights[1]))
        assert titled(title).patches[0].get_xy() == (2, 4)
    alphas = [block.attn.alpha_logit.sigmoid().item() for block in model.blocks]
    assert [bar.get_height() for bar in titled("The local").patches] == pytest.approx(alphas)
    (curve,) = (line for line in titled("Over").lines if line.get_label() == "head 1")
    assert_close(torch.tensor(curve.get_ydata()), maps.similarity[:, 1])


def test_a_few_patches_do_not_set_the_colour_scale():
    maps, drawn = panels(perturbed(create("deit")), photograph(), img_size=96, point=(0, 0), head=0)
    distant = 169 * maps.on_grid(maps.rows(1).mixed[0])
    distant[:2, :2] = 0
    second = distant.flatten().sort().values[-2].item()
    assert drawn["the mix"].images[-1].get_clim()[1] == pytest.approx(second)


@pytest.mark.parametrize(
    ("options", "asked", "expected"),
    [
        ({"alpha": 1}, {}, ["local", "the mix"]),
        ({"attention": "flatten"}, {"hops": 3}, ["the mix", "hop 0", "hop 1", "hop 2: not used"]),
        ({"hop_weighting": "geometric", "truncation": 1}, {"point": None}, ["local", "the mix", "hop 0"]),
    ],
    ids=str,
)
def test_the_picture_has_only_the_parts_that_the_layer_has(options, asked, expected):
    titles = list(panels(create("deit", **options), photograph(), **asked)[1])[1:-2]
    assert [title[: len(start)] for title, start in zip(titles, expected, strict=True)] == expected


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model_folder(create("deit"), "model")
    photograph().save("photo.png")
    return tmp_path


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_command_writes_a_picture_whatever_the_names(here):
    save_model_folder(create("swin", num_classes=1), "model", class_names=[r"$\unknown{$ 猫"])
    (here / "photo.png").rename("猫 $_$.png")
    assert "Wrote 猫 $_$-attention.png" in lisa("show", "model", "猫 $_$.png", "--point", "139,119").out
    assert (here / "猫 $_$-attention.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("huge_from", [0, 2**25])
@pytest.mark.parametrize(("size", "grid"), [("16", (2, 4)), ("16x16", (2, 2)), ("40x24", (5, 3))])
def test_a_point_is_a_pixel_of_the_file(here, monkeypatch, huge_from, size, grid):
    views = []
    monkeypatch.setattr(figure, "draw_png", lambda shown: views.append(shown) or b"")
    monkeypatch.setattr(reading, "HUGE_PIXELS", huge_from)
    monkeypatch.setattr(capture, "PHOTO_SIDE", 50)
    Image.new("RGB", (800, 400), "red").save("photo.jpg")
    lisa("show", "model", "photo.jpg", "--img-size", size, "--point=790,10")
    (maps,) = views[0].layers.values()
    assert maps.grid == grid and views[0].token(maps) == maps.num_prefix_tokens + grid[1] - 1


def test_an_existing_file_is_replaced_only_on_request(here):
    (here / "photo-attention.html").write_text("mine")
    assert "--overwrite" in refusal("show", "model", "photo.png", "--html")
    assert (here / "photo-attention.html").read_text() == "mine"
    lisa("show", "model", "photo.png", "--html", "--overwrite")
    assert (here / "photo-attention.html").read_text("utf-8").startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model photo.png --point 140,0", "X from 0 to 139 and Y from 0 to 119"),
        ("model photo.png --point nan,0", "outside the image"),
        ("model photo.png --point 1,2,3", "takes X,Y"),
        ("model photo.png --layer 3", "no layer 3. Choose among layers 0, 1, 2"),
        ("model photo.png --layer 0 --layer 1", "add --html"),
        ("model photo.png --head 2", "Give 0 to 1"),
        ("model photo.png --output photo.png --overwrite", "the photograph itself"),
        ("model photo.png --output model", "is a folder"),
        ("model photo.png --output page.html", "add --html"),
        ("model photo.png --html --img-size 4096 --layer 0 --layer 1 --layer 2", "smaller --img-size"),
        ("model missing.png", "cannot read missing.png"),
        ("model model/config.json", "not an image"),
        (". photo.png", "not a model folder"),
    ],
)
def test_bad_input_to_the_command(here, arguments, message):
    before = sorted(here.rglob("*"))
    assert message in refusal("show", *arguments.split())
    assert sorted(here.rglob("*")) == before


def test_a_model_without_the_part_asked_for_is_refused(here):
    save_model_folder(create("pvt"), "model")
    assert "no class token" in refusal("show", "model", "photo.png", "--point=cls")
    save_model_folder(create("pvt", attention="softmax"), "model")
    assert "'softmax' has no factored" in refusal("show", "model", "photo.png", "--html")


def test_the_manual_runs(here, pytestconfig):
    page = (pytestconfig.rootpath / "docs/attention-maps.md").read_text("utf-8")
    save_model_folder(create("deit", depth=8, img_size=32), "runs/mine")
    photograph(320, 240).save("photo.jpg")
    for command in re.findall(r"^lisa (show .*)", page, re.M):
        lisa(*shlex.split(command, comments=True))
    assert sorted(path.suffix for path in here.glob("photo-attention.*")) == [".html", ".png"]
    names = run_snippets("docs/attention-maps.md")
    assert names["heat"].shape == (4, 5)

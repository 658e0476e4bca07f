import json

import pytest
import timm

from lisa_models import LiSAAttention
from lisa_models.analysis.counts import count, count_model
from lisa_models.analysis.paper import PAPER_ROWS
from lisa_models.layers.softmax import SoftmaxAttention
from lisa_models.models.folder import save_model_folder
from tests.models.small import LAYOUTS, create
from tests.training.commands import lisa, refusal

# No one convention for LayerNorm fits all of Table 1: these two rows agree only when it is left out.
ROWS_WITHOUT_NORMS = {("lisa_pvt_small", "softmax"), ("lisa_swin_tiny", "softmax")}


@pytest.mark.parametrize("hops", [2, 3, 5])
def test_a_lisa_layer_costs_what_the_formula_says(hops):
    c, h, d = 64, 2, 32
    layer = LiSAAttention(c, h, (8, 8), truncation=hops)
    totals = []
    for side in (32, 64):
        n = side * side
        projections, normaliser, gate, local, conv = (
            4 * n * c * c,
            n * c,
            (2 * d + hops) * n * c,
            18 * n * c,
            25 * n * c,
        )
        walk = hops * n * c * d + (n * c * d + (hops - 2) * h * d**3 if hops > 2 else 0)
        totals.append(count(layer, (1, n, c), (side, side)).macs)
        assert totals[-1] == projections + normaliser + gate + walk + local + conv
    assert totals[1] / totals[0] == pytest.approx(4, abs=0.05)


def test_softmax_products_are_counted():
    assert (
        count(SoftmaxAttention(64, 2), (1, 100, 64), (10, 10)).macs == 4 * 100 * 64 * 64 + 2 * 100 * 100 * 64
    )


@pytest.mark.parametrize("attention", ["lisa", "softmax"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_counting_each_kind_of_block_once_equals_running_them_all(layout, attention):
    model = create(layout, attention=attention, img_size=(40, 72))
    assert count_model(model) == count(model, (1, 3, 40, 72))


def test_a_hybrid_counts_both_kinds_of_block():
    model = create("deit", blocks=[1])
    assert count_model(model) == count(model, (1, 3, 64, 64))


@pytest.mark.parametrize("key", [key for key, row in PAPER_ROWS.items() if row.gmacs], ids="-".join)
def test_table_1(key):
    counts = count_model(timm.create_model(key[0], attention=key[1], device="meta"))
    macs = counts.products if key in ROWS_WITHOUT_NORMS else counts.macs
    assert macs / 1e9 == pytest.approx(PAPER_ROWS[key].gmacs, abs=0.01)
    assert counts.parameters / 1e6 == pytest.approx(PAPER_ROWS[key].millions_of_parameters, abs=0.01)


def test_list_shows_the_papers_figures_only_for_its_own_rows():
    rows = {line.split()[0]: line.split()[1:] for line in lisa("list", "pvt_[tm]").out.splitlines()}
    assert rows["lisa_pvt_tiny"] == ["224x224", "12.161", "2.115", "12.16", "2.12", "78.53"]
    assert rows["lisa_pvt_medium"][3:] == ["-"] * 3
    assert "78.53" not in lisa("list", "pvt_tiny", "--img-size", "512").out
    assert len(lisa("list", "--recipes").out.splitlines()) == len(PAPER_ROWS)


def test_info(tmp_path):
    assert (
        "The paper's figures: 7.24 M parameters, 3.75 G"
        in lisa("info", "lisa_deit_tiny", "--img-size=384").out
    )
    assert "no row" in lisa("info", "lisa_deit_tiny", "--model-kwargs", "truncation=5").out
    model = create("biformer")
    save_model_folder(model, tmp_path)
    answer = json.loads(lisa("info", tmp_path, "--json").out)
    assert answer["parameters"] == sum(p.numel() for p in model.parameters()) and answer["paper"] is None


def test_info_counts_timms_own_models():
    def macs(*arguments):
        return json.loads(lisa("info", *arguments, "--json").out)["macs_without_norms"]

    assert macs("resnet18") == 1_814_073_344  # torchvision publishes 1.814 G
    assert macs("resnet18", "--img-size=448") - 512_000 == 4 * (1_814_073_344 - 512_000)
    small = ["--img-size=64x96", "--model-kwargs=depth=2"]
    assert macs("deit_tiny_patch16_224", *small) == macs(
        "lisa_deit_tiny", *small, "--model-kwargs=attention=softmax"
    )


@pytest.mark.parametrize("attention", ["landmark", "lisa_landmark"])
def test_info_shows_that_landmark_attention_is_nearly_linear(attention):
    options = ["--json", "--model-kwargs=depth=1", f"--model-kwargs=attention={attention}"]
    small, large = (
        json.loads(lisa("info", "lisa_deit_tiny", f"--img-size={side}", *options).out)
        for side in (1024, 2048)
    )
    assert 4 < large["macs"] / small["macs"] < 5.5  # softmax's is about 13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "resnet19"], "Did you mean resnet"),
        (["info", "lisa_pvt_tiny", "--img-size", "big"], "800x1344"),
        (["info", "lisa_pvt_tiny", "--img-size", "99999999"], "1 to 65536"),
        (["info", "lisa_pvt_tiny", "--img-size", "8"], "at least 32"),
        (["info", "lisa_pvt_tiny", "--model-kwargs", "hops=2"], "unknown model option 'hops'"),
        (["info", "lisa_pvt_tiny", "--model-kwargs", "features_only=True"], "features_only"),
        (["list", "resnet"], "no name matches"),
    ],
)
def test_bad_input(arguments, message):
    assert message in refusal(*arguments)


def test_an_attention_pool_is_counted():
    """It adds keys and values for 16 tokens, one query, its two products, a projection and an MLP."""
    pooled, averaged = (
        count_model(
            timm.create_model("lisa_vit_tiny", img_size=64, depth=1, class_token=False, global_pool=pool)
        )
        for pool in ("map", "avg")
    )
    assert pooled.products - averaged.products == (2 * 16 + 2 + 8) * 192**2 + 2 * 16 * 192

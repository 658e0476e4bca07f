"""The page of `lisa show --html`, in a real browser."""

import re
import shutil

import matplotlib
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from lisa_models.analysis.attention_maps import attention_maps
from lisa_models.models.folder import save_model_folder
from tests.analysis.support import with_landmarks
from tests.models.small import create, perturbed
from tests.training.commands import lisa

BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
SIZE = (210, 180)
FP16 = {"rtol": 3e-3, "atol": 1e-8}  # the page keeps its factors in fp16


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest.fixture
def photo():
    return Image.fromarray(torch.randint(256, (SIZE[1], SIZE[0], 3), dtype=torch.uint8).numpy())


@pytest.fixture
def show(browser, photo, tmp_path):
    """Opens a model's page. The test fails if the page reports an error, or loads any other file."""
    output, problems = tmp_path / "page.html", []

    def open_page(model, *arguments, name="photo.png", class_names=None):
        save_model_folder(model, tmp_path / "model", class_names=class_names)
        photo.save(tmp_path / name)
        lisa("show", tmp_path / "model", tmp_path / name, "--html", "--output", output, *arguments)
        page.goto(output.as_uri())
        return page

    with browser.new_page(offline=True) as page:
        page.set_default_timeout(20_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda sent: sent.url == output.as_uri() or problems.append(sent.url))
        yield open_page
    assert not problems


def values(page):
    return torch.tensor(page.evaluate("Array.from(state.values)"), dtype=torch.float32)


def position(page, x, y):
    """Where a pixel of the photograph is on the map."""
    box = page.locator("#stage").bounding_box()
    return {"x": x / SIZE[0] * box["width"], "y": y / SIZE[1] * box["height"]}


def test_a_click_or_an_arrow_key_picks_the_patch(show, photo):
    model = perturbed(create("deit"))
    page = show(model, "--img-size=48", "--point=100,20", "--layer=2", "--layer=0", "--head=1")
    maps = attention_maps(model, photo, img_size=48)[2]

    def assert_at(row, column):
        assert page.inner_text("#status").startswith(f"Row {row}, column {column} of 6 × 7.")
        assert_close(values(page), maps.rows(1 + 7 * row + column).mixed[1], **FP16)
        mark, stage = (page.locator(name).bounding_box() for name in ("#mark", "#stage"))
        corner = {axis: mark[axis] - stage[axis] for axis in "xy"}
        assert corner == pytest.approx(position(page, 30 * column, 30 * row), abs=1)

    assert page.locator("#layer option").all_inner_texts() == ["0: blocks.0", "2: blocks.2"]
    assert_at(0, 3)
    page.click("#stage", position=position(page, 205, 125))
    assert_at(4, 6)
    for key in ("ArrowRight", "ArrowUp", "ArrowLeft"):  # the first meets the border
        page.keyboard.press(key)
    assert_at(3, 5)
    page.click("#prefix")
    assert_close(values(page), maps.rows(0).mixed[1], **FP16)
    assert page.is_hidden("#mark")


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("deit", {"reg_tokens": 2, "local_window": 5}),
        ("deit", {"attention": "flatten"}),
        ("deit", {"attention": "lisa_agent", "truncation": "inf", "hop_weighting": "geometric"}),
        ("deit", {"alpha": 1}),
        ("swin", {"window_size": 4, "num_heads": (2, 4, 2, 2)}),
    ],
    ids=str,
)
def test_every_choice_gives_pythons_numbers(show, photo, layout, options):
    model = perturbed(create(layout, **options))
    page, layers = show(model, "--hops=4", "--point=105,10"), attention_maps(model, photo)
    for index, head in [(1, "mean"), (2, "1")]:
        maps = layers[index]
        rows = maps.rows(maps.token_at(105, 10), hops=4)
        expected = {
            **{"mix": rows.mixed, "walk": rows.walk, "local": rows.local},
            **{f"hop {t}": row for t, row in enumerate(rows.hops)},
            **{f"gate {t}": weights for t, weights in enumerate(maps.hop_weights[:4])},
        }
        page.select_option("#layer", str(index))
        page.select_option("#head", head)
        assert page.locator("#head option").count() == 1 + maps.num_heads
        offered = page.locator("#map option").evaluate_all("all => all.map((option) => option.value)")
        assert offered == [name for name, weights in expected.items() if weights is not None]
        for name in offered:
            page.select_option("#map", name)
            assert_close(
                values(page), expected[name].mean(0) if head == "mean" else expected[name][1], **FP16
            )
        assert f"α = {maps.alpha:.2f}" in page.inner_text("#status")


@pytest.mark.parametrize(("attention", "options"), [("landmark", {}), ("lisa_landmark", {"landmarks": 6})])
def test_landmark_attention_gives_pythons_numbers(show, photo, attention, options):
    model = with_landmarks(attention, **options)
    page = show(model, "--img-size=200", "--point=200,100")
    maps = attention_maps(model, photo, img_size=200)[0]
    token = maps.token_at(200, 100)
    (direct, through), rows = maps._branches(token), maps.rows(token)
    expected = {"mix": rows.mixed, "exact": maps.exact_row(token), "local": direct, "walk": through}
    assert (rows.mixed - expected["exact"]).abs().sum() > 0.05
    for name, row in (expected | {f"hop {t}": row for t, row in enumerate(rows.hops)}).items():
        page.select_option("#map", name)
        assert (values(page) - row.mean(0)).abs().sum() < 0.01  # rounding may swap the last of the exact keys
    page.click("#prefix")
    page.select_option("#map", "mix")
    assert_close(values(page), maps.rows(0).mixed.mean(0), rtol=2e-2, atol=1e-5)


def test_the_colours_and_the_readout_show_those_numbers(show, photo):
    model = perturbed(create("deit"))
    page, maps = show(model, "--img-size=96"), attention_maps(model, photo, img_size=96)[1]
    page.select_option("#map", "hop 1")
    row = 169 * maps.on_grid(maps.rows(maps.token_at(105, 90)).hops[1].mean(0))
    low, high = row.min().item(), row.flatten().sort().values[-2].item()  # 1 of 168 is above the scale
    painted = page.evaluate("Array.from(heat.getContext('2d').getImageData(0, 0, 14, 12).data)")
    colours = matplotlib.colormaps["inferno"](((row - low) / (high - low)).numpy(), bytes=True)
    assert_close(torch.tensor(painted).view(12, 14, 4), torch.tensor(colours).long(), rtol=0, atol=6)
    assert float(page.inner_text("#high")[:-1]) == pytest.approx(high, rel=0.01)
    assert page.inner_text("#high").endswith("+")
    page.hover("#stage", position=position(page, 20, 140))
    where, _, number = page.inner_text("#pointed").partition(": ")
    assert where.endswith("row 9, column 1")
    assert float(number) == pytest.approx(row[9, 1].item(), rel=0.01)


def test_file_and_class_names_stay_text(show):
    name = "<img src=x onerror=alert(1)> &amp; 猫.png"
    label = '</script><b id="bold">"/* script */ /* data */ <!--<script>\\'
    model = create("deit", num_classes=1)
    torch.nn.init.zeros_(model.head.weight)
    page = show(model, name=name, class_names=[label])
    assert page.text_content("#title") == page.title() == f"{name}, seen by lisa_deit_tiny: {label} (50%)"
    assert page.locator("#bold, #title *").count() == 0
    assert page.inner_text("#status").startswith("Row 4")  # the script ran to its end


@pytest.mark.parametrize("attention", ["lisa", "landmark", "lisa_landmark"])
def test_a_page_keeps_as_many_layers_as_stay_small(photo, tmp_path, monkeypatch, attention):
    save_model_folder(create("deit", attention=attention, depth=6), tmp_path)
    photo.resize((21, 18)).save(tmp_path / "photo.png")
    output = tmp_path / "page.html"
    command = "show", tmp_path, tmp_path / "photo.png", "--html", "--img-size=300", "--overwrite", "--output"
    assert "only these" not in lisa(*command, output, "--layer=0").out
    limit = 2.5 * output.stat().st_size
    monkeypatch.setattr("lisa_models.analysis.attention_maps.page.USUAL_BYTES", limit)
    assert re.search(r"only these layers: (0, 3|1, 3, 5|3)\.", lisa(*command, output).out)
    assert output.stat().st_size < limit

import json
import shlex
import shutil

import numpy as np
import pytest
import timm
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

from lisa_models.models.folder import save_model_folder
from tests.models.small import create, perturbed
from tests.sharing.cards import blocks, follow, predicted
from tests.training.commands import TINY, lisa, metrics
from tests.training.folders import CLASSES


def card_in(folder):
    return (folder / "README.md").read_text("utf-8")


def test_a_trained_model_works_from_its_card_alone(run, data, picture, tmp_path, monkeypatch):
    for name in ("README.md", "config.json", "model.safetensors"):
        shutil.copy(run / name, tmp_path)
    card, expected = card_in(tmp_path), predicted(run, picture)
    printed, probabilities = follow(card, tmp_path, picture)
    assert dict(zip(CLASSES, probabilities, strict=True)) == pytest.approx(expected, abs=1e-5)
    assert printed.split()[1] == max(expected, key=expected.get)
    monkeypatch.chdir(tmp_path)
    assert printed.split()[1] in lisa(*shlex.split(blocks(card, "sh")[-1])[1:]).out

    assert blocks(card, "text")[0].split()[1::2] == list(CLASSES)
    assert f"Top-1 {metrics(run)[-1]['val_top1']:.1f}% on {3 * len(CLASSES)} held-out images" in card
    assert run.parent.name not in card
    metadata = ModelCard(card).data
    assert (metadata.library_name, metadata.pipeline_tag) == ("timm", "image-classification")


@pytest.mark.parametrize(
    ("options", "saving"),
    [
        ({"in_chans": 1}, {}),
        ({"num_classes": 0}, {}),
        ({"num_classes": 1}, {}),
        ({}, {"multi_label": True}),
        ({}, {"preprocessing": {"pixel_range": (0, 16383), "crop_mode": "squash"}}),
    ],
)
def test_the_snippet_agrees_with_lisa_predict(options, saving, tmp_path):
    save_model_folder(perturbed(create("deit", **options)), tmp_path, **saving)
    pixels = np.random.default_rng(0).integers(20_000, size=(70, 90), dtype=np.uint16)
    Image.fromarray(pixels).save(picture := tmp_path / "deep.png")
    expected = predicted(tmp_path, picture)
    expected = [expected[name] for name in sorted(expected)] if isinstance(expected, dict) else expected
    assert follow(card_in(tmp_path), tmp_path, picture)[1] == pytest.approx(expected, abs=1e-5)


def test_the_snippet_runs_with_more_channels_than_a_picture_has(picture, tmp_path):
    save_model_folder(create("deit", in_chans=5), tmp_path)
    assert len(follow(card_in(tmp_path), tmp_path, picture)[1]) == 7


def test_a_students_card_names_its_teacher_and_no_path(converted, data, tmp_path):
    score = json.loads((converted / "config.json").read_text())["extra"]["conversion"]["score"]
    assert f"is {score:.3f}" in card_in(converted)
    lisa("train", data, "--init", converted, "--epochs=1", "--device=cpu", "--output", tmp_path)
    for card in map(card_in, (converted, tmp_path)):
        assert "derive from `dino`" in card and "was not recorded" in card and "secret" not in card


def test_the_licence_of_the_first_weights_is_passed_on(run, data, tmp_path):
    model = timm.create_model(f"local-dir:{run}", pretrained=True)
    model.pretrained_cfg["license"] = "cc-by-nc-4.0"
    save_model_folder(model, tmp_path / "first")
    lisa("train", data, *TINY, "--epochs=1", "--init", tmp_path / "first", "--output", tmp_path / "second")
    assert "`cc-by-nc-4.0`" in card_in(tmp_path / "second")


def test_names_stay_text(picture, tmp_path):
    names = [
        "```",
        "a\n```python\nraise SystemExit\n```",
        "<b>x</b>",
        "![x](y)",
        "{{ 7*7 }}",
        "é\udcff",
        "# a\r",
    ]
    model = create("deit")
    model.pretrained_cfg["license"] = "`` <i>x</i>\n\n# [a](b)"
    save_model_folder(model, tmp_path, class_names=names, extra={"teacher": {"name": "`<u>*x*`"}})
    card = card_in(tmp_path)
    page = MarkdownIt().render(card)
    assert page.count("<h1>") == 1 and not any(
        tag in page for tag in ("<b>", "<i>", "<u>", "<img", "<a ", "<em")
    )
    assert len(blocks(card, "text")[0].splitlines()) == len(names) and "{{ 7*7 }}" in card
    assert len(follow(card, tmp_path, picture)[1]) == len(names)


def test_many_classes_are_cut_short(tmp_path):
    save_model_folder(create("deit", num_classes=1200), tmp_path, class_names=[f"c{n}" for n in range(1200)])
    assert len(blocks(card_in(tmp_path), "text")[0].splitlines()) == 100 and "all 1,200" in card_in(tmp_path)


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        (lambda card: card, False),
        (lambda card: b"\xef\xbb\xbf" + card.replace(b"\n", b"\r\n"), False),
        (lambda card: card.replace(b"None were", b"Fine ones were"), True),
        (lambda card: card + b"Ask Ada.\n", True),
        (lambda card: "Mes modèles".encode("utf-16"), True),
        (lambda card: b"", True),
    ],
)
def test_only_an_unedited_card_is_rewritten(change, is_kept, tmp_path):
    save_model_folder(create("deit"), tmp_path)
    path = tmp_path / "README.md"
    path.write_bytes(before := change(path.read_bytes()))
    save_model_folder(create("pvt"), tmp_path)
    assert path.read_bytes() == before if is_kept else "lisa_pvt_tiny" in card_in(tmp_path)


@pytest.mark.parametrize(
    ("url", "requirement"),
    [
        ("https://ada:secret@example.org/a/lisa.git", "git+https://example.org/a/lisa.git@abc123"),
        ("ssh://git@example.org/a/lisa.git", "git+ssh://git@example.org/a/lisa.git@abc123"),
        ("file:///home/ada/lisa", "./lisa-models"),
    ],
)
def test_the_install_line_follows_this_installation(url, requirement, tmp_path, monkeypatch):
    (record := tmp_path / "lisa_models-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: lisa-models\nVersion: 0.1.0\n")
    origin = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    save_model_folder(create("deit"), tmp_path / "saved")
    assert blocks(card_in(tmp_path / "saved"), "sh")[0] == f"pip install {requirement}\n"

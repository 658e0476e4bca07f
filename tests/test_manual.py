"""What holds for the whole manual. Snippets that need more are run beside their subject's tests."""

import re

import pytest
import torch
import transformers
import typer

from lisa_models.cli.app import build_app
from lisa_models.ops import record_landmarks
from tests.manual import ROOT, commands, run_snippets
from tests.training.commands import TINY, lisa
from tests.training.folders import CLASSES, write_classes

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)[)"]', page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_every_command_has_the_flags_shown():
    root = typer.main.get_command(build_app())
    shown = [words for page in PAGES for words in commands(page) if words[0] != "run"]  # a script's own flags
    assert len(shown) > 20
    for words in shown:
        command = root
        for word in words:
            command = command.commands[word] if hasattr(command, "commands") else command
        known = {
            flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, words


def test_the_readme_builds_its_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a folder of the same name spares the download
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    teacher = transformers.Dinov2Model(config).eval()
    torch.nn.init.zeros_(teacher.embeddings.position_embeddings)
    large = torch.randn(1, 3, 56, 56).repeat(1, 1, 10, 10) + 0.01 * torch.randn(1, 3, 560, 560)
    teacher.save_pretrained("facebook/dinov2-small")
    names = run_snippets("README.md")
    assert names["model"].num_classes == 10
    with record_landmarks() as record:
        found, exact = (model(large).last_hidden_state for model in (names["dino"], teacher))
    assert record.work < 0.5 and (found - exact).norm() < 0.01 * exact.norm()


def test_the_landmark_operators_example_runs():
    names = run_snippets("docs/landmarks.md")
    assert names["y"].shape == names["q"].shape and names["record"].work < 0.5


def test_the_training_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/training.md"
    write_classes(tmp_path / "photos", 10)
    new = write_classes(tmp_path / "new-photos", 1)
    (new / "red/0.png").rename("cat.jpg")
    train, score, predict, *_ = commands(page)
    lisa(*train, *TINY)  # the later of two values counts
    assert "red" in lisa(*score).out and "cat.jpg" in lisa(*predict).out
    names = run_snippets(page)
    assert names["class_names"] == list(CLASSES)

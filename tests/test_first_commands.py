"""Every command, as the manual first shows it. A new command fails here until a page shows it."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
import typer
from PIL import Image

from lisa_models.cli.app import build_app
from lisa_models.models.folder import save_model_folder
from tests.manual import ROOT, snippets
from tests.models.small import create
from tests.sharing.conftest import client, hub  # noqa: F401
from tests.training.commands import lisa
from tests.training.folders import CLASSES, write_classes

PAGES = [f"docs/{name}" for name in re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))]
# Added to the manual's words, only to cut minutes of work short.
SHORTER = {
    "bench": ["--size=32", "--seconds=0"],
    "mm install": ["--no-cuda"],
    "train": ["--epochs=1"],
}
# Something that each must print.
PRINTS = {
    "bench": "pola",
    "compare": "1,400",
    "doctor": "LiSA runs on",
    "eval": "30 images: top-1",
    "export": "Wrote model.onnx",
    "features": "Wrote the features of 30 pictures",
    "info": "lisa_pvt_tiny at 800x1344",
    "linearize": "runs/landmark",
    "list": "siglip",
    "mm configs": "mmseg",
    "mm install": "already works",
    "mm tools": "tools",
    "predict": "cat.jpg: ",
    "push": "hf-hub:me/pets",
    "run": '"top1"',
    "show": "Wrote photo-attention.png",
    "tables": "not yet run",
    "train": "Top-1 on held-out images",
}


def names_under(group, *before):
    for word, command in group.commands.items():
        yield from names_under(command, *before, word) if hasattr(command, "commands") else [(*before, word)]


def first_shown(name):
    script = "\n".join(block for page in PAGES for block in snippets(page, "sh|bash")).replace("\\\n", "")
    found = re.search(rf"(?:^|\$\()lisa ({name}\b[^)\n]*)", script, re.M)
    assert found, f"no page shows lisa {name}"
    return shlex.split(found[1], comments=True) + SHORTER.get(name, [])


def in_folder(folder, *words):
    with contextlib.chdir(folder):
        return lisa(*words)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """What the manual takes its reader to have. A folder of a published model's name spares the download."""
    folder = tmp_path_factory.mktemp("home")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(folder / "facebook/dinov2-small")
    write_classes(folder / "photos", 10)
    write_classes(folder / "new-photos", 1, seed=1)
    for name in ("cat.jpg", "photo.jpg"):
        Image.effect_noise((160, 120), 50).save(folder / name)
    for name in ("mine", "pets", "photos"):
        save_model_folder(create("deit", depth=1, num_classes=3), folder / "runs" / name, class_names=CLASSES)
    return folder


@pytest.mark.parametrize(
    "name", [" ".join(words) for words in names_under(typer.main.get_command(build_app()))]
)
def test_a_command_runs_as_the_manual_first_shows_it(name, home, tmp_path, request, monkeypatch):
    monkeypatch.delattr("lisa_models.mm_setup.install.Pip")  # no test may change its own environment
    folder, words = shutil.copytree(home, tmp_path / "home"), first_shown(name)
    if name == "train":
        shutil.rmtree(folder / "runs/photos")
    if name == "push":
        request.getfixturevalue("hub").repos.pop("me/pets", None)
        printed = request.getfixturevalue("client")(in_folder, folder, *words).out
    elif name == "run":
        printed = validate_with_timm(folder, words)
    elif name == "mm install":  # it has only progress to tell
        printed = in_folder(folder, *words).err
    else:
        printed = in_folder(folder, *words).out
    assert PRINTS[name] in printed


def validate_with_timm(folder, words):
    """In a process of its own, as the script sets up logging and patches torch."""
    if "TIMM_CHECKOUT" not in os.environ:
        pytest.skip("TIMM_CHECKOUT does not name a clone of timm")
    (folder / "pytorch-image-models").symlink_to(Path(os.environ["TIMM_CHECKOUT"]).resolve())
    (folder / "runs/pvt").mkdir()
    torch.save(timm.create_model("lisa_pvt_tiny").state_dict(), folder / "runs/pvt/model_best.pth.tar")
    here = ["--data-dir=new-photos", "--device=cpu", "--workers=0", "--batch-size=3"]
    command = [sys.executable, "-m", "lisa_models", *words, *here]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout

"""The model card: a `README.md` that follows from a folder's config, and is rewritten until it is edited."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import ModelCardData

from lisa_models.layers.registry import attention_class
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.printing import printable
from lisa_models.storage.folder_config import UNKNOWN_LICENCE, is_ours
from lisa_models.storage.repository import CONFIG_FILE, FOLDER_PREFIX, HUB_PREFIX

CARD_FILE = "README.md"
HERE = f"{FOLDER_PREFIX}."
MAX_CLASSES_LISTED = 100
FROM_A_COPY = "pip install ./lisa-models"  # with the `./`, pip takes it for a path and asks no index
_MARK = "<!-- lisa-models rewrites this card with its model, until you edit it. "

Config = Mapping[str, Any]


def write_card(folder: Path, config: Config) -> None:
    """Unless the folder has a README that somebody wrote or edited."""
    path = folder / CARD_FILE
    if not os.path.lexists(path) or (path.is_file() and is_unedited(path.read_bytes())):
        with atomic_write(path) as file:
            file.write(card_of(config))


def card_of(config: Config, source: str = HERE) -> bytes:
    """`source` is the name by which timm opens the model."""
    task = "image-classification" if _class_count(config) else "image-feature-extraction"
    # No `license`: the Hub would offer the weights under it, which is for their owner to decide.
    metadata = ModelCardData(library_name="timm", pipeline_tag=task, tags=["timm", "lisa-models"])
    sections = {
        "Install": _install(config),
        "Use": _use(config, source),
        "Outputs" if config.get("regression") else "Classes": _classes(config),
        "Scores": _scores(config),
        "Licence": _licence(config),
    }
    parts = [f"---\n{metadata.to_yaml()}\n---", f"# {_code(config['architecture'])}", _summary(config)]
    parts += [f"## {heading}\n\n{text}" for heading, text in sections.items() if text]
    return _signed("\n\n".join(parts) + "\n\n").encode()


def is_unedited(card: bytes) -> bool:
    """Line ends and a byte-order mark are the work of git or an editor, not of a person."""
    text = card.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    return text == _signed(text.rpartition(_MARK)[0])


def _signed(text: str) -> str:
    return f"{text}{_MARK}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _summary(config: Config) -> str:
    channels, height, width = _input_size(config)
    kind = "An image classifier" if _class_count(config) else "An image encoder with no classifier"
    kind = "An image regressor" if config.get("regression") else kind
    attention = config["model_args"].get("attention") if is_ours(config["architecture"]) else None
    colours = {1: "grey pictures", 3: "RGB pictures"}.get(channels, f"inputs of {channels} channels")
    return (
        f"{kind}{f', with {_code(attention)} attention' if attention else ''}, saved by lisa-models in "
        f"timm's format. It takes {colours}, at {height}x{width} pixels (height by width)."
    )


def _install(config: Config) -> str:
    line = _install_line()
    text = "lisa-models needs Python 3.11 or later. It is not on PyPI, so do not install it by its name."
    if line == FROM_A_COPY:
        text += "\nGet its source folder, `lisa-models`, from whoever gave you this model. Beside it, run:"
    text += f"\n\n```sh\n{line}\n```"
    if is_ours(config["architecture"]) and _is_foreign(config["model_args"].get("attention")):
        text += "\n\nThis model's attention is its author's own. First import the module that registers it."
    return text


def _install_line() -> str:
    """From the commit of this copy, if that is on a server. Never by name: on PyPI, anybody could take it."""
    with suppress(PackageNotFoundError):
        match json.loads(distribution("lisa-models").read_text("direct_url.json") or "{}"):
            case {"url": str(url), "vcs_info": {"vcs": "git", "commit_id": str(commit)}}:
                parts = urlsplit(url)
                if parts.scheme in ("https", "ssh"):
                    host = "git@" * (parts.scheme == "ssh") + parts.netloc.rpartition("@")[2]  # no login
                    return shlex.join(["pip", "install", f"git+{parts.scheme}://{host}{parts.path}@{commit}"])
    return FROM_A_COPY


def _is_foreign(attention: str | None) -> bool:
    return attention is not None and not attention_class(attention).__module__.startswith("lisa_models.")


def _use(config: Config, source: str) -> str:
    channels, count = _input_size(config)[0], _class_count(config)
    lines = ["import lisa_models  # registers the models", "import timm", "import torch"]
    opening = f'model = timm.create_model("{source}", pretrained=True).eval()'
    if channels in (1, 3):
        levels = config.get("pixel_range")
        deep = f", pixel_range={tuple(map(float, levels))}" if levels else ""
        lines += [
            "from lisa_models.pictures.framing import read_input",
            "",
            opening,
            "data_config = timm.data.resolve_model_data_config(model)",
            f'images = read_input("picture.jpg", data_config{deep})[None]',
        ]
    else:
        lines += ["", opening, f"images = torch.randn{(1, *_input_size(config))}  # yours, normalised"]
    lines.append("with torch.no_grad():")
    names = 'model.pretrained_cfg["label_names"]' if config.get("label_names") else f"range({count})"
    if config.get("regression"):
        lines += ["    values = model(images)[0]", f"print(dict(zip({names}, values.tolist())))"]
    elif count:
        squash = "sigmoid()" if config.get("multi_label") or count == 1 else "softmax(-1)"
        lines += [
            f"    probabilities = model(images)[0].{squash}",
            f"names = {names}",
            f"for index in probabilities.argsort(descending=True)[:{min(count, 5)}]:",
            '    print(f"{probabilities[index]:.1%} {names[index]}")',
        ]
    else:
        lines += ["    features = model(images)[0]", "print(features.shape)"]
    if source == HERE:
        where = f"Run this in the model's folder, or put its path after `{FOLDER_PREFIX}`."
    else:
        where = "If this model is private, first run `hf auth login`."
    text = "\n".join([where, "", "```python", *lines, "```"])
    if channels in (1, 3):
        command = f"lisa predict {source.removeprefix(FOLDER_PREFIX)} picture.jpg"
        text += f"\n\nOr, in a shell:\n\n```sh\n{command}\n```"
    return text


def _classes(config: Config) -> str:
    count, names = _class_count(config), config.get("label_names")
    if not names:
        return f"{count:,}, without names." if count else ""
    # Each row starts with its index, so no name can close the block.
    rows = [f"{index:<3} {printable(name)}" for index, name in enumerate(names[:MAX_CLASSES_LISTED])]
    notes = ["A picture may have several."] if config.get("multi_label") else []
    if count > len(rows):
        notes.append(f"`{CONFIG_FILE}` names all {count:,}.")
    return "\n\n".join(["\n".join(["```text", *rows, "```"]), *notes])


def _scores(config: Config) -> str:
    match config.get("extra"):
        case {
            "training": {
                "epoch": int(epoch),
                "epochs": int(epochs),
                "images": int(images),
                "held_out": int(held_out),
                "top1": float(top1),
                "top5": float(top5),
            }
        }:
            scores = f"Top-1 {top1:.1f}%" + f" and top-5 {top5:.1f}%" * (_class_count(config) > 5)
            return (
                f"{scores} on {held_out:,} held-out images, after epoch {epoch} of {epochs} of `lisa train` "
                f"on {images:,} others."
            )
        case {"conversion": {"score": float(score)}}:
            return (
                f"The mean cosine of its class token and patches to its teacher's is {score:.3f}, on the "
                "held-out pictures by which `lisa linearize` chose this model. That is no accuracy."
            )
    return "None were recorded."


def _licence(config: Config) -> str:
    licence = config["pretrained_cfg"].get("license")
    is_known = licence and not str(licence).startswith(UNKNOWN_LICENCE)
    match config.get("extra"):
        case {"teacher": {"name": str(name)}}:
            terms = f"is {_code(licence)}" if is_known else "was not recorded: look it up before you use them"
            teacher = _code(name.removeprefix(HUB_PREFIX))
            return f"These weights derive from {teacher}, whose licence goes with them. It {terms}."
    if licence:
        return (
            f"The architecture, or the weights that this model started from, came under the licence "
            f"{_code(licence)}. The model's author has stated none for these weights."
        )
    return "None was recorded."


def _class_count(config: Config) -> int:
    return config["pretrained_cfg"]["num_classes"]


def _input_size(config: Config) -> tuple[int, ...]:
    return tuple(map(int, config["pretrained_cfg"].get("input_size", (3, 224, 224))))


def _code(text: object) -> str:
    """A code span, in which Markdown and HTML are plain text."""
    line = printable(text)
    ticks = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{ticks} {line} {ticks}" if "`" in line or not line else f"`{line}`"

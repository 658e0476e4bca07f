"""An MkDocs hook that fills the pages of commands and names from the code, so that neither can go stale."""

import html
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import timm
import typer

import mhla.cli
from lisa_models.cli.app import build_app
from lisa_models.layers.factory import ATTENTION_OPTIONS, ATTENTIONS
from lisa_models.ops.dispatch import BACKENDS
from lisa_models.shipped_configs import config_folder

API_PAGE = Path(__file__).parents[1] / "docs/api.md"
CONFIG_PAGES = {"timm": "imagenet.md#the-recipes", "mmseg": "openmmlab.md", "mmdet": "openmmlab.md"}


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, write in (("<!-- commands -->", command_reference), ("<!-- names -->", index_of_names)):
        if marker in markdown:
            return f"{markdown.splitlines()[0]}\n\n{write()}"
    return markdown


def command_reference() -> str:
    sections = []
    for context in _commands():
        command, name = context.command, context.command_path
        usage = " ".join([name, *command.collect_usage_pieces(context)])
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        rows = "".join(f"| <code>{_text(words)}</code> | {_text(meaning)} |\n" for words, meaning in records)
        sections.append(
            f"{'###' if context.parent else '##'} {name}\n\n{_text(command.help or '')}\n\n"
            f"```sh\n{usage}\n```\n\n" + (rows and f"| Argument | Meaning |\n|---|---|\n{rows}")
        )
    return "\n".join(sections)


def index_of_names() -> str:
    objects = sorted(re.findall(r"^::: (\S+)", API_PAGE.read_text("utf-8"), re.M), key=str.lower)
    commands = [context.command_path for context in _commands()]
    groups = {
        "Python": [f"[`{name}`](api.md#{name})" for name in objects],
        "Commands": [f"[`{name}`](commands.md#{name.replace(' ', '-')})" for name in commands],
        "Models": _links(timm.list_models("lisa_*"), "models.md"),
        "Attentions": _links(ATTENTIONS, "attentions.md"),
        "Attentions' options": _links(ATTENTION_OPTIONS, "models.md#attentions"),
        "Backends": _links([*BACKENDS, "LISA_BACKEND"], "operator.md#backends"),
    }
    for toolbox, page in CONFIG_PAGES.items():
        groups[f"Configs for {toolbox}"] = _links((p.name for p in config_folder(toolbox).glob("*.*")), page)
    return "Each of these keeps working in later releases, or has an upgrade step.\n" + "".join(
        f"\n## {title}\n\n" + "".join(f"- {link}\n" for link in links) for title, links in groups.items()
    )


def _commands() -> Iterator[typer.Context]:
    def walk(name: str, command: Any, parent: typer.Context | None) -> Iterator[typer.Context]:
        yield (context := typer.Context(command, parent, name))
        for word, subcommand in getattr(command, "commands", {}).items():
            yield from walk(word, subcommand, context)

    for name, app in (("lisa", build_app()), ("mhla", mhla.cli.app)):
        yield from walk(name, typer.main.get_command(app), None)


def _links(names: Iterable[str], page: str) -> list[str]:
    return [f"[`{name}`]({page})" for name in sorted(names, key=str.lower)]


def _text(words: str) -> str:
    """Help is plain text, in which Markdown would find columns, links and emphasis."""
    return re.sub(r"[|\[\]*_\\]", lambda sign: f"&#{ord(sign[0])};", html.escape(" ".join(words.split())))

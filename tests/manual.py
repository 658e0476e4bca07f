"""Reading the manual's pages, which are named from the repository's root."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets(page, language="python"):
    return re.findall(rf"```(?:{language})\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def commands(page):
    """The arguments of each `lisa` command that a page shows."""
    script = "\n".join(snippets(page, "sh|bash")).replace("\\\n", "")
    lines = re.findall(r"^(?:\w+=\S+ )?lisa (.*)", script, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def run_snippets(page, language="python", **names):
    """Run a page's Python in order, and return its names. Snippets marked `py` need more, and run apart."""
    exec("\n".join(snippets(page, language)), names)
    return names

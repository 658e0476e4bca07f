"""Reading the manual's pages, which are named from the repository's root."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets(page, language="python"):
    return re.findall(rf"```(?:{language})\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def run_snippets(page):
    """Run a page's Python in order, and return the names that it defines."""
    names = {}
    exec("\n".join(snippets(page)), names)
    return names

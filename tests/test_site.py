"""The manual as a site."""

import configparser
import html
import re
import subprocess
import sys

import pytest
import yaml

from tests.manual import ROOT
from tests.promises.interface import promised


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {path.stem: html.unescape(path.read_text("utf-8")) for path in folder.glob("*.html")}


def test_every_promised_name_is_in_the_site(site):
    """One test, because each process that ran a part would build the site."""
    listed = set(re.findall(r"<a [^>]*><code>([^<]*)</code></a>", site["names"]))
    listed |= {name.rpartition(".")[2] for name in listed}
    anchors = set(re.findall(r' id="([^"]*)"', site["api"]))
    sections = dict(re.findall(r'<h\d id="([^"]*)"(.*?)(?=<h\d|</article>)', site["commands"], re.S))
    missing = []
    for line in sorted(promised()):
        match line.split():
            case ["model" | "attention" | "backend" | "registered", name] | ["attention", "option", name]:
                found = name in listed
            case ["config", path]:
                found = path.partition("/")[2] in listed
            case ["$", *words, flag] if flag.startswith("-"):
                found = re.search(rf"{flag}(?![\w-])", sections["-".join(words)])
            case ["$", *words] if "takes" not in words:
                found = " ".join(words) in listed
            case [name] if not name.endswith("__init__"):
                found = name in anchors and (name in listed or name.rpartition(".")[0] in listed)
            case _:
                continue
        if not found:
            missing.append(line)
    assert not missing


def test_the_citation_names_this_version():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == settings["metadata"]["version"]

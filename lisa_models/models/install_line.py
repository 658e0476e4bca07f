"""How somebody else installs this library. Never by its name alone: on PyPI, anybody could take that."""

import json
import shlex
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from urllib.parse import urlsplit

FROM_A_COPY = "pip install ./lisa-models"  # with the `./`, pip takes it for a path and asks no index


def install_line() -> str:
    """From the commit that this copy was installed from, if that is on a server."""
    with suppress(PackageNotFoundError):
        match json.loads(distribution("lisa-models").read_text("direct_url.json") or "{}"):
            case {"url": str(url), "vcs_info": {"vcs": "git", "commit_id": str(commit)}}:
                parts = urlsplit(url)
                if parts.scheme in ("https", "ssh"):
                    host = "git@" * (parts.scheme == "ssh") + parts.netloc.rpartition("@")[2]  # no login
                    return shlex.join(["pip", "install", f"git+{parts.scheme}://{host}{parts.path}@{commit}"])
    return FROM_A_COPY

"""Where a model came from, as strangers may read it."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from lisa_models.storage.repository import FOLDER_PREFIX, repository_of

UNKNOWN_LICENCE = "that of "  # followed by the teacher's name


def recorded_name(name: str) -> str:
    """A model as the user named it, for a file that may be shared. A path keeps only its last name."""
    return public_name(repository_of(name, bare_names=True).absolute())


def without_local_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's config, in which a teacher that was a folder keeps only its last name."""
    public = {key: value for key, value in config.items() if key != "_name_or_path"}  # transformers' own
    settings = config.get("pretrained_cfg") or {}
    if (licence := str(settings.get("license"))).startswith(UNKNOWN_LICENCE):
        name = public_name(licence.removeprefix(UNKNOWN_LICENCE))
        public["pretrained_cfg"] = settings | {"license": UNKNOWN_LICENCE + name}
    match config.get("extra"):
        case {"teacher": {"name": str(name)} as teacher}:
            public["extra"] = {**config["extra"], "teacher": {**teacher, "name": public_name(name)}}
    return public


def public_name(name: str) -> str:
    """A model's name, or a path's last part. Without its prefix, a name on the Hub is taken for a path."""
    if not repository_of(name).is_folder:
        return name
    return PureWindowsPath(name.removeprefix(FOLDER_PREFIX)).name or "."  # which splits at / too

"""Which pictures may be scored. A picture is known by its content, so no copy or new name can disguise it."""

import hashlib
import os
import random
from collections.abc import Mapping, Set
from pathlib import Path

from lisa_models.errors import InputError
from lisa_models.pictures.finding import Say, counted

ID_DIGITS = 16  # two pictures that share an id by chance only cost the score a picture

ImagesByClass = dict[str, list[Path]]
Ids = Mapping[Path, str]


def content_ids(*splits: ImagesByClass) -> dict[Path, str]:
    """The start of each file's SHA-256."""
    return {path: _content_id(path) for split in splits for paths in split.values() for path in paths}


def choose_by_content(images: ImagesByClass, ids: Ids, share: float, seed: int, seen: Set[str]) -> set[Path]:
    """The pictures to hold out: those whose content, hashed with `seed`, draws a number below `share`.

    A class keeps a picture on each side. One that the model has `seen` gives its place to the next in line.
    """

    def draw(content: str) -> float:
        return int.from_bytes(hashlib.sha256(f"{content} {seed}".encode()).digest()[:6]) / 2**48

    chosen: set[str] = set()
    for paths in images.values():
        draws = {ids[path]: draw(ids[path]) for path in paths}
        count = min(max(1, sum(number < share for number in draws.values())), len(draws) - 1)
        chosen.update(sorted(draws.keys() - seen, key=draws.__getitem__)[:count])
    return {path for paths in images.values() for path in paths if ids[path] in chosen}


def choose_by_position(images: ImagesByClass, share: float, seed: int) -> set[Path]:
    """The draw of runs whose settings name no `split`. Any added picture changes it."""
    generator = random.Random(seed)
    return {
        path
        for paths in images.values()
        for path in generator.sample(paths, min(max(1, round(share * len(paths))), len(paths) - 1))
    }


def unseen(images: ImagesByClass, ids: Ids, seen: Set[str], remedy: str, say: Say) -> ImagesByClass:
    """The pictures that may be scored. The others are counted, and it is an error if none is left."""
    kept = {name: [path for path in paths if ids[path] not in seen] for name, paths in images.items()}
    known = [path for paths in images.values() for path in paths if ids[path] in seen]
    if not any(kept.values()):
        raise InputError(
            f"every image to be scored, such as {known[0]}, is a training image or a copy of one. {remedy}"
        )
    if known:
        say(
            f"The score leaves out {counted(len(known), 'image')} that the model was or is trained on, "
            f"such as {known[0]}."
        )
    return kept


def _content_id(path: Path) -> str:
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError:  # left for its reader, which names it among the other unreadable files
        digest = hashlib.sha256(os.fsencode(path))
    return digest.hexdigest()[:ID_DIGITS]

"""Finding picture files, and accounting for whatever is left out."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from lisa_models.errors import InputError
from lisa_models.runtime.files import CURVES_FILE, SETTINGS_FILE

# What the first release searched for. The fingerprints in its runs cover these files only.
FIRST_EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".bmp", ".gif", ".tif", ".tiff"}
    | {".ppm", ".pgm"}
)
# Pillow cannot read HEIF. It is listed so that a phone's photos are reported as the pictures that they are.
EXTENSIONS = FIRST_EXTENSIONS | {
    *(".jpe", ".jif", ".jfi", ".pjpeg", ".pjp", ".mpo", ".apng", ".heif", ".hif", ".dib"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".pbm", ".pnm", ".pfm", ".tga", ".pcx", ".qoi"),
}
# Files that are plainly no pictures, and are skipped without a word.
OTHER_EXTENSIONS = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".ini", ".db"),
    *(".html", ".log", ".py", ".ipynb", ".sh", ".pt", ".pth", ".safetensors", ".onnx"),
}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
# The pictures that our commands draw, by a file that they write beside them.
DRAWN_BESIDE = {
    "conversion.json": ["features.png"],
    "model.safetensors": ["features.png", CURVES_FILE, "predictions.png"],
    "bench.json": ["bench.png"],
}
ATTENTION_ENDING = "-attention.png"  # of what `lisa show` writes
COMPONENTS_ENDING = "-components.png"  # of what `lisa features` draws beside NAME.safetensors
DRAWN_ENDING, MASK_ENDING = "-drawn.jpg", "-mask.png"  # which `lisa predict` adds to a picture's whole name
ID_DIGITS = 16  # two pictures that share an id by chance only cost a score one picture

Say = Callable[[str], None]


class Search:
    """Lists folders, and remembers what it left out and why."""

    def __init__(self, extensions: Collection[str] = EXTENSIONS) -> None:
        self.extensions = extensions
        self.left_out: dict[str, set[Path]] = {}

    def images(self, folder: Path) -> list[Path]:
        """At any depth. A folder that links reach twice is listed once."""
        found, visited, waiting = [], set(), [folder]
        while waiting:
            current = waiting.pop()
            if (place := current.resolve()) not in visited:
                visited.add(place)
                subfolders, images = self.entries(current)
                waiting += sorted(subfolders, reverse=True)
                found += images
        return in_natural_order(found)

    def entries(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """The folders and the images directly in `folder`."""
        with os.scandir(folder) as listing:
            entries = list(listing)
        names = {entry.name for entry in entries}
        if {SETTINGS_FILE, CURVES_FILE} <= names:
            self.leave_out([folder], "written by lisa")
            return [], []
        ours = {os.path.splitext(name)[0] + ATTENTION_ENDING for name in names}
        ours.update(name.removesuffix(".safetensors") + COMPONENTS_ENDING for name in names)
        for picture in (name.removesuffix(DRAWN_ENDING) for name in names if name.endswith(DRAWN_ENDING)):
            if os.path.splitext(picture)[1].lower() in EXTENSIONS:
                ours.update((picture + DRAWN_ENDING, picture + MASK_ENDING))
        ours.update(picture for name in names & DRAWN_BESIDE.keys() for picture in DRAWN_BESIDE[name])
        subfolders: list[Path] = []
        images: list[Path] = []
        for entry in entries:
            path = folder / entry.name
            is_folder = os.path.isdir(path) if entry.is_symlink() else entry.is_dir()
            if _is_clutter(entry.name, is_folder):
                continue
            if reason := "written by lisa" if entry.name in ours else self._objection(entry, is_folder):
                self.leave_out([path], reason)
            else:
                (subfolders if is_folder else images).append(path)
        return in_natural_order(subfolders), images

    def leave_out(self, paths: Iterable[Path], reason: str) -> None:
        for path in paths:
            self.left_out.setdefault(reason, set()).add(path)

    def report(self, root: Path, say: Say) -> None:
        for reason, paths in self.left_out.items():
            folders = sum(map(os.path.isdir, paths))
            counts = [counted(len(paths) - folders, "file"), counted(folders, "folder")]
            amount = " and ".join(count for count in counts if not count.startswith("0"))
            names = listed(path.relative_to(root).as_posix() for path in paths)
            say(f"Skipping {amount} in {root} ({reason}): {names}.")

    def _objection(self, entry: os.DirEntry, is_folder: bool) -> str | None:
        if entry.name.startswith("."):
            return "hidden"
        if is_folder:
            path = Path(entry)
            leads_back = entry.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
            return "a link to a folder that holds it" if leads_back else None
        is_broken = entry.is_symlink() and not os.path.exists(entry)
        if os.path.splitext(entry.name)[1].lower() not in self.extensions:
            return "a broken link" if is_broken else "not named as a picture format that is read"
        # A picture's broken link stays, for its reader to refuse. Reading a pipe would wait for ever.
        return None if is_broken or entry.is_file() else "not a regular file"


def find_images(folder: Path, say: Say | None = None, extensions: Collection[str] = EXTENSIONS) -> list[Path]:
    """The images at any depth under `folder`. `say` is told what is left out."""
    search = Search(extensions)
    images = search.images(folder)
    if say:
        search.report(folder, say)
    return images


def gather_images(paths: Iterable[Path], say: Say | None = None) -> list[Path]:
    """The files named, and the images under the folders named."""
    found = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name image files, or folders that hold some.")
        images = find_images(path, say) if path.is_dir() else [path]
        if not images:
            raise InputError(f"{path} holds no images. Name image files, or folders that hold some.")
        found += images
    return found


def mirrored_pictures(
    given: Sequence[Path], output: Path, own_endings: tuple[str, ...], say: Say
) -> dict[str, Path]:
    """Each picture, by its path below the deepest folder that holds all that was given.

    Pictures in `output` with one of `own_endings` are an earlier run's, and are left out.
    """
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Give --output a folder.")
    pictures = gather_images(given, say)
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in given])
    found: dict[str, Path] = {}
    drawn = []
    for picture in pictures:
        name = Path(os.path.relpath(picture, root)).as_posix()
        if name.endswith(own_endings) and picture.resolve().is_relative_to(output.resolve()):
            drawn.append(name)
        elif (first := found.setdefault(name, picture)) != picture and first.resolve() != picture.resolve():
            raise InputError(f"{first} and {picture} would share one file. Name them without `..`.")
    if drawn:
        say(f"Skipping {counted(len(drawn), 'file')} in {output} (written by lisa): {listed(drawn)}.")
    return found


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """timm's order, in which 2 comes before 10. Its own key takes a superscript for a number, and fails."""

    def key(path: Path) -> tuple[list[int | str], Path]:
        parts = re.split(r"(\d+)", str(path).lower())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], path

    return sorted(paths, key=key)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], limit: int = 10) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(map(repr, ordered[:limit])) + rest


def _is_clutter(name: str, is_folder: bool) -> bool:
    """What tools leave beside pictures, and nobody would miss."""
    if is_folder:
        return name in SYSTEM_FOLDERS or name in (".git", ".ipynb_checkpoints")
    extension = os.path.splitext(name)[1].lower()
    if name.startswith("."):
        return name.startswith("._") or extension not in EXTENSIONS
    return extension in OTHER_EXTENSIONS


def content_id(path: Path) -> str:
    """The start of the file's SHA-256, by which a picture is known under any name."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError:  # left for its reader, which names it among the other unreadable files
        digest = hashlib.sha256(os.fsencode(path))
    return digest.hexdigest()[:ID_DIGITS]


def draw(content: str, seed: int) -> float:
    """A number from 0 to 1 for a content id. The pictures that draw the lowest are held out."""
    return int.from_bytes(hashlib.sha256(f"{content} {seed}".encode()).digest()[:6]) / 2**48

"""`lisa predict` on what mmseg or mmdet has trained."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lisa_models.errors import InputError
from lisa_models.mm import drawing
from lisa_models.mm.predicting import MIN_SCORE, Found, Predictor
from lisa_models.mm.runs import load_run
from lisa_models.pictures.finding import DRAWN_ENDING, MASK_ENDING, gather_images, mirrored_pictures
from lisa_models.pictures.picture import for_display
from lisa_models.pictures.survey import survey_alongside
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.printing import Result, print_results
from lisa_models.runtime.progress import Reporter

ENDINGS = {"drawn": DRAWN_ENDING, "mask": MASK_ENDING}


@dataclass(frozen=True)
class Request:
    run: Path
    images: Sequence[Path]
    output: Path | None
    overwrite: bool
    min_score: float | None
    max_objects: int | None
    size: tuple[int, int] | None
    pixel_range: list[float] | None
    as_json: bool


def predict_with_run(request: Request, hardware: Hardware, reporter: Reporter) -> int:
    """Returns the number of files that failed."""
    jobs = _jobs(request, reporter)
    run = load_run(request.run)
    if run.toolbox == "mmseg" and (request.min_score is not None or request.max_objects):
        raise InputError(
            f"--min-score and --max-objects are for a detector, and {request.run} is a segmentor. "
            "Leave them out."
        )
    predictor = Predictor(run, hardware.device, hardware.autocast(), request.size, request.pixel_range)
    if request.max_objects:
        predictor.set_max_objects(request.max_objects)
    min_score = MIN_SCORE if request.min_score is None else request.min_score
    hint = "" if request.output else " Give --output FOLDER to have each picture drawn."
    reporter.say(f"Predicting with {run.checkpoint} ({hardware.describe(training=False)}).{hint}")

    def results() -> Iterator[Result | InputError]:
        for path, stem in jobs:
            try:
                if run.toolbox == "mmseg":
                    yield _segment(predictor, path, stem)
                else:
                    yield _detect(predictor, path, stem, min_score, reporter.say)
            except InputError as error:
                yield error

    paths = [path for path, _ in jobs]
    watched = survey_alongside(
        results(), paths, predictor.pixel_range, reporter.say, is_saved=not request.pixel_range
    )
    return print_results(paths, watched, request.as_json, reporter)


def _jobs(request: Request, reporter: Reporter) -> list[tuple[Path, Path | None]]:
    """Each picture, and the start of its files' names."""
    if request.output is None:
        return [(path, None) for path in gather_images(request.images, reporter.say)]
    pictures = mirrored_pictures(request.images, request.output, tuple(ENDINGS.values()), reporter.say)
    targets = (request.output / (name + ending) for name in pictures for ending in ENDINGS.values())
    if not request.overwrite and (taken := next(filter(Path.exists, targets), None)):
        raise InputError(f"{taken} already exists. Give --overwrite to replace it, or another --output.")
    return [(path, request.output / name) for name, path in pictures.items()]


def _segment(predictor: Predictor, path: Path, stem: Path | None) -> Result:
    run, picture = predictor.run, predictor.read(path)
    labels = predictor.segment(path, picture)
    counts = Counter(dict(enumerate(Image.fromarray(labels).histogram())))
    shares = {label: count / labels.size for label, count in counts.most_common() if count}
    fields: dict[str, Any] = {
        "classes": [{"class": run.classes[i], "label": i, "share": share} for i, share in shares.items()]
    }
    if stem:
        fields |= _save(stem, "mask", drawing.mask_image(labels, run.palette))
        fields |= _save(stem, "drawn", drawing.draw_mask(for_display(picture), labels, list(shares), run))
    return Result(", ".join(f"{run.classes[i]} {share:.1%}" for i, share in shares.items()), fields)


def _detect(
    predictor: Predictor, path: Path, stem: Path | None, min_score: float, say: Callable[[str], None]
) -> Result:
    run, picture = predictor.run, predictor.read(path)
    objects = predictor.detect(path, picture, min_score)
    if len(objects) == predictor.max_objects:
        say(f"Warning: {path} reaches the limit of {len(objects):,} and may hold more. Raise --max-objects.")
    fields: dict[str, Any] = {"objects": [_record(found, run.classes) for found in objects]}
    if stem:
        fields |= _save(stem, "drawn", drawing.draw_objects(for_display(picture), objects, run))
        stem.with_name(stem.name + MASK_ENDING).unlink(missing_ok=True)  # it went with the replaced drawing
    named = [f"{run.classes[one.label]} {one.score:.0%} at {list(map(round, one.box))}" for one in objects]
    return Result(", ".join(named) or f"nothing scores {min_score:.0%} or more", fields)


def _record(found: Found, classes: Sequence[str]) -> dict[str, Any]:
    record = {"class": classes[found.label], "label": found.label, "score": found.score, "box": found.box}
    return record if found.mask is None else record | {"mask": found.mask}


def _save(stem: Path, kind: str, image: Image.Image) -> dict[str, str]:
    path = stem.with_name(stem.name + ENDINGS[kind])
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        image.save(file, Image.registered_extensions()[path.suffix], quality=92)
    return {kind: str(path)}

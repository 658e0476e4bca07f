"""`lisa predict` on what mmseg or mmdet has trained."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lisa_models.errors import InputError
from lisa_models.mm import drawing
from lisa_models.mm.predicting import MIN_SCORE, Predictor
from lisa_models.mm.runs import Run, load_run
from lisa_models.pictures.finding import DRAWN_ENDING, MASK_ENDING, gather_images, mirrored_pictures
from lisa_models.pictures.picture import AnyImage, for_display
from lisa_models.pictures.reading import read_picture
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
    min_score = MIN_SCORE if request.min_score is None else request.min_score
    hint = "" if request.output else " Give --output FOLDER to have each picture drawn."
    reporter.say(f"Predicting with {run.checkpoint} ({hardware.describe(training=False)}).{hint}")

    def result(path: Path, stem: Path | None) -> Result | InputError:
        try:
            picture = read_picture(path, pixel_range=predictor.pixel_range)
            if run.toolbox == "mmseg":
                return _shares(predictor.segment(path, picture), picture, run, stem)
            objects, is_cut_short = predictor.detect(path, picture, min_score, request.max_objects)
            if is_cut_short:
                limit = f"the limit of {len(objects):,}"
                reporter.say(f"Warning: {path} reaches {limit} and may hold more. Raise --max-objects.")
            return _objects(objects, picture, run, stem, min_score)
        except InputError as error:
            return error

    paths, results = [path for path, _ in jobs], starmap(result, jobs)
    is_saved = not request.pixel_range
    watched = survey_alongside(results, paths, predictor.pixel_range, reporter.say, is_saved=is_saved)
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


def _shares(labels: np.ndarray, picture: AnyImage, run: Run, stem: Path | None) -> Result:
    mask = drawing.mask_image(labels, run.palette)
    counts = Counter(dict(enumerate(mask.histogram())))
    shares = {label: count / labels.size for label, count in counts.most_common() if count}
    fields: dict[str, Any] = {
        "classes": [{"class": run.classes[i], "label": i, "share": share} for i, share in shares.items()]
    }
    if stem:
        key = [(run.classes[label], run.palette[label]) for label in shares]
        fields |= _save(stem, "mask", mask)
        fields |= _save(stem, "drawn", drawing.draw_mask(for_display(picture), mask, key))
    return Result(", ".join(f"{run.classes[i]} {share:.1%}" for i, share in shares.items()), fields)


def _objects(objects: list[dict], picture: AnyImage, run: Run, stem: Path | None, min_score: float) -> Result:
    fields: dict[str, Any] = {"objects": objects}
    if stem:
        fields |= _save(stem, "drawn", drawing.draw_objects(for_display(picture), objects, run.palette))
        stem.with_name(stem.name + MASK_ENDING).unlink(missing_ok=True)  # it went with the replaced drawing
    named = [f"{one['class']} {one['score']:.0%} at {list(map(round, one['box']))}" for one in objects]
    return Result(", ".join(named) or f"nothing scores {min_score:.0%} or more", fields)


def _save(stem: Path, kind: str, image: Image.Image) -> dict[str, str]:
    path = stem.with_name(stem.name + ENDINGS[kind])
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        image.save(file, Image.registered_extensions()[path.suffix], quality=92)
    return {kind: str(path)}

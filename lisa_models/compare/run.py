"""`lisa compare`: from a teacher's name, a student and a folder of pictures to a report."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lisa_models.compare.comparison import MAX_OWN_PATCHES, Comparison, images_at, report_sizes
from lisa_models.compare.likeness import ClassMeans
from lisa_models.compare.report import Report, RowSize, drawn
from lisa_models.errors import InputError
from lisa_models.inference.optimize import optimize_for
from lisa_models.layers.factory import AttentionFactory
from lisa_models.loading.encoder import Encoder, is_pyramid
from lisa_models.loading.names import resolve
from lisa_models.loading.opening import open_model
from lisa_models.models.folder import CONFIG_FILE
from lisa_models.pictures.batches import Loader, find_pictures, shuffled
from lisa_models.pictures.sizes import Size, by_area, check_sizes, model_size
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter
from lisa_models.storage.stored import trained_on
from lisa_models.swap.linearize import linearize

LANDMARK = "landmark"
UNFITTED_PATCHES_PER_SIDE = (64, 100)  # a student that was never fitted is meant for large pictures
_SHARED = ("in_chans", "patch_size", "embed_dim", "num_prefix_tokens")
_SHARED_BY_PYRAMIDS = ("in_chans", "reductions", "num_features")


@dataclass(frozen=True)
class Request:
    teacher: str
    student: str  # a model folder, or `LANDMARK`
    images: Path
    sizes: list[RowSize] = field(default_factory=list)
    max_images: int | None = None
    max_patches: int | None = None
    timing: bool = True
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    blocks: list[int] | None = None
    pixel_range: list[float] | None = None
    own_scale: bool = False
    labelled: Path | None = None
    picture: Path | None = None


@dataclass(frozen=True)
class _Pair:
    teacher: Encoder
    student: Encoder
    attention: str
    preprocessing: dict[str, Any]
    fitted_sizes: list[Size]
    trained_on: frozenset[str] = frozenset()


def compare(request: Request, hardware: Hardware, reporter: Reporter) -> Report:
    picture = request.picture
    if picture and (picture.exists() or not picture.parent.is_dir()):
        raise InputError(f"--picture needs a new file in a folder that exists, not {picture}.")
    paths = find_pictures(request.images, reporter.say)
    # A model folder that happens to have this name is still that folder.
    is_saved = request.student != LANDMARK or Path(LANDMARK, CONFIG_FILE).is_file()
    pair = (_saved_pair if is_saved else _landmark_pair)(request, reporter.say)
    teacher, student, patch = pair.teacher, pair.student, pair.teacher.patch_size
    (teacher.model, student.model), precision = optimize_for(hardware, teacher.model, student.model)
    teacher, student = teacher.to(hardware), student.to(hardware)
    sizes: list[RowSize] = request.sizes or [*_default_sizes(pair), "own"]
    fixed = [size for size in sizes if size != "own"]
    check_sizes(fixed, teacher.stride)
    smallest = fixed[0] if fixed else model_size(pair.preprocessing, teacher.stride)

    loader = Loader(pair.preprocessing, request.own_scale, hardware, reporter, request.pixel_range)
    pictures = loader.choose(
        request.images, shuffled(paths), request.max_images or images_at(smallest, patch)
    )
    class_means = ClassMeans(request.labelled, loader, pair.trained_on) if request.labelled else None

    comparison = Comparison(
        request.teacher,
        pair.attention,
        teacher,
        student,
        loader,
        request.images,
        max_images=request.max_images,
        max_patches=request.max_patches or MAX_OWN_PATCHES,
        timing=request.timing,
    )
    report = comparison.report(pictures, sizes, replace(hardware, scoring_precision=precision))
    if picture:
        with atomic_write(picture) as file:
            file.write(drawn(comparison.panels))
    return replace(report, class_means=class_means.score(teacher, student, smallest) if class_means else None)


def _default_sizes(pair: _Pair) -> list[Size]:
    if pair.fitted_sizes:
        return report_sizes(pair.fitted_sizes, is_pyramid(pair.teacher.model))
    patch = pair.teacher.patch_size
    return by_area(
        {model_size(pair.preprocessing, patch), *(patch * side for side in UNFITTED_PATCHES_PER_SIDE)}
    )


def _landmark_pair(request: Request, say: Callable[[str], None]) -> _Pair:
    try:  # so that a refusal comes before the download
        AttentionFactory(LANDMARK, request.model_kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    source = resolve(request.teacher)
    opened = open_model(source, "teacher" if source.is_ours else "native", say)
    teacher = opened.encoder()
    # The student shares its teacher's weights, so it takes no more memory.
    twin = copy.deepcopy(teacher.model, {id(tensor): tensor for tensor in teacher.model.parameters()})
    try:
        student = teacher.around(linearize(twin, LANDMARK, blocks=request.blocks, **request.model_kwargs))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    return _Pair(teacher, student, LANDMARK, opened.preprocessing, [])


def _saved_pair(request: Request, say: Callable[[str], None]) -> _Pair:
    folder = request.student
    try:
        source = resolve(folder)
    except InputError as error:
        raise InputError(f"{error} The student is the --output of lisa linearize, or `landmark`.") from None
    if request.model_kwargs or request.blocks:
        raise InputError(
            f"the model in {folder} has its options saved with it. Leave out --tolerance, --model-kwargs "
            "and --blocks."
        )
    if folder == LANDMARK:
        say(f"The student is the model in {Path(folder).resolve()}, as there is a folder of that name.")
    config, student = source.config, open_model(source, "ours", say).model
    teacher, extra = open_model(request.teacher, "teacher", say), config.get("extra", {})
    for name in _SHARED_BY_PYRAMIDS if is_pyramid(teacher.model) else _SHARED:
        if (own := getattr(student, name, None)) != (wanted := getattr(teacher.model, name)):
            raise InputError(
                f"{folder} is no student of {teacher.name}: its {name} is {own}, not {wanted}. "
                "Name the teacher that its config.json records."
            )
    recorded = extra.get("teacher", {})  # a run from published weights records only their name
    if "sha256" in recorded and recorded["sha256"] != teacher.fingerprint():
        say(f"{folder} was converted from {recorded['name']}, whose weights are not {teacher.name}'s.")
    original = teacher.encoder()
    # Once trained on other classes, a student's labels mean something else.
    names = config.get("label_names") or teacher.class_names
    original.classifies = student.num_classes == teacher.model.num_classes and names == teacher.class_names
    saved_range = config["pretrained_cfg"].get("pixel_range")
    return _Pair(
        original,
        original.around(student),
        student.resolved_options()["attention"],
        teacher.preprocessing | ({"pixel_range": saved_range} if saved_range else {}),
        by_area(extra.get("conversion", {}).get("sizes", [student.img_size])),
        teacher.trained_on | trained_on(student),
    )

"""A student beside its teacher: opening both, and their likeness and time from the same passes."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_low
from typing import Any

from torch import Tensor

from lisa_models.compare.likeness import ClassMeans, Likeness
from lisa_models.compare.report import Measured, Panels, Report, Row, RowSize, drawn, size_label, worst_of
from lisa_models.errors import InputError
from lisa_models.inference.optimize import optimize_for
from lisa_models.layers.factory import AttentionFactory
from lisa_models.loading.encoder import Encoder, Features, is_pyramid
from lisa_models.loading.names import recorded_name, resolve
from lisa_models.loading.opening import Say, open_model
from lisa_models.models.folder import CONFIG_FILE
from lisa_models.ops import record_landmarks
from lisa_models.ops.landmark.options import LandmarkOptions
from lisa_models.pictures.batches import Loader, Picture, shuffled
from lisa_models.pictures.sizes import (
    MAX_ADDED_SIZE,
    Size,
    area,
    by_area,
    check_sizes,
    compact,
    dense_sizes,
    model_size,
    patch_count,
    scaled,
    sides,
)
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware, timed
from lisa_models.storage.stored import trained_on
from lisa_models.swap.linearize import linearize

LANDMARK = "landmark"
PATCHES_PER_SIZE = 12800  # so that a report takes a minute or two on a CPU
MIN_IMAGES_PER_SIZE = 3
MAX_OWN_PATCHES = 2**14  # on which a small teacher takes about a minute of one core
WARM_UP_PATCHES_PER_SIDE = 40  # past the grids on which landmark attention is exact
UNFITTED_PATCHES_PER_SIDE = (64, 100)  # a student that was never fitted is meant for large pictures
TIMED_PATCHES_PER_SIDE = (8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
MAX_ROUNDS = 7
_SHARED = ("in_chans", "patch_size", "embed_dim", "num_prefix_tokens")
_SHARED_BY_PYRAMIDS = ("in_chans", "reductions", "num_features")


def report_sizes(fitted: Sequence[Size], for_pyramid: bool) -> list[Size]:
    """The fitted sizes; and a pyramid's dense sizes, or for a ViT one that the fit never saw."""
    if for_pyramid:
        return by_area([*fitted, *dense_sizes(by_area(fitted)[0])])
    larger = scaled(by_area(fitted)[-1], 2)
    return by_area([*fitted, *([larger] if max(sides(larger)) <= MAX_ADDED_SIZE else [])])


def images_at(size: Size, patch: int) -> int:
    return max(MIN_IMAGES_PER_SIZE, PATCHES_PER_SIZE // max(patch_count(size, patch), 1))


@dataclass
class Pair:
    name: str  # the teacher's
    attention: str  # the student's
    teacher: Encoder
    student: Encoder
    preprocessing: dict[str, Any]
    fitted_sizes: list[Size] = field(default_factory=list)
    trained_on: frozenset[str] = frozenset()

    def default_sizes(self) -> list[Size]:
        if self.fitted_sizes:
            return report_sizes(self.fitted_sizes, is_pyramid(self.teacher.model))
        patch = self.teacher.patch_size
        large = [patch * side for side in UNFITTED_PATCHES_PER_SIDE]
        return by_area([model_size(self.preprocessing, patch), *large])


def open_pair(
    teacher: str, student: str, options: dict[str, Any], blocks: list[int] | None, say: Say
) -> Pair:
    """`student` is a model folder, or `LANDMARK` for the teacher under that attention."""
    # A model folder that happens to have this name is still that folder.
    if student == LANDMARK and not Path(LANDMARK, CONFIG_FILE).is_file():
        return _landmark_pair(teacher, options, blocks, say)
    try:
        source = resolve(student)
    except InputError as error:
        raise InputError(f"{error} The student is the --output of lisa linearize, or `landmark`.") from None
    if options or blocks:
        raise InputError(
            f"the model in {student} has its options saved with it. Leave out --tolerance, --model-kwargs "
            "and --blocks."
        )
    if student == LANDMARK:
        say(f"The student is the model in {Path(student).resolve()}, as there is a folder of that name.")
    config, model = source.config, open_model(source, "ours", say).model
    opened, extra = open_model(teacher, "teacher", say), config.get("extra", {})
    for name in _SHARED_BY_PYRAMIDS if is_pyramid(opened.model) else _SHARED:
        if (own := getattr(model, name, None)) != (wanted := getattr(opened.model, name)):
            raise InputError(
                f"{student} is no student of {teacher}: its {name} is {own}, not {wanted}. "
                "Name the teacher that its config.json records."
            )
    recorded = extra.get("teacher", {})  # a run from published weights records only their name
    if "sha256" in recorded and recorded["sha256"] != opened.fingerprint():
        say(f"{student} was converted from {recorded['name']}, whose weights are not {teacher}'s.")
    original = opened.encoder()
    # Once trained on other classes, a student's labels mean something else.
    names = config.get("label_names") or opened.class_names
    original.classifies = model.num_classes == opened.model.num_classes and names == opened.class_names
    saved_range = config["pretrained_cfg"].get("pixel_range")
    return Pair(
        teacher,
        model.resolved_options()["attention"],
        original,
        original.around(model),
        opened.preprocessing | ({"pixel_range": saved_range} if saved_range else {}),
        by_area(extra.get("conversion", {}).get("sizes", [model.img_size])),
        opened.trained_on | trained_on(model),
    )


def _landmark_pair(name: str, options: dict[str, Any], blocks: list[int] | None, say: Say) -> Pair:
    try:  # so that a refusal comes before the download
        AttentionFactory(LANDMARK, options)
        LandmarkOptions(options.get("tolerance"), options.get("exact_below"))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    source = resolve(name)
    opened = open_model(source, "teacher" if source.is_ours else "native", say)
    teacher = opened.encoder()
    # The student shares its teacher's weights, so it takes no more memory.
    twin = copy.deepcopy(teacher.model, {id(tensor): tensor for tensor in teacher.model.parameters()})
    student = teacher.around(linearize(twin, LANDMARK, blocks=blocks, **options))
    return Pair(name, LANDMARK, teacher, student, opened.preprocessing)


@dataclass
class Comparison:
    pair: Pair
    loader: Loader
    root: Path  # below which pictures are named
    max_images: int | None = None  # at each size
    max_patches: int | None = None  # of a picture at its own size
    timing: bool = True
    panels: list[Panels] = field(default_factory=list)  # of each row's worst picture
    _warm: set[Size] = field(default_factory=set)

    def run(
        self,
        paths: list[Path],
        sizes: list[RowSize],
        labelled: Path | None,
        drawing: Path | None,
        hardware: Hardware,
    ) -> Report:
        """`lisa compare`: a report on the optimized models, and on pictures that are drawn from `paths`."""
        pair, teacher, student = self.pair, self.pair.teacher, self.pair.student
        (teacher.model, student.model), precision = optimize_for(hardware, teacher.model, student.model)
        teacher, student = teacher.to(hardware), student.to(hardware)
        sizes = sizes or [*pair.default_sizes(), "own"]
        fixed = [size for size in sizes if size != "own"]
        check_sizes(fixed, teacher.stride)
        smallest = fixed[0] if fixed else model_size(pair.preprocessing, teacher.stride)
        pictures = self.loader.choose(self.root, shuffled(paths), self._images_at(smallest))
        means = ClassMeans(labelled, self.loader, pair.trained_on) if labelled else None
        report = self.report(pictures, sizes, replace(hardware, scoring_precision=precision))
        if drawing:  # ahead of the long pass over the labelled pictures
            with atomic_write(drawing) as file:
                file.write(drawn(self.panels))
        return replace(report, class_means=means.score(teacher, student, smallest)) if means else report

    def report(self, pictures: Sequence[Picture], sizes: Sequence[RowSize], hardware: Hardware) -> Report:
        rows, shapes = [], [picture.size() for picture in pictures]
        for size in sizes:
            count = self._images_at(max(shapes, key=area) if size == "own" else size)
            row, panels = self._row(pictures[:count], size)
            rows.append(row)
            self.panels.append(panels)
        device, short_side = hardware.describe(training=False), median_low(map(min, shapes))
        speed = self._faster_from(rows, pictures[0])
        return Report(recorded_name(self.pair.name), self.pair.attention, device, rows, *speed, short_side)

    def _images_at(self, size: Size) -> int:
        return self.max_images or images_at(size, self.pair.teacher.patch_size)

    def _faster_from(self, rows: list[Row], picture: Picture) -> tuple[Size | None, Size | None]:
        """The size from which the student wins, and the largest that was tried."""
        pair = self.pair
        wins = {row.size: row.is_faster() for row in rows if self.timing and row.size != "own"}
        # Landmark attention wins only on large pictures, where further passes would take minutes.
        if wins and pair.attention not in ("softmax", LANDMARK) and not is_pyramid(pair.student.model):
            wins, patch = {}, pair.teacher.patch_size
            for size in (side * patch for side in TIMED_PATCHES_PER_SIDE):
                rounds = [picture] * min(images_at(size, patch), MAX_ROUNDS)
                wins[size] = self._row(rounds, size, "Timing")[0].is_faster()
                if list(wins.values())[-2:] == [True, True]:
                    break
        winning = list(itertools.takewhile(wins.get, reversed(wins)))
        return min(winning, key=area, default=None), max(wins, key=area, default=None)

    def _row(self, pictures: Sequence[Picture], size: RowSize, verb: str = "Comparing") -> tuple[Row, Panels]:
        loader, teacher = self.loader, self.pair.teacher
        if size == "own":
            limit = (self.max_patches or MAX_OWN_PATCHES) * teacher.patch_size**2
            images: Iterator[Tensor] = (loader.at_own_size(p, teacher.stride, limit) for p in pictures)
        else:
            images = loader.plain_batches(pictures, size, 1)
        images = loader.reporter.track(images, f"{verb} at size {size_label(size)}", len(pictures))
        found: list[Measured] = []
        for image, picture in zip(images, pictures, strict=True):
            measured, wanted, got = self._measure(picture, image)
            found.append(measured)
            if worst_of(found) is measured:
                rows = image.shape[2] // teacher.stride
                maps = (features.patches[0].cpu().unflatten(0, (rows, -1)) for features in (wanted, got))
                worst = Panels(measured, loader.to_photo(image[0]), *maps)
        return Row.of(size, found), worst

    def _measure(self, picture: Picture, image: Tensor) -> tuple[Measured, Features, Features]:
        if self.timing:
            self._warm_up(image)
        wanted, teacher_seconds = self._timed(self.pair.teacher, image)
        with record_landmarks() as record:
            got, student_seconds = self._timed(self.pair.student, image)
        likeness, size = Likeness.of(wanted, got), compact(image.shape[2:])
        if not math.isfinite(likeness.class_token + likeness.patches):
            raise InputError(
                f"the features of {picture.path} at {size_label(size)} pixels are not finite. "
                "Try --precision fp32, or check the teacher."
            )
        measured = Measured(picture.path.relative_to(self.root).as_posix(), size, likeness)
        if LANDMARK in self.pair.attention:
            measured.error, measured.work = record.error, record.work
        if self.timing:
            measured.teacher_seconds, measured.student_seconds = teacher_seconds, student_seconds
        return measured, wanted, got

    def _timed(self, encoder: Encoder, image: Tensor) -> tuple[Features, float]:
        try:
            return timed(lambda: encoder(image), image.device)
        except (AssertionError, TypeError, ValueError) as error:  # how timm and transformers refuse a size
            size = size_label(compact(image.shape[2:]))
            raise InputError(f"{self.pair.name} cannot run on a picture of {size} pixels: {error}") from None

    def _warm_up(self, image: Tensor) -> None:
        """A GPU compiles for each shape. A CPU needs one modest pass, where a large one takes minutes."""
        if image.is_cpu:
            side = WARM_UP_PATCHES_PER_SIDE * self.pair.teacher.patch_size
            image = image[..., :side, :side]
        if (size := compact(image.shape[2:])) not in self._warm:
            self._warm.add(size)
            for encoder in (self.pair.teacher, self.pair.student):
                self._timed(encoder, image)

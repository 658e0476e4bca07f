"""One conversion, from a teacher's name and a folder of pictures to a saved model and its report."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from lisa_models.compare.comparison import Comparison, Pair
from lisa_models.compare.likeness import Likeness
from lisa_models.compare.report import drawn, listed
from lisa_models.convert.fitting import Fitter, Position, forecast, measure_costs
from lisa_models.convert.plan import FOR_PYRAMIDS, FOR_VITS, GENTLE_LR, Plan
from lisa_models.convert.student import build_student, choose_attention
from lisa_models.convert.views import HeldOut, PictureFolder, RandomViews
from lisa_models.errors import InputError
from lisa_models.loading.encoder import is_pyramid
from lisa_models.loading.names import recorded_name
from lisa_models.loading.opening import describe_model, open_model
from lisa_models.models.folder import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    is_as_saved,
    load_model_folder,
    model_files,
    read_model_config,
    write_model_files,
)
from lisa_models.pictures.batches import Loader, Picture
from lisa_models.pictures.sizes import (
    MAX_IMAGE_SIDE,
    Size,
    by_area,
    check_sizes,
    model_size,
    patch_count,
    sides,
    size_text,
)
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware, Precision, join_processes
from lisa_models.runtime.output_folder import RunFolder
from lisa_models.runtime.progress import Reporter, format_duration
from lisa_models.storage.folder_config import migrated_options
from lisa_models.storage.repository import Repository

REPORT_FILE, PICTURE_FILE = "report.txt", "features.png"
STEP_FACTOR_ON_CUDA = 8


@dataclass(frozen=True)
class ConversionSettings:
    recipe: Plan
    images: str  # fingerprints; this one is empty until fitting begins
    teacher: str
    results: list[str] | None = None  # the checksums of what it wrote, which earlier releases did not keep


class ConversionFolder(RunFolder[ConversionSettings]):
    command = "lisa linearize"
    settings_file = "conversion.json"
    result_files = (CONFIG_FILE, WEIGHTS_FILE, REPORT_FILE, PICTURE_FILE)

    def _parse_settings(self, content: dict[str, Any]) -> ConversionSettings:
        recipe = content.pop("recipe")
        recipe.pop("is_pyramid", None)  # earlier releases kept this
        options = migrated_options("", {"attention": recipe["attention"]} | recipe["model_kwargs"])
        recipe["model_kwargs"] = {name: value for name, value in options.items() if name != "attention"}
        return ConversionSettings(Plan(**recipe), **content)

    def checksums(self) -> dict[str, str]:
        paths = (self.path / name for name in self.result_files)
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if path.exists()}

    def saved_conversion(self) -> dict[str, Any]:
        """The sizes and the `Position` of the saved student. Empty if there is none."""
        is_saved = all((self.path / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE))
        return read_model_config(self.path)["extra"]["conversion"] if is_saved else {}

    def refuse_edited(self, recorded: list[str] | None) -> None:
        if recorded is not None:
            edited = [name for name, checksum in self.checksums().items() if checksum not in recorded]
        elif config := Repository(self.path).read_json(CONFIG_FILE):
            is_own = "conversion" in config.get("extra", {}) and (
                "weights_id" not in config or is_as_saved(config)
            )
            edited = [] if is_own else [CONFIG_FILE]
        else:
            edited = []
        if edited:
            raise InputError(
                f"resuming could replace {' and '.join(edited)} in {self.path}, which somebody has changed "
                "since it was written. Move the model and any report to another folder, and resume."
            )

    def write_results(self, settings: ConversionSettings, files: dict[str, bytes]) -> None:
        """The checksums of the old files and the new go first, as a kill may leave some of each."""
        new = (hashlib.sha256(content).hexdigest() for content in files.values())
        self.save_settings(replace(settings, results=[*self.checksums().values(), *new]))
        if CONFIG_FILE in files:
            for stale in (REPORT_FILE, PICTURE_FILE):  # they describe the student that is being replaced
                (self.path / stale).unlink(missing_ok=True)
            write_model_files(self.path, files)
        else:
            for name, content in files.items():
                with atomic_write(self.path / name) as file:
                    file.write(content)


class Conversion:
    """Takes the `Plan` fields in `options`, or goes on with what `run` holds. The caller has claimed `run`.

    Only the first process touches `run`, so machines need not share it.
    """

    def __init__(
        self, options: dict[str, Any], run: ConversionFolder, hardware: Hardware, reporter: Reporter
    ) -> None:
        self.run, self.hardware, self.reporter = run, hardware, reporter
        saved: Any = hardware.on_primary(run.load_settings)
        self._checkpoint = hardware.on_primary(run.load_checkpoint) if saved else None
        is_resumed, has_begun = self._checkpoint is not None, bool(self._checkpoint)
        plan = saved.recipe.resumed_with(options, has_begun) if is_resumed else Plan(**options)
        starts_near = choose_attention(plan.attention, plan.model_kwargs).follows_softmax
        if is_resumed:
            hardware.on_primary(lambda: run.refuse_edited(saved.results))
        elif starts_near and "lr" not in options:
            plan = replace(plan, lr=GENTLE_LR)
        is_fitted = plan.steps or plan.minutes or has_begun
        if not (is_fitted or starts_near):
            raise InputError(
                f"--minutes must be above 0, as {plan.attention} attention is of no use until it is "
                "fitted. --attention landmark needs no fitting."
            )
        self.pictures = self._find_pictures(plan, saved.images if has_begun else None) if is_fitted else None
        self.teacher = open_model(plan.teacher, "teacher", reporter.say)
        self.original = self.teacher.encoder()
        self.method = FOR_PYRAMIDS if is_pyramid(self.teacher.model) else FOR_VITS
        self.plan = self._settled(plan)
        images = self.pictures.fingerprint if self.pictures else ""
        self.settings = ConversionSettings(self.plan, images, self.teacher.fingerprint())
        if is_resumed and saved.teacher != self.settings.teacher:
            raise self._changed("teacher", plan.teacher)
        given_range = {"pixel_range": plan.pixel_range} if plan.pixel_range else {}
        self.preprocessing = self.teacher.preprocessing | given_range
        self.student = build_student(self.teacher, self.plan, reporter.say)
        self.held_out: list[Picture] = []
        self._best = -math.inf

    def convert(self, with_report: bool) -> None:
        """Leave in the folder the student that has scored best. `with_report` only informs the forecast."""
        if not self.pictures:
            self.hardware.on_primary(self._save_unfitted)
            return
        plan, hardware, say = self.plan, self.hardware, self.reporter.say
        self.loader = Loader(self.preprocessing, plan.own_scale, hardware, self.reporter, plan.pixel_range)
        fitted, self.held_out = self.pictures.split(self.loader, plan.val_share, plan.seed, plan.img_size[0])
        views = RandomViews(fitted, self.loader, plan, self.method, hardware.rank)
        self.original.to(hardware)
        self.student.to(hardware.device)
        fitter = Fitter(self.teacher.model, self.student, views, plan, hardware)
        say(f"Images: {len(fitted):,} to fit on and {len(self.held_out):,} held out")
        batches = (f"{views.batch_size(each)} at {size_text(each)} px" for each in by_area(views.sizes))
        say(f"Sizes: {', '.join(batches)}")
        say(describe_model(self.student, hardware))
        try:
            self._fit(fitter, HeldOut(self.original, self.held_out, views), with_report)
        except KeyboardInterrupt:
            say("Stopped. To go on, repeat the command with --resume")
            raise
        self.loader.count_skipped(hardware.world_size)

    def report(self) -> str:
        """Compare the saved student with its teacher, in the first process alone."""
        self.reporter.say(f"The model is in {self.run.path}. Its report follows; --no-report skips it.")
        student = self.original.around(load_model_folder(self.run.path))
        plan, root = self.plan, Path(self.plan.images or "")
        fitted = self.method.size_cycle(plan.img_size)
        pair = Pair(self.teacher.name, plan.attention, self.original, student, self.preprocessing, fitted)
        comparison, alone = Comparison(pair, self.loader, root), replace(self.hardware, world_size=1)
        # The checks, which chose the weights, took their pictures from the other end.
        report = comparison.report(self.held_out[::-1], pair.default_sizes(), alone)
        are_parts = any(picture.box for picture in self.held_out)
        text = report.text(
            "other parts of the images that it was fitted on" if are_parts else "held-out images"
        )
        files = {PICTURE_FILE: drawn(comparison.panels), REPORT_FILE: f"{text}\n".encode(errors="replace")}
        self.run.write_results(self.settings, files)
        return text

    def _find_pictures(self, plan: Plan, began_with: str | None) -> PictureFolder:
        if not plan.images:
            raise InputError(
                "name a folder of pictures to fit on. Only --attention landmark --minutes 0 needs none."
            )
        pictures = PictureFolder(Path(plan.images), self.reporter, began_with)
        if began_with not in (None, pictures.fingerprint):
            raise self._changed("images", plan.images)
        return pictures

    def _changed(self, part: str, name: str) -> InputError:
        return InputError(
            f"{name} is not what {self.run.path} began with. Restore the {part}, or choose another --output."
        )

    def _settled(self, plan: Plan) -> Plan:
        """The plan with the defaults that depend on the teacher and the device."""
        stride, is_cuda = self.original.stride, self.hardware.device.type == "cuda"
        sizes = plan.img_size or [model_size(self.teacher.preprocessing, stride)]
        check_sizes(sizes, stride)
        patches = self.method.patches_per_step * (STEP_FACTOR_ON_CUDA if is_cuda else 1)
        batch_size = max(1, round(patches / patch_count(sizes[0], self.original.patch_size)))
        return replace(
            plan, img_size=sizes, batch_size=plan.batch_size or (batch_size if self.pictures else None)
        )

    def _fit(self, fitter: Fitter, held_out: HeldOut, with_report: bool) -> None:
        run, on_primary, say = self.run, self.hardware.on_primary, self.reporter.say
        if self._checkpoint:
            fitter.load_state_dict(self._checkpoint)
            say(f"Resuming {run.path} after {format_duration(fitter.position.seconds)}")
        self._checkpoint = None

        def save() -> None:
            on_primary(lambda: run.save_checkpoint(fitter.state_dict()))

        def check(label: str) -> dict[Size, Likeness]:
            return on_primary(lambda: self._check(label, fitter, held_out))

        costs = on_primary(lambda: measure_costs(fitter))
        for message in forecast(fitter, held_out, costs, len(self.held_out) * with_report):
            say(message)
        on_primary(lambda: run.write_results(self.settings, {}))
        # Scored again, because a kill may fall between any two files.
        if on_primary(run.saved_conversion).get("sizes"):
            self._best = held_out.score(on_primary(lambda: held_out.check(load_model_folder(run.path))))
        save()
        start = check("At the start")
        if not fitter.position.tuning_steps and not self._can_learn(start):
            return
        fitter.fit(costs, save, check)
        if fitter.skips_blocks and not on_primary(run.saved_conversion)["tuning_steps"]:
            say("No fitted student scored better than the start, so the folder holds the start.")

    def _can_learn(self, start: dict[Size, Likeness]) -> bool:
        """Say at which sizes the student is its teacher already."""
        exact = [size for size, likeness in start.items() if likeness.exact]
        is_everywhere = len(exact) == len(start)
        if exact and self.plan.attention != "softmax":
            outcome = "there is nothing to fit" if is_everywhere else "only the other sizes teach it anything"
            self.reporter.say(
                f"At {listed(exact)} pixels {self.plan.attention} attention is exact, "
                f"so {outcome}. Give --img-size the large sizes at which the model is to run."
            )
        return not is_everywhere

    def _check(self, label: str, fitter: Fitter, held_out: HeldOut) -> dict[Size, Likeness]:
        found = held_out.check(self.student)
        score = held_out.score(found)
        if not math.isfinite(score) and self._best == -math.inf:
            raise InputError("the model's output is not finite. Try --precision fp32, or check the teacher.")
        if is_best := fitter.may_be_kept() and score > self._best:
            self._best = score
            self._save_model({"sizes": list(found), "score": score, **asdict(fitter.position)})
        summary = "pooled vector" if is_pyramid(self.student) else "class token"
        rows = (f"{x.class_token:.3f}, {x.patches:.3f} at {size_text(size)} px" for size, x in found.items())
        self.reporter.say(
            f"{format_duration(fitter.position.seconds)}  {label}, the {summary}'s and patches' "
            f"cosines are {'; '.join(rows)}{' (kept)' if is_best else ''}"
        )
        return found

    def _save_unfitted(self) -> None:
        if self.plan.images:
            self.reporter.say("Nothing is fitted, so no picture is read. `lisa compare` measures the model.")
        self.run.write_results(self.settings, {})
        self.run.save_checkpoint({})  # with which --resume can begin to fit
        self._save_model({"sizes": [], **asdict(Position())})

    def _save_model(self, conversion: dict[str, Any]) -> None:
        teacher, student = self.teacher, self.student
        origin = {
            "name": recorded_name(teacher.name),
            "sha256": self.settings.teacher,
            "license": teacher.licence,
        }
        files = model_files(
            student,
            class_names=teacher.class_names,
            preprocessing=self.preprocessing | {"input_size": (student.in_chans, *student.img_size)},
            extra={"teacher": origin, "conversion": conversion},
            multi_label=teacher.multi_label,
            regression=teacher.regression,
        )
        self.run.write_results(self.settings, files)


def convert_pretrained(
    teacher: str | os.PathLike,
    images: str | os.PathLike | None,
    output: str | os.PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    img_sizes: Sequence[Size] | None = None,
    attention: str | None = None,
    model_kwargs: dict[str, Any] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    report: bool = True,
    device: str = "auto",
) -> nn.Module | None:
    """What `lisa linearize` does. Returns the fitted model; under torchrun, only in the first process.

    `None` means the command's default.

    Args:
        teacher: a softmax ViT, Swin, PVT v1 or BiFormer, by name, folder or checkpoint file.
        images: a folder of pictures. Labels are not used.
        output: the model folder to write.
        minutes: the time to spend on fitting (60).
        steps: in place of `minutes`, so many for each block, and then as many end to end.
        img_sizes: the sizes to fit at, such as `[224, (800, 1344)]`.
        attention: any registered attention (`"lisa"`).
        model_kwargs: its options, and a pyramid's `linear_stages`, `window_size` or `num_heads`.
        batch_size: images in a step at the smallest size.
        seed: for the views and the held-out share.
        resume: go on with the conversion in `output`.
        report: write `report.txt` and `features.png` too.
        device: such as `"cpu"` or `"cuda:1"`.
    """
    try:
        sizes = by_area(img_sizes or ())
        are_valid = all(side in range(1, MAX_IMAGE_SIDE + 1) for size in sizes for side in sides(size))
    except (TypeError, ValueError):
        are_valid = False
    if not are_valid:
        raise InputError(f"img_sizes takes a list such as [224, (800, 1344)], not {img_sizes!r}.")
    options = {
        "teacher": os.fspath(teacher),
        "images": images and str(Path(images).resolve()),
        "minutes": minutes,
        "steps": steps,
        "img_size": sizes or None,
        "attention": attention,
        "model_kwargs": model_kwargs,
        "batch_size": batch_size,
        "seed": seed,
    }
    outcome = run_conversion(options, Path(output), resume, report, device)
    return load_model_folder(outcome[0]) if outcome else None


def run_conversion(
    options: dict[str, Any],
    output: Path | None,
    resume: bool,
    report: bool,
    device: str,
    precision: Precision = Precision.auto,
    workers: int | None = None,
) -> tuple[Path, str | None] | None:
    """`options` are fields of `Plan`, or `None`. The first process gets the folder and any report."""
    options = {name: value for name, value in options.items() if value is not None}
    if "minutes" in options and "steps" in options:
        raise InputError("--minutes and --steps each set the budget. Give one of them.")
    with ExitStack() as stack:
        with join_processes(device, precision, workers) as hardware:
            reporter = stack.enter_context(Reporter(quiet=not hardware.is_primary))
            default = Path("runs", "converted")
            run = ConversionFolder(
                output or hardware.on_primary(lambda: ConversionFolder.numbered(default, resume).path)
            )
            hardware.on_primary(lambda: stack.enter_context(run.claim(resume)))
            conversion = Conversion(options, run, hardware, reporter)
            conversion.convert(report)
        if not hardware.is_primary:
            return None
        return run.path, conversion.report() if report and conversion.pictures else None

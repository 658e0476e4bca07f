"""One conversion, from a teacher's name and a folder of pictures to a saved model and its report."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lisa_models.convert.choosing import Chooser, Skipped, find_pictures
from lisa_models.convert.comparison import Comparison, report_sizes
from lisa_models.convert.conversion_folder import (
    PICTURE_FILE,
    REPORT_FILE,
    ConversionFolder,
    ConversionSettings,
)
from lisa_models.convert.feature_picture import FeatureSheet
from lisa_models.convert.fitting import Fitter, Position
from lisa_models.convert.forecast import forecast, measure_costs
from lisa_models.convert.held_out import Check, HeldOut
from lisa_models.convert.loader import Loader, Picture
from lisa_models.convert.plan import GENTLE_LR, Plan, check_sizes, own_size
from lisa_models.convert.report import Report, listed
from lisa_models.convert.student import build_student, choose_attention
from lisa_models.convert.views import RandomViews
from lisa_models.errors import InputError
from lisa_models.loading.encoder import encoder_of, is_pyramid
from lisa_models.loading.teacher import load_teacher
from lisa_models.models.folder import CONFIG_FILE, load_model_folder, read_model_config, save_model_folder
from lisa_models.pictures.finding import FIRST_EXTENSIONS, find_images
from lisa_models.pictures.sizes import by_area, patch_count, size_text
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.progress import Reporter, format_duration
from lisa_models.storage.folder_config import recorded_name
from lisa_models.training.class_folders import LabelledImages
from lisa_models.training.classifier import describe_classifier

STEP_FACTOR_ON_CUDA = 8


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
        plan = saved.recipe.resumed_with(options, has_begun) if is_resumed else _new_plan(options)
        self.fits = plan.has_budget or has_begun
        self.paths = self._find_pictures(plan, saved.images if has_begun else None)
        self.teacher = load_teacher(plan.teacher, reporter.say)
        self.original = encoder_of(self.teacher.model, self.teacher.multi_label)
        self.plan = self._settled(plan)
        names = _fingerprint(self.paths, plan) if self.fits else ""
        self.settings = ConversionSettings(self.plan, names, self.teacher.fingerprint())
        if is_resumed and saved.teacher != self.settings.teacher:
            raise self._changed("teacher", plan.teacher)
        given_range = {"pixel_range": plan.pixel_range} if plan.pixel_range else {}
        self.preprocessing = self.teacher.preprocessing | given_range
        self.student = build_student(self.teacher, self.plan, reporter.say)
        self.held_out: list[Picture] = []
        self._best = -math.inf

    def convert(self, with_report: bool) -> None:
        """Leave in the folder the student that has scored best. `with_report` only informs the forecast."""
        if not self.fits:
            self.hardware.on_primary(self._save_unfitted)
            return
        plan, hardware, say = self.plan, self.hardware, self.reporter.say
        self.loader = Loader(self.preprocessing, plan.own_scale, hardware)
        chooser = Chooser(self.loader, self.reporter)
        root, size = Path(plan.images or ""), plan.img_size[0]
        fitted, self.held_out = chooser.hold_out(root, self.paths, plan.val_share, plan.seed, size)
        views = RandomViews(fitted, self.loader, chooser.skipped, plan, hardware.rank)
        self.original.to(hardware)
        self.student.to(hardware.device)
        fitter = Fitter(self.teacher.model, self.student, views, plan, hardware, self.reporter)
        say(f"Images: {len(fitted):,} to fit on and {len(self.held_out):,} held out")
        batches = (f"{views.batch_size(each)} at {size_text(each)} px" for each in by_area(views.sizes))
        say(f"Sizes: {', '.join(batches)}")
        say(describe_classifier(self.student, hardware))
        held_out = HeldOut(self.original, self.held_out, views, plan.method.checked_batches, self.reporter)
        try:
            self._fit(fitter, held_out, with_report)
        except KeyboardInterrupt:
            say("Stopped. To go on, repeat the command with --resume")
            raise
        _gather(chooser.skipped, hardware.world_size)
        chooser.skipped.say_count()

    def report(self) -> Report:
        """Compare the saved student with its teacher, in the first process alone."""
        self.reporter.say(f"The model is in {self.run.path}. Its report follows; --no-report skips it.")
        sizes, best = self.plan.size_cycle(), self.original.around(load_model_folder(self.run.path))
        device, sheet = replace(self.hardware, world_size=1).describe(training=False), FeatureSheet(sizes)
        comparison = Comparison(
            self.teacher.name, self.plan.attention, device, self.original, best, self.loader, self.reporter
        )
        report = comparison.report(self.held_out, report_sizes(sizes, self.plan.is_pyramid), sheet=sheet)
        sheet.save(self.run.path / PICTURE_FILE)
        with atomic_write(self.run.path / REPORT_FILE) as file:
            file.write(f"{report.text('held-out images')}\n".encode(errors="replace"))
        return report

    def _find_pictures(self, plan: Plan, began_with: str | None) -> list[Path]:
        needs_fitting = not choose_attention(plan.attention, plan.model_kwargs).follows_softmax
        if not self.fits:
            if needs_fitting:
                raise InputError(
                    f"--minutes must be above 0, as {plan.attention} attention is of no use until it is "
                    "fitted. --attention landmark needs no fitting."
                )
            return []
        if not plan.images:
            raise InputError(
                "name a folder of pictures to fit on. Only --attention landmark --minutes 0 needs none."
            )
        paths = find_pictures(Path(plan.images), self.reporter.say)
        if began_with in (None, _fingerprint(paths, plan)):
            return paths
        # The first release knew fewer formats, and its conversions go on without the others.
        if began_with == _fingerprint(find_images(Path(plan.images), extensions=FIRST_EXTENSIONS), plan):
            return find_images(Path(plan.images), self.reporter.say, FIRST_EXTENSIONS)
        raise self._changed("images", plan.images)

    def _changed(self, part: str, name: str) -> InputError:
        return InputError(
            f"{name} is not what {self.run.path} began with. Restore the {part}, or choose another --output."
        )

    def _settled(self, plan: Plan) -> Plan:
        """The plan with the defaults that depend on the teacher and the device."""
        plan, stride = replace(plan, is_pyramid=is_pyramid(self.teacher.model)), self.original.stride
        sizes = plan.img_size or [own_size(self.teacher.preprocessing, stride)]
        check_sizes(sizes, stride)
        patches = plan.method.patches_per_step * (
            STEP_FACTOR_ON_CUDA if self.hardware.device.type == "cuda" else 1
        )
        batch_size = max(1, round(patches / patch_count(sizes[0], self.original.patch_size)))
        return replace(
            plan, img_size=sizes, batch_size=plan.batch_size or (batch_size if self.fits else None)
        )

    def _fit(self, fitter: Fitter, held_out: HeldOut, with_report: bool) -> None:
        run, on_primary, say = self.run, self.hardware.on_primary, self.reporter.say
        is_resumed = bool(self._checkpoint)
        if self._checkpoint:
            fitter.load_state_dict(self._checkpoint)
            say(f"Resuming {run.path} after {format_duration(fitter.position.seconds)}")
        self._checkpoint = None

        def save() -> None:
            on_primary(lambda: run.save_checkpoint(fitter.state_dict()))

        def check(label: str) -> Check:
            return on_primary(lambda: self._check(label, fitter, held_out))

        costs = on_primary(lambda: measure_costs(fitter))
        for message in forecast(fitter, held_out, costs, len(self.held_out) * with_report):
            say(message)
        on_primary(lambda: run.save_settings(self.settings))
        if is_resumed:  # scored again, because a kill may fall between any two files
            self._best = on_primary(lambda: self._saved_score(held_out))
        save()
        start = check("At the start")
        if not fitter.position.tuning_steps and start.exact_sizes and not self._can_learn(start):
            return
        fitter.fit(costs, save, check)
        if fitter.skips_blocks and not on_primary(self._saved_position)["tuning_steps"]:
            say("No fitted student scored better than the start, so the folder holds the start.")

    def _can_learn(self, start: Check) -> bool:
        """Say at which sizes the student is its teacher already."""
        is_everywhere = len(start.exact_sizes) == len(start.likeness)
        if self.plan.attention != "softmax":
            outcome = "there is nothing to fit" if is_everywhere else "only the other sizes teach it anything"
            self.reporter.say(
                f"At {listed(start.exact_sizes)} pixels {self.plan.attention} attention is exact, "
                f"so {outcome}. Give --img-size the large sizes at which the model is to run."
            )
        return not is_everywhere

    def _saved_score(self, held_out: HeldOut) -> float:
        is_saved = (self.run.path / CONFIG_FILE).exists() and self._saved_position()["sizes"]
        return held_out.check(load_model_folder(self.run.path)).score if is_saved else -math.inf

    def _saved_position(self) -> dict[str, Any]:
        return read_model_config(self.run.path)["extra"]["conversion"]

    def _check(self, label: str, fitter: Fitter, held_out: HeldOut) -> Check:
        check = held_out.check(self.student)
        if not math.isfinite(check.score) and self._best == -math.inf:
            raise InputError("the model's output is not finite. Try --precision fp32, or check the teacher.")
        if is_best := fitter.may_be_kept() and check.score > self._best:
            self._best = check.score
            self._save_model({"sizes": list(check.likeness), "score": check.score, **asdict(fitter.position)})
        summary = "pooled vector" if self.plan.is_pyramid else "class token"
        self.reporter.say(
            f"{format_duration(fitter.position.seconds)}  {label}, the {summary}'s and patches' "
            f"cosines are {check.text()}{' (kept)' if is_best else ''}"
        )
        return check

    def _save_unfitted(self) -> None:
        if self.plan.images:
            self.reporter.say("Nothing is fitted, so no picture is read. `lisa compare` measures the model.")
        self.run.save_settings(self.settings)
        self.run.save_checkpoint({})  # with which --resume can begin to fit
        self._save_model({"sizes": [], **asdict(Position())})

    def _save_model(self, conversion: dict[str, Any]) -> None:
        teacher, student = self.teacher, self.student
        for stale in (REPORT_FILE, PICTURE_FILE):  # they describe the student that is being replaced
            (self.run.path / stale).unlink(missing_ok=True)
        origin = {
            "name": recorded_name(teacher.name),
            "sha256": self.settings.teacher,
            "license": teacher.licence,
        }
        save_model_folder(
            student,
            self.run.path,
            class_names=teacher.class_names,
            preprocessing=self.preprocessing | {"input_size": (student.in_chans, *student.img_size)},
            extra={"teacher": origin, "conversion": conversion},
            multi_label=teacher.multi_label,
            regression=teacher.regression,
        )


def _new_plan(options: dict[str, Any]) -> Plan:
    plan = Plan(**options)
    starts_near = choose_attention(plan.attention, plan.model_kwargs).follows_softmax
    return replace(plan, lr=GENTLE_LR) if starts_near and "lr" not in options else plan


def _fingerprint(paths: list[Path], plan: Plan) -> str:
    return LabelledImages.unlabelled(paths).fingerprint(Path(plan.images or ""))


def _gather(skipped: Skipped, processes: int) -> None:
    """Add the unreadable pictures that the other processes met."""
    if processes > 1:
        everyone: list[Any] = [None] * processes
        dist.all_gather_object(everyone, skipped.errors)
        for path, error in (item for errors in everyone for item in errors.items()):
            skipped.add(path, error)

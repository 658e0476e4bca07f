"""One conversion, from a teacher's name and a folder of pictures to a saved model and its report."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lisa_models.convert import pictures
from lisa_models.convert.comparison import Comparison, compare_models, report_sizes
from lisa_models.convert.conversion_folder import (
    PICTURE_FILE,
    REPORT_FILE,
    ConversionFolder,
    ConversionSettings,
)
from lisa_models.convert.feature_picture import draw_features
from lisa_models.convert.fitting import Fitter
from lisa_models.convert.held_out import HeldOut
from lisa_models.convert.plan import Plan, check_sizes
from lisa_models.convert.student import build_student
from lisa_models.convert.teacher import Teacher, load_teacher
from lisa_models.errors import InputError
from lisa_models.files import atomic_write
from lisa_models.models.folder import CONFIG_FILE, load_model_folder, save_model_folder
from lisa_models.training.class_folders import LabelledImages
from lisa_models.training.classifier import describe_classifier
from lisa_models.training.hardware import Hardware
from lisa_models.training.progress import Reporter, format_duration

PATCHES_PER_STEP = {"cpu": 1600, "cuda": 12800}


def convert(
    options: dict[str, Any], run: ConversionFolder, hardware: Hardware, reporter: Reporter
) -> Comparison:
    """Convert with the `Plan` fields in `options`, or go on with what `run` holds. The caller claimed it."""
    saved: Any = run.load_settings()
    checkpoint = run.load_checkpoint() if saved else None
    plan = saved.recipe.resumed_with(options) if checkpoint else Plan(**options)
    root = Path(plan.images)
    paths = pictures.find_pictures(root)
    fitted, held_out = pictures.hold_out(root, paths, plan.val_share, plan.seed, reporter.say)
    teacher = load_teacher(plan.teacher, reporter.say)
    plan = _settled(plan, teacher, hardware)
    names = LabelledImages.unlabelled(paths).fingerprint(root)
    settings = ConversionSettings(plan, names, teacher.fingerprint())
    for part in ("images", "teacher"):
        if checkpoint and getattr(saved, part) != getattr(settings, part):
            raise InputError(
                f"{getattr(plan, part)} is not what {run.path} began with. Restore the {part}, "
                "or choose another --output."
            )

    student = build_student(teacher, plan).to(hardware.device)
    teacher.model.to(hardware.device)
    pixels = (plan.batch_size or 1) * plan.img_size[0] ** 2
    views = pictures.RandomViews(fitted, teacher.preprocessing, plan.size_cycle(), pixels, plan.seed)
    fitter = Fitter(teacher.model, student, views, plan, hardware, reporter)
    reporter.say(f"Images: {len(fitted):,} to fit on and {len(held_out):,} held out")
    reporter.say(f"Sizes: {', '.join(f'{views.batch_size(s)} at {s} px' for s in sorted(set(views.sizes)))}")
    reporter.say(describe_classifier(student, hardware))
    if checkpoint:
        fitter.load_state_dict(checkpoint)
        reporter.say(f"Resuming {run.path} after {format_duration(fitter.position.seconds)}")
    del checkpoint
    run.save_settings(settings)
    try:
        _fit(fitter, teacher, HeldOut(teacher.model, held_out, views, hardware), settings, run)
    except KeyboardInterrupt:
        reporter.say("Stopped. To go on, repeat the command with --resume")
        raise

    best, sizes = load_model_folder(run.path).to(hardware.device), report_sizes(views.sizes)
    comparison = compare_models(teacher, best, held_out, sizes, None, hardware, reporter)
    draw_features(teacher, best, held_out, sorted(set(views.sizes)), hardware, run.path / PICTURE_FILE)
    with atomic_write(run.path / REPORT_FILE) as file:
        file.write(f"{comparison.text('held-out images')}\n".encode(errors="replace"))
    return comparison


def _settled(plan: Plan, teacher: Teacher, hardware: Hardware) -> Plan:
    """The plan with the defaults that depend on the teacher and the device."""
    patch = teacher.model.patch_size
    sizes = plan.img_size or [max(teacher.preprocessing["input_size"][1:]) // patch * patch]
    check_sizes(sizes, patch)
    batch_size = max(1, round(PATCHES_PER_STEP[hardware.device.type] / (sizes[0] // patch) ** 2))
    return replace(plan, img_size=sizes, batch_size=plan.batch_size or batch_size)


def _fit(
    fitter: Fitter, teacher: Teacher, held_out: HeldOut, settings: ConversionSettings, run: ConversionFolder
) -> None:
    """Fit, and keep in the folder the student that has scored best."""
    student, plan, best = fitter.student, fitter.plan, -math.inf
    if (run.path / CONFIG_FILE).exists():  # scored again, because a kill may fall between any two files
        best = held_out.score(held_out.likeness(load_model_folder(run.path).to(fitter.hardware.device)))

    def save() -> None:
        run.save_checkpoint(fitter.state_dict())

    def check(label: str) -> None:
        nonlocal best
        likeness = held_out.likeness(student)
        score = held_out.score(likeness)
        if not math.isfinite(score) and best == -math.inf:
            raise InputError("the model's output is not finite. Try --precision fp32, or check the teacher.")
        # A student with unfitted blocks is of no use, and would pass for a finished one.
        is_whole = plan.attention == "softmax" or fitter.position.blocks_fitted == len(student.blocks)
        if is_best := is_whole and score > best:
            best = score
            record = {
                "teacher": {"name": teacher.name, "sha256": settings.teacher, "license": teacher.licence},
                "conversion": {"sizes": list(likeness), "score": score, **asdict(fitter.position)},
            }
            preprocessing = teacher.preprocessing | {"input_size": (student.in_chans, *student.img_size)}
            save_model_folder(
                student, run.path, class_names=teacher.class_names, preprocessing=preprocessing, extra=record
            )
        cosines = "; ".join(
            f"{r.class_token:.3f}, {r.patches:.3f} at {size} px" for size, r in likeness.items()
        )
        fitter.reporter.say(
            f"{format_duration(fitter.position.seconds)}  {label}, the class token's and patches' "
            f"cosines are {cosines}{' (kept)' if is_best else ''}"
        )

    save()
    check("At the start")
    if plan.attention != "softmax":  # which is the teacher already
        fitter.fit(save, check)

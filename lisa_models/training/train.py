"""One training run, from a folder of images to a saved model."""

import csv
import io
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.files import atomic_write
from lisa_models.models.any_model import create_model
from lisa_models.models.folder import save_model_folder
from lisa_models.pictures.finding import counted
from lisa_models.pictures.survey import survey
from lisa_models.training.class_folders import fingerprints, read_splits, splits_of_run
from lisa_models.training.classifier import (
    build_classifier,
    describe_classifier,
    init_config,
    layout_of,
    place_on_device,
    published_weights,
)
from lisa_models.training.hardware import Hardware
from lisa_models.training.loading import ImageDataset, evaluation_dataset, training_dataset
from lisa_models.training.loop import Trainer
from lisa_models.training.pieces import piece_size_for, why_indivisible
from lisa_models.training.plots import plot_curves
from lisa_models.training.progress import Reporter, format_duration
from lisa_models.training.recipe import Recipe
from lisa_models.training.run_folder import CHECKPOINT_FILE, CURVES_FILE, METRICS_FILE, RunFolder, RunSettings

MAX_FAILURES_LISTED = 20


def train(
    options: dict[str, Any], run: RunFolder, hardware: Hardware, reporter: Reporter
) -> dict[str, float]:
    """Train with the `Recipe` fields in `options`, or go on with the run in `run`. Returns the last metrics.

    The caller has claimed `run`. Only the first process touches it, so machines need not share it.
    """
    saved, checkpoint = hardware.on_primary(lambda: (run.load_settings(), run.load_checkpoint()))
    if not saved and "data" not in options:
        raise InputError(f"there is no run to resume in {run.path}. To start one, name a folder of images.")
    if saved:
        recipe = saved.recipe.resumed_with(options)
        origin = saved.origin if checkpoint else _origin(recipe.init, recipe.model)
    else:
        if "init" not in options and (source := published_weights(options.get("model"))):
            options = options | {"init": source}
        origin = _origin(options.get("init"), options.get("model"))
        recipe = Recipe.from_options(options, init_is_converted="teacher" in origin)
    root = Path(recipe.data)
    splits = (
        splits_of_run(saved, root, reporter.say)
        if saved and checkpoint
        else read_splits(root, recipe.val_share, recipe.seed, reporter.say)
    )
    if splits is None:
        raise InputError(
            f"the images in {root} are not those that {run.path} began with. Restore them, "
            f"or carry the model into a new run with --init {run.path} and another --output."
        )
    train_images, val_images = splits
    paths = train_images.paths + val_images.paths
    _refuse_output_among(paths, root, run.path)
    images = fingerprints(root, *splits)

    class_names = train_images.class_names
    if saved and checkpoint:  # the checkpoint has the weights, and `init` may be gone by now
        model, preprocessing = create_model(**saved.model), saved.preprocessing
    else:
        model, preprocessing = build_classifier(recipe, class_names, reporter.say)
        if recipe.pixel_range:
            preprocessing["pixel_range"] = recipe.pixel_range
    if origin:
        model.pretrained_cfg["license"] = origin["license"]
    lineage = {"teacher": origin["teacher"]} if "teacher" in origin else {}
    place_on_device(model, preprocessing, hardware)
    _, height, width = preprocessing["input_size"]
    if saved:
        piece_size, crop_aspect = saved.piece_size, saved.crop_aspect
    else:
        piece_size = None if "batch_size" in options else _piece_size(model, (height, width), reporter)
        crop_aspect = width / height
    train_set = training_dataset(train_images, preprocessing, recipe.augment, recipe.flip, crop_aspect)
    val_set = evaluation_dataset(val_images, preprocessing)
    trainer = Trainer(model, train_set, val_set, recipe, hardware, reporter, piece_size)
    first_names = ", ".join(map(repr, class_names[:5])) + (", ..." if len(class_names) > 5 else "")
    reporter.say(
        f"Data: {len(class_names)} classes ({first_names}), "
        f"{len(train_set):,} training and {len(val_set):,} held-out images"
    )
    reporter.say(describe_classifier(model, hardware))
    if len(trainer.pieces) > 1:
        reporter.say(f"Batch: {trainer.batches.batch_size} images a step, taken {piece_size} at a time")

    def publish() -> None:
        if history := trainer.position.history:
            scores = {
                "epoch": len(history),
                "epochs": recipe.epochs,
                "images": len(train_set),
                "held_out": len(val_set),
                "top1": history[-1]["val_top1"],
                "top5": history[-1]["val_top5"],
            }
            extra = lineage | {"training": scores}
            save_model_folder(
                model, run.path, class_names=class_names, preprocessing=preprocessing, extra=extra
            )
            _write_metrics(history, run.path / METRICS_FILE)
            plot_curves(history, model.pretrained_cfg["architecture"], run.path / CURVES_FILE)

    def save() -> None:
        run.save_checkpoint(trainer.state_dict())
        if trainer.between_epochs:
            publish()

    if checkpoint:
        _restore(trainer, checkpoint, run)
        del checkpoint
        if trainer.between_epochs:
            hardware.on_primary(publish)  # the kill may have come just after the checkpoint
        reporter.say(
            f"Resuming {run.path} after step {trainer.position.step:,} of {trainer.batches.total_steps:,}"
        )
    if not trainer.finished:
        survey(paths, preprocessing.get("pixel_range"), reporter.say)
        _preload([train_set, val_set], reporter, check_all=trainer.position.step == 0)
        settings = RunSettings(
            recipe, images, layout_of(model, recipe), preprocessing, origin, piece_size, crop_aspect
        )
        hardware.on_primary(lambda: run.save_settings(settings))
        reporter.say(f"Output: {run.path}")
        try:
            trainer.fit(save)
        except KeyboardInterrupt:
            reporter.say(f"Stopped. To go on, add --resume --output {shlex.quote(str(run.path))}")
            raise
    last = trainer.position.history[-1]
    reporter.say(f"Finished in {format_duration(last['seconds'])}.")
    return last


def _piece_size(model: Any, size: tuple[int, int], reporter: Reporter) -> int | None:
    """For the default batch."""
    if (fitting := piece_size_for(size)) >= Recipe.batch_size:
        return None
    if reason := why_indivisible(model):
        reporter.say(
            f"The model has {reason}, so each batch is taken whole. If memory runs out at this size, "
            f"give a smaller one, such as --batch-size {max(fitting, 2)}."
        )
        return None
    return fitting


def _origin(init: str | None, model: str | None) -> dict[str, Any]:
    """A licence goes with whatever is trained from the weights that it covers."""
    if init and init == published_weights(model):
        licence = timm.get_pretrained_cfg_value(str(model), "license")
        return {"teacher": {"name": init, "license": licence}, "license": licence}
    if not (config := init_config(init, model)):
        return {}
    teacher = config.get("extra", {}).get("teacher")
    return ({"teacher": teacher} if teacher else {}) | {"license": config["pretrained_cfg"].get("license")}


def _restore(trainer: Trainer, checkpoint: dict[str, Any], run: RunFolder) -> None:
    """The first release's checkpoints do not name their run, so another run's shows only by not fitting."""
    try:
        trainer.load_state_dict(checkpoint)
        belongs = trainer.position.step <= trainer.batches.total_steps
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        belongs = False
    if not belongs:
        raise InputError(
            f"{run.path / CHECKPOINT_FILE} is not from the run that {run.settings_file} describes. Restore "
            f"them, or carry the model into a new run with --init {run.path} and another --output."
        )


def _refuse_output_among(images: Sequence[Path], root: Path, output: Path) -> None:
    """Searches skip a run's folder, so the images in it would drop out of the dataset."""
    place = output.resolve()
    if place.is_relative_to(root) and any(f.is_relative_to(place) for f in {i.parent for i in images}):
        raise InputError(f"{output} holds some of the images. Give --output a folder of its own.")


def _preload(datasets: Sequence[ImageDataset], reporter: Reporter, check_all: bool) -> None:
    """Name every unreadable image now, instead of one per attempt."""
    failures = [failure for dataset in datasets for failure in dataset.preload(reporter, check_all)]
    if failures:
        lines = [f"  {failure}" for failure in failures[:MAX_FAILURES_LISTED]]
        if len(failures) > len(lines):
            lines.append(f"  and {len(failures) - len(lines):,} more")
        heading = f"remove or replace the images that cannot be read ({counted(len(failures), 'file')}):"
        raise InputError("\n".join([heading, *lines]))


def _write_metrics(history: Sequence[dict[str, float]], path: Path) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, history[0], extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())

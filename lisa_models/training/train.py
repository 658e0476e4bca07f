"""One training run, from a folder of images to a saved model."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.loading.opening import create_model, describe_model
from lisa_models.pictures.class_folders import ClassFolders, Splits
from lisa_models.pictures.finding import counted
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.output_folder import CHECKPOINT_FILE
from lisa_models.runtime.progress import Reporter, format_duration
from lisa_models.training.classifier import (
    build_classifier,
    init_config,
    layout_of,
    place_on_device,
    published_weights,
)
from lisa_models.training.loading import ImageDataset, Preprocessing, evaluation_dataset, training_dataset
from lisa_models.training.loop import Trainer, piece_size_for, why_indivisible
from lisa_models.training.recipe import Recipe
from lisa_models.training.run_folder import (
    Results,
    RunSettings,
    TrainingFolder,
    seen_before_training,
    splits_of_run,
)

MAX_FAILURES_LISTED = 20


def train(
    options: dict[str, Any], run: TrainingFolder, hardware: Hardware, reporter: Reporter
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
    if saved and checkpoint:  # the checkpoint has the weights, and `init` may be gone by now
        splits = _same_splits(saved, Path(recipe.data), checkpoint, run, reporter)
        model, preprocessing = create_model(**saved.model), saved.preprocessing
    else:
        model, preprocessing, splits = _start(recipe, reporter)
    model.trained_on = splits.trained_on
    train_images, val_images = splits.train, splits.val
    paths, class_names = train_images.paths + val_images.paths, train_images.class_names
    _refuse_output_among(paths, Path(recipe.data), run.path)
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
    reporter.say(describe_model(model, hardware))
    if len(trainer.pieces) > 1:
        reporter.say(f"Batch: {trainer.batches.batch_size} images a step, taken {piece_size} at a time")

    results = Results(run, trainer, preprocessing, lineage)
    split = saved.split if saved and checkpoint else "content"
    if checkpoint:
        _restore(trainer, checkpoint, run)
        recorded = checkpoint.get("results")
        del checkpoint
        edited = hardware.on_primary(lambda: results.resume(recorded))
        reporter.say(
            f"Resuming {run.path} after step {trainer.position.step:,} of {trainer.batches.total_steps:,}"
        )
        if edited:
            reporter.say(f"The run had finished, so your changes to {' and '.join(edited)} are kept.")
    if not trainer.finished:
        if trainer.position.step == 0:  # a run that has begun may always go on
            survey(paths, preprocessing.get("pixel_range"), reporter.say, is_saved=not recipe.pixel_range)
        _preload([train_set, val_set], reporter, check_all=trainer.position.step == 0)
        settings = RunSettings(
            recipe,
            splits.fingerprints,
            layout_of(model, recipe),
            preprocessing,
            origin=origin,
            piece_size=piece_size,
            crop_aspect=crop_aspect,
            split=split,
        )
        hardware.on_primary(lambda: run.save_settings(settings))
        reporter.say(f"Output: {run.path}")
        try:
            trainer.fit(results.save)
        except KeyboardInterrupt:
            reporter.say(f"Stopped. To go on, add --resume --output {shlex.quote(str(run.path))}")
            raise
    last = trainer.position.history[-1]
    reporter.say(f"Finished in {format_duration(last['seconds'])}.")
    return last


def _start(recipe: Recipe, reporter: Reporter) -> tuple[Any, Preprocessing, Splits]:
    """The model comes before the split, which must keep what it has learnt from out of the score."""
    folders = ClassFolders.read(Path(recipe.data), reporter.say)
    model, preprocessing = build_classifier(recipe, list(folders.train), reporter.say)
    seen = seen_before_training(model, recipe.init, folders) if recipe.init else frozenset()
    return model, preprocessing, folders.split(recipe.val_share, recipe.seed, reporter.say, seen)


def _same_splits(
    saved: RunSettings, root: Path, checkpoint: dict[str, Any], run: TrainingFolder, reporter: Reporter
) -> Splits:
    if splits := splits_of_run(saved, root, reporter.say, frozenset(checkpoint.get("trained_on", ()))):
        return splits
    raise InputError(
        f"the images in {root} are not those that {run.path} began with. Restore them, "
        f"or carry the model into a new run with --init {run.path} and another --output."
    )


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


def _restore(trainer: Trainer, checkpoint: dict[str, Any], run: TrainingFolder) -> None:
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

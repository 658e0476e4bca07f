"""One training run, from a folder of images to a saved model."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import timm
import torch

from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.loading.names import recorded_name, resolve
from lisa_models.loading.opening import (
    LOADING_OPTIONS,
    create_model,
    describe_model,
    input_size_of,
    read_weights,
)
from lisa_models.models.checkpoint import load_stored
from lisa_models.models.folder import amended_options, options_of, preprocessing_of
from lisa_models.pictures.class_folders import ClassFolders, Splits
from lisa_models.pictures.finding import Say, counted
from lisa_models.pictures.framing import Preprocessing
from lisa_models.pictures.survey import survey
from lisa_models.runtime.hardware import Hardware
from lisa_models.runtime.output_folder import CHECKPOINT_FILE
from lisa_models.runtime.progress import Reporter, format_duration
from lisa_models.storage.folder_config import is_ours
from lisa_models.storage.repository import HUB_PREFIX
from lisa_models.training.inference import place_on_device
from lisa_models.training.loading import ImageDataset, evaluation_dataset, training_dataset
from lisa_models.training.loop import Trainer, piece_size_for
from lisa_models.training.recipe import Augment, Recipe
from lisa_models.training.run_folder import (
    RunSettings,
    TrainingFolder,
    render_results,
    seen_before_training,
    splits_of_run,
)

MAX_FAILURES_LISTED = 20
DECIDED_ELSEWHERE = {
    "num_classes": "the class folders decide it",
    "img_size": "use --img-size",
    "device": "use --device",
    "dtype": "use --precision",
    **dict.fromkeys(LOADING_OPTIONS, "use --init"),
    "features_only": "training needs a classifier",
}
_SILENT = logging.Logger("silent", logging.CRITICAL)


def train(
    options: dict[str, Any], run: TrainingFolder, hardware: Hardware, reporter: Reporter
) -> dict[str, float]:
    """Train with the `Recipe` fields in `options`, or go on with the run in `run`. Returns the last metrics.

    The caller has claimed `run`. Only the first process touches it, so machines need not share it.
    """
    say = reporter.say
    saved, checkpoint = hardware.on_primary(lambda: (run.load_settings(), run.load_checkpoint()))
    if saved and checkpoint:  # the checkpoint has the weights, and `init` may be gone by now
        settings = replace(saved, recipe=saved.recipe.resumed_with(options))
        root = Path(settings.recipe.data)
        if not (splits := splits_of_run(settings, root, say, frozenset(checkpoint.get("trained_on", ())))):
            raise _cannot_resume(run, f"the images in {root} are not those that {run.path} began with")
        model = create_model(**settings.model)
    elif saved or "data" in options:
        settings, model, splits = _start(options, saved, say)
    else:
        raise InputError(f"there is no run to resume in {run.path}. To start one, name a folder of images.")

    recipe, preprocessing = settings.recipe, settings.preprocessing
    paths, names = splits.train.paths + splits.val.paths, splits.train.class_names
    _refuse_output_among(paths, Path(recipe.data), run.path)
    if recipe.pixel_range:
        preprocessing["pixel_range"] = recipe.pixel_range
    if settings.origin:
        model.pretrained_cfg["license"] = settings.origin["license"]
    model.trained_on = splits.trained_on
    place_on_device(model, preprocessing, hardware)
    train_set = training_dataset(
        splits.train, preprocessing, recipe.augment, recipe.flip, settings.crop_aspect
    )
    val_set = evaluation_dataset(splits.val, preprocessing)
    trainer = Trainer(model, train_set, val_set, recipe, hardware, reporter, settings.piece_size)
    first_names = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
    say(
        f"Data: {len(names)} classes ({first_names}), "
        f"{len(train_set):,} training and {len(val_set):,} held-out images"
    )
    say(describe_model(model, hardware))
    if len(trainer.pieces) > 1:
        say(f"Batch: {trainer.batches.batch_size} images a step, taken {trainer.piece_size} at a time")

    def save() -> None:
        history = trainer.position.history
        files = render_results(model, settings, splits, history) if trainer.between_epochs else {}
        run.save(trainer.state_dict() | {"trained_on": sorted(splits.trained_on)}, files)

    if checkpoint:
        _resume(trainer, checkpoint, run, save)
        del checkpoint
    if not trainer.finished:
        is_new = trainer.position.step == 0  # a run that has begun may always go on
        if is_new:
            survey(paths, preprocessing.get("pixel_range"), say, is_saved=not recipe.pixel_range)
        _preload([train_set, val_set], reporter, check_all=is_new)
        hardware.on_primary(lambda: run.save_settings(settings))
        say(f"Output: {run.path}")
        try:
            trainer.fit(save)
        except KeyboardInterrupt:
            say(f"Stopped. To go on, add --resume --output {shlex.quote(str(run.path))}")
            raise
    last = trainer.position.history[-1]
    say(f"Finished in {format_duration(last['seconds'])}.")
    return last


def _start(options: dict[str, Any], saved: RunSettings | None, say: Say) -> tuple[RunSettings, Any, Splits]:
    """A new run, or a `saved` one that stopped before its first checkpoint."""
    if saved:
        options = asdict(saved.recipe.resumed_with(options))
    elif "init" not in options and (source := published_weights(options.get("model"))):
        options = options | {"init": source}
    origin = _origin(options["init"], options.get("model")) if options.get("init") else {}
    recipe = Recipe.from_options(options, init_is_converted="teacher" in origin)
    folders = ClassFolders.read(Path(recipe.data), say)
    # The model comes before the split, which must keep what it has learnt from out of the score.
    model, preprocessing = build_classifier(recipe, list(folders.train), say)
    seen = seen_before_training(model, recipe.init, folders) if recipe.init else frozenset()
    splits = folders.split(recipe.val_share, recipe.seed, say, seen)
    height, width = size = preprocessing["input_size"][1:]
    piece_size = saved.piece_size if saved else None
    if not saved and "batch_size" not in options:
        piece_size = piece_size_for(model, size, say)
    # timm's own record of the options lacks drop rates and sizes.
    layout = recipe.model_kwargs | {"img_size": size} | options_of(model)
    built = {"name": model.pretrained_cfg["architecture"], "options": layout}
    settings = RunSettings(
        recipe, splits.fingerprints, built, preprocessing, origin, piece_size, width / height, split="content"
    )
    return settings, model, splits


def build_classifier(recipe: Recipe, class_names: Sequence[str], say: Say) -> tuple[Any, Preprocessing]:
    """A fresh model, or `recipe.init` fitted to these classes and this size, and its preprocessing."""
    if clashes := sorted(recipe.model_kwargs.keys() & DECIDED_ELSEWHERE):
        raise InputError(f"{clashes[0]} cannot be a model option here: {DECIDED_ELSEWHERE[clashes[0]]}.")
    source = resolve(recipe.init) if recipe.init else None
    # A file of weights says nothing of its model, and one of ours knows its published weights best.
    is_described = source and source.kind != "file" and recipe.init != published_weights(recipe.model)
    saved = source.config if source and is_described else {}
    name = recipe.model or saved.get("architecture")
    if name is None:
        raise InputError(f"{recipe.init} is not a model folder. For a file of weights, also give --model.")
    if not timm.is_model(name):
        resolve(name)  # which has the advice for a name that means nothing
        raise InputError(f"--model names an architecture. To start from this model, give --init {name}.")
    inherited = source.options if source and name == saved.get("architecture") else {}
    options = amended_options(name, inherited, recipe.model_kwargs)
    options |= {"num_classes": len(class_names)} | ({"img_size": recipe.img_size} if recipe.img_size else {})
    torch.manual_seed(recipe.seed)
    model = create_model(name, options)
    if source:
        say(str(load_stored(model, read_weights(source), logger=_SILENT)))
        if saved and source.kind == "transformers" and source.translation.assumed:
            say(source.translation.assumed)
        if saved.get("label_names") != list(class_names):  # a head of the right size may be for other classes
            model.reset_classifier(len(class_names))
            say(f"The head starts afresh, for the {len(class_names)} classes here.")
    preprocessing = preprocessing_of(model, saved.get("pretrained_cfg") or model.pretrained_cfg)
    preprocessing["input_size"] = input_size_of(model)
    if recipe.augment == Augment.none:
        preprocessing["crop_pct"] = 1.0  # the margin only makes up for the zoom of random crops
    elif preprocessing["crop_pct"] == 1.0:  # `init` was trained without them
        preprocessing["crop_pct"] = model.pretrained_cfg["crop_pct"]
    return model, preprocessing


def published_weights(name: str | None) -> str | None:
    """Where one of our models finds its publisher's weights, if it has any."""
    settings = timm.get_pretrained_cfg(name) if name and timm.is_model(name) and is_ours(name) else None
    return HUB_PREFIX + settings.hf_hub_id if settings and settings.hf_hub_id else None


def _origin(init: str, model: str | None) -> dict[str, Any]:
    """A licence, and any teacher, go with whatever is trained from the weights that they cover."""
    if init == published_weights(model):
        licence = timm.get_pretrained_cfg_value(str(model), "license")
        return {"teacher": {"name": init, "license": licence}, "license": licence}
    if (source := resolve(init)).kind == "file":
        return {}
    licence = source.config["pretrained_cfg"].get("license")
    teacher = source.config.get("extra", {}).get("teacher")
    if source.kind == "transformers" or (source.kind == "registered" and source.is_ours):  # a publisher's
        teacher = {"name": recorded_name(init), "license": licence}
    return ({"teacher": teacher} if teacher else {}) | {"license": licence}


def _resume(trainer: Trainer, checkpoint: dict[str, Any], run: TrainingFolder, save: Callable) -> None:
    """Load the checkpoint, and `save` what a kill left unwritten, unless somebody has edited a result."""
    say, total_steps = trainer.reporter.say, trainer.batches.total_steps
    try:
        trainer.load_state_dict(checkpoint)
        fits = trainer.position.step <= total_steps
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        fits = False
    if not fits:  # the first release's checkpoints do not name their run, so only this shows another's
        cause = f"{run.path / CHECKPOINT_FILE} is not from the run that {run.settings_file} describes"
        raise _cannot_resume(run, cause)
    edited, is_current = trainer.hardware.on_primary(lambda: run.check_results(checkpoint))
    if edited and not trainer.finished:
        raise InputError(
            f"the next epoch would replace {' and '.join(edited)} in {run.path}, which somebody has "
            "changed since the run stopped. Move that to another folder, and resume."
        )
    say(f"Resuming {run.path} after step {trainer.position.step:,} of {total_steps:,}")
    if edited:
        say(f"The run had finished, so your changes to {' and '.join(edited)} are kept.")
    elif not is_current and trainer.between_epochs:
        trainer.hardware.on_primary(save)


def _cannot_resume(run: TrainingFolder, cause: str) -> InputError:
    remedy = f"Restore them, or carry the model into a new run with --init {run.path} and another --output."
    return InputError(f"{cause}. {remedy}")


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

"""Train variants of an attention on any folder that `lisa train` reads. Run it again to go on after a stop.

    python tools/ablate.py DATA --output runs/ablations --img-size 64 --epochs 15

DATA comes first. Options that the script does not know go to every `lisa train`. Runs of one seed see the
same batches, and start from the same values in every tensor that they share. A variant may have a rate of its
own, as in flatten+lr=0.004.
"""

import contextlib
import csv
import json
import shlex
import statistics
import sys
import tempfile
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import typer

sys.path.insert(0, str(Path(__file__).parents[1]))  # a script sees only its own folder

from lisa_models.cli.app import build_app
from lisa_models.cli.options import parse_image_size, parse_model_kwargs, parse_pixel_range
from lisa_models.errors import InputError
from lisa_models.layers.registry import attention_class, option_defaults
from lisa_models.models.folder import save_model_folder
from lisa_models.pictures.class_folders import fingerprints, read_splits
from lisa_models.runtime.hardware import Precision, choose_hardware
from lisa_models.runtime.output_folder import CHECKPOINT_FILE
from lisa_models.training.recipe import Recipe
from lisa_models.training.run_folder import METRICS_FILE
from lisa_models.training.train import build_classifier, published_weights
from tools import trials
from tools.trials import VARIANTS, Results, Trial, count, select

SCORES = {"val_top1": ".1f", "val_loss": ".3f"}


def options_of(variant: str, truncation: int | None) -> list[str]:
    options = trials.variant_options(variant)
    walks = "truncation" in option_defaults(attention_class(options.get("attention", "lisa")))
    if truncation and walks and options.get("alpha") != 1:
        options.setdefault("truncation", truncation)
    return [f"{key}={value}" for key, value in options.items() if key != "lr"]


def quiet(message: str) -> None:
    """Each run says these things itself."""


class Ablation:
    """Runs `lisa train` in this process, so that none outlives it."""

    def __init__(self, data: Path, shared: list[str], truncation: int | None, output: Path) -> None:
        self.words, self.truncation, self.output = [str(data), *shared], truncation, output
        self.command = typer.main.get_command(build_app()).commands["train"]
        try:
            given = self.command.make_context("train", list(self.words)).params
        except typer.TyperException as error:
            raise InputError(error.format_message()) from None
        given["model_kwargs"] = parse_model_kwargs(given["model_kwargs"] or [])
        given["img_size"] = parse_image_size(given["img_size"])
        given["pixel_range"] = parse_pixel_range(given["pixel_range"])
        options = {f.name: given[f.name] for f in fields(Recipe) if given.get(f.name) is not None}
        if init := options.get("init"):
            options["init"] = str(Path(init).resolve())
        self.given, self.recipe = options, Recipe.from_options(options)
        self.hardware = choose_hardware(given["device"], Precision(given["precision"]))
        self.splits = read_splits(data, self.recipe.val_share, 0, quiet)
        self.images = fingerprints(data, *self.splits)
        self.is_from_scratch = not (init or published_weights(self.recipe.model))

    def settings(self) -> dict[str, Any]:
        recipe = {name: value for name, value in asdict(self.recipe).items() if name not in ("data", "seed")}
        if not self.is_from_scratch:  # the default depends on the weights
            recipe["lr"] = self.given.get("lr")
        precision = self.hardware.training_precision
        return recipe | {"truncation": self.truncation, "precision": precision, "images": self.images}

    def start(self, variant: str, seed: int) -> Any:
        options = self.recipe.model_kwargs | parse_model_kwargs(options_of(variant, self.truncation))
        model, _ = build_classifier(
            replace(self.recipe, model_kwargs=options), self.splits[0].class_names, quiet
        )
        trials.draw_paired_weights(model, seed)
        return model

    @torch.no_grad()
    def check(self, variant: str) -> None:
        """So that a variant which cannot work shows now, and not hours later."""
        model = self.start(variant, 0).eval()
        pictures = torch.randn(2, 1, model.in_chans, *model.img_size)
        if torch.equal(*map(model, pictures)):
            raise InputError(
                f"{variant} cannot learn, as its class token sees no patch. "
                "Add --model-kwargs global_pool=avg, or leave it out of --variants."
            )

    def train(self, variant: str, seed: int) -> Trial:
        folder = self.output / f"{quote(variant, safe='+=,')}-seed{seed}"
        words = [*self.words, *(f"--model-kwargs={o}" for o in options_of(variant, self.truncation))]
        words += [f"--seed={seed}", f"--output={folder}", "--resume"]
        own_rate = trials.variant_options(variant).get("lr")
        if own_rate or self.is_from_scratch:  # --init would lower the default
            words += [f"--lr={own_rate or self.recipe.lr}"]
        with tempfile.TemporaryDirectory() as start, contextlib.redirect_stdout(sys.stderr):
            if self.is_from_scratch and not (folder / CHECKPOINT_FILE).exists():
                save_model_folder(self.start(variant, seed), start, class_names=self.splits[0].class_names)
                words += [f"--init={start}"]
            try:
                with self.command.make_context("train", words) as context:
                    self.command.invoke(context)
            except InputError as error:
                raise InputError(f"{folder} failed: {error} The finished runs are kept.") from None
        epochs = list(csv.DictReader((folder / METRICS_FILE).read_text("utf-8").splitlines()))
        kept = [name for name in (*SCORES, "alpha", "local_entropy") if name in epochs[0]]
        return {name: [float(epoch[name]) for epoch in epochs] for name in kept}


def require_first_options(output: Path, options: list[str]) -> None:
    """For a folder from before `results.json`, which recorded its options as they were typed."""
    record = output / "options.json"
    if not record.exists():
        raise InputError(f"{output} holds runs, and no record of their options. Change --output.")
    if (earlier := json.loads(record.read_bytes())) != options:
        raise InputError(f"{output} began with `{shlex.join(earlier)}`. Repeat that, or change --output.")


def table(baseline: str | None, last: int, settings: dict[str, Any], done: list[Trial]) -> str:
    variants, last = trials.variants_in(done), min(last, settings["epochs"])
    baseline = trials.choose_baseline(baseline, variants, "flatten")

    def by_seed(variant: str, score: str) -> dict[int, float]:
        return {run["seed"]: statistics.fmean(run[score][-last:]) for run in select(done, variant=variant)}

    rows = []
    for variant in variants:
        rows.append(row := [variant, len(select(done, variant=variant))])
        for score, form in SCORES.items():
            own = by_seed(variant, score)
            gains = [] if variant == baseline else trials.differences(own, by_seed(baseline, score))
            row += [f"{statistics.fmean(own.values()):{form}}", trials.with_interval(gains, f"+{form}")]
    heads = ["Variant", "Seeds", "Top-1 (%)", f"Less {baseline}'s", "Loss", f"Less {baseline}'s"]
    return (
        f"Means of the last {last} of {settings['epochs']} epochs, trained in {settings['precision']}. "
        f"Differences are paired by seed, with 95% intervals.\n\n{trials.markdown(heads, rows)}"
    )


def main(words: list[str] | None = None) -> None:
    parser = trials.common_parser(__doc__, "runs/ablations")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument(
        "--truncation", type=int, choices=range(1, 6), help="for every walk; the paper's is 5"
    )
    parser.add_argument("--seeds", type=count, default=3, help="how many")
    parser.add_argument("--first-seed", type=int, default=0, help="to report on seeds that chose nothing")
    parser.add_argument("--last", type=count, default=3, help="how many epochs the table averages")
    arguments, shared = parser.parse_known_args(words)
    if any(word.partition("=")[0] == "--seed" for word in shared):
        parser.error("each run has a seed of its own. Give --seeds, their number")
    output, truncation = arguments.output, arguments.truncation
    results = Results(output, "ablate", partial(table, arguments.baseline, arguments.last))

    def work(variants: list[str]) -> None:
        if not arguments.data:
            raise InputError("name a folder of images first.")
        has_checkpoints = any(output.glob(f"*/{CHECKPOINT_FILE}"))
        if has_checkpoints and not results.path.exists():
            require_first_options(output, [*shared, *([f"--truncation={truncation}"] if truncation else [])])
        variants = variants or [name for name in VARIANTS if name != f"hops-{truncation or 3}"]
        ablation = Ablation(arguments.data, shared, truncation, output)
        for variant in variants:
            ablation.check(variant)
        results.begin(ablation.settings(), has_checkpoints)
        # Seed by seed, so that a table cut short is still balanced.
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        keys = [{"variant": name, "seed": seed} for seed in seeds for name in variants]
        results.complete(keys, ablation.train)

    trials.run_tool(arguments, results, work)


if __name__ == "__main__":
    main()

"""Does depth of walk buy length of chain? python -m tools.lookups

Trains small DeiTs on the pictures of `lookup_task.py`, which are new in every step. Seed 0 tries each rate,
and only chooses among them. The reported seeds train at the chosen rate, and are scored on other pictures.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.loading.opening import create_model
from lisa_models.runtime.hardware import Hardware, Precision, choose_hardware
from tools import trials
from tools.lookup_task import CARDS, LENGTHS, PATCH, SIZE, Puzzles, deal, guessing
from tools.trials import Results, Trial, count, rounded, select

SEARCH_SEED = 0
SCORED_PICTURES = 1000
WARMUP_SHARE = 0.1
_TRAINING, _CHOOSING, _REPORTING = range(3)


def build(variant: str, blocks: int, width: int, heads: int) -> Any:
    attention, options = trials.attention_of(variant)
    host = {"img_size": SIZE, "patch_size": PATCH, "num_classes": CARDS, "class_token": False}
    shape = {"depth": blocks, "embed_dim": width, "num_heads": heads, "mlp_ratio": 2, "fc_norm": False}
    return create_model("lisa_deit_tiny", host | shape | options | {"attention": attention})


def answer(model: Any, puzzles: Puzzles, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """Each card's loss, and whether it is right."""
    with hardware.autocast(training=model.training):
        logits = model.head(model.forward_features(puzzles.pictures.to(hardware.device))).float()
    answers = puzzles.answers.to(hardware.device)
    return F.cross_entropy(logits.mT, answers, reduction="none"), logits.argmax(-1) == answers


def train(
    settings: dict[str, Any], hardware: Hardware, variant: str, blocks: int, lr: float, seed: int
) -> Trial:
    model, steps = build(variant, blocks, settings["width"], settings["heads"]), settings["steps"]
    trials.draw_paired_weights(model, seed, by_fan_in=True)  # DeiT's small start stalls at this width
    model.to(hardware.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.98), weight_decay=0.01, fused=True)
    scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.training_precision == Precision.fp16)
    for step in range(steps):
        share = (step + 0.5) / steps
        optimizer.param_groups[0]["lr"] = lr * min(share / WARMUP_SHARE, (1 - share) / (1 - WARMUP_SHARE))
        losses, _ = answer(model, deal(settings["batch_size"], _TRAINING, seed, step), hardware)
        scaler.scale(losses.mean()).backward()
        scaler.unscale_(optimizer)
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    puzzles = deal(SCORED_PICTURES, _CHOOSING if seed == SEARCH_SEED else _REPORTING, seed)
    with torch.no_grad():
        losses, right = (part.float().cpu() for part in answer(model.eval(), puzzles, hardware))
    accuracy = [100 * right[puzzles.lengths == length].mean().item() for length in LENGTHS]
    return {"loss": rounded(losses.mean().item()), "accuracy": list(map(rounded, accuracy))}


def best_rate(done: list[Trial], variant: str, blocks: int) -> float:
    tried = select(done, variant=variant, blocks=blocks, seed=SEARCH_SEED)
    return min(tried, key=lambda trial: (math.isnan(trial["loss"]), trial["loss"], trial["lr"]))["lr"]


def table(baseline: str | None, settings: dict[str, Any], done: list[Trial]) -> str:
    variants = trials.variants_in(done)
    baseline = trials.choose_baseline(baseline, variants, "hops-2")
    reported, rows = [trial for trial in done if trial["seed"] != SEARCH_SEED], []
    for blocks in sorted({trial["blocks"] for trial in reported}):
        runs = {variant: select(reported, variant=variant, blocks=blocks) for variant in variants}
        means = {name: {r["seed"]: sum(r["accuracy"]) / len(LENGTHS) for r in runs[name]} for name in runs}
        for variant, own in runs.items():
            if own:
                by_length = zip(*(run["accuracy"] for run in own), strict=True)
                cells = [trials.with_interval(scores, ".0f") for scores in by_length]
                gains = trials.differences(means[variant], means.get(baseline, {}))
                gain = "" if variant == baseline else trials.with_interval(gains, "+.1f")
                rows.append([blocks, variant, own[0]["lr"], len(own), *cells, gain])
    heads = ["Blocks", "Variant", "Rate", "Seeds", *(f"k = {k}" for k in LENGTHS), f"Mean, less {baseline}'s"]
    return (
        f"Right answers (%) with 95% intervals, after {settings['steps']:,} steps in "
        f"{settings['precision']}. Guessing gets {100 * guessing():.0f}. The rates were chosen among "
        f"{', '.join(map(str, settings['rates']))}.\n\n{trials.markdown(heads, rows)}"
    )


def main(words: list[str] | None = None) -> None:
    parser = trials.common_parser(__doc__, "runs/lookups")
    parser.add_argument("--blocks", type=count, nargs="+", default=[1, 2])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0015, 0.005])
    parser.add_argument("--seeds", type=count, default=3, help="how many are reported, counted from 1")
    sizes = {"steps": 2000, "batch_size": 64, "width": 64, "heads": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=count, default=default)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", type=Precision, choices=list(Precision), default=Precision.fp32)
    arguments = parser.parse_args(words)
    results = Results(arguments.output, "lookups", partial(table, arguments.baseline))

    def work(variants: list[str]) -> None:
        if not all(0 < rate < math.inf for rate in arguments.rates):
            raise InputError("--rates must be positive numbers.")
        variants, rates = variants or trials.every_attention(), sorted(set(arguments.rates))
        for variant in variants:
            build(variant, 1, arguments.width, arguments.heads)
        hardware = choose_hardware(arguments.device, arguments.precision)
        settings = {name: getattr(arguments, name) for name in sizes}
        settings |= {"rates": rates, "precision": hardware.training_precision}
        results.begin(settings)
        run = partial(train, settings, hardware)
        models = [{"variant": name, "blocks": blocks} for blocks in arguments.blocks for name in variants]
        results.complete([model | {"lr": lr, "seed": SEARCH_SEED} for model in models for lr in rates], run)
        searched = results.trials()
        chosen = [model | {"lr": best_rate(searched, **model)} for model in models]
        results.complete([m | {"seed": seed + 1} for seed in range(arguments.seeds) for m in chosen], run)

    trials.run_tool(arguments, results, work)


if __name__ == "__main__":
    main()

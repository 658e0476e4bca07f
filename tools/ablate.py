"""The paper's ablations, on any folder that `lisa train` reads. Run it again to go on after a stop.

    python tools/ablate.py DATA --output runs/ablations --img-size 64 --epochs 15

DATA comes first. Options that the script does not know go to every `lisa train`.
"""

import argparse
import csv
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from timm.utils import natural_key

from lisa_models.files import atomic_write
from lisa_models.training.run_folder import CHECKPOINT_FILE, METRICS_FILE, RunFolder

# Each variant's model options. Those of the first five make the shortest useful comparison.
VARIANTS = {
    "linear": ["attention=linear"],
    "flatten": ["attention=flatten"],
    "lisa": ["attention=lisa"],
    "global-only": ["alpha=0"],
    "local-only": ["alpha=1"],
    "softmax": ["attention=softmax"],
    **{f"hops-{hops}": [f"truncation={hops}"] for hops in range(1, 6)},
    **{
        f"{attention}-{name}": [f"attention={attention}", *options]
        for attention in ("lisa", "flatten")
        for name, options in {
            "no-focus": ["focus_power=1"],
            "no-conv": ["dwc_kernel_size=0"],
            "neither": ["focus_power=1", "dwc_kernel_size=0"],
        }.items()
    },
    **{
        name.replace("_", "-"): [f"attention={name}"]
        for name in ("agent", "lisa_agent", "angular", "lisa_angular")
    },
}


def options_of(variant: str, truncation: int | None) -> list[str]:
    options = dict(option.split("=") for option in VARIANTS[variant])
    if truncation and options.get("attention", "lisa").startswith("lisa") and options.get("alpha") != "1":
        options.setdefault("truncation", str(truncation))
    return [f"{key}={value}" for key, value in options.items()]


def require_one_recipe(output: Path, recipe: list[str]) -> None:
    """Runs with other options must not be averaged into one row."""
    record = output / "options.json"
    if record.exists() and any(output.glob(f"*/{CHECKPOINT_FILE}")):
        if (earlier := json.loads(record.read_bytes())) != recipe:
            sys.exit(f"error: {output} began with `{shlex.join(earlier)}`. Repeat that, or change --output.")
        return
    output.mkdir(parents=True, exist_ok=True)
    with atomic_write(record) as file:
        file.write(json.dumps(recipe).encode())


def train(folder: Path, arguments: list[str]) -> None:
    """`--resume` skips a finished run."""
    command = [sys.executable, "-m", "lisa_models", "train", *arguments, f"--output={folder}", "--resume"]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"error: {folder} failed, as above. The finished runs are kept.")


def finished_scores(output: Path, variant: str) -> list[float]:
    """The last epoch's top-1 of each finished seed, whichever call trained it."""
    scores = []
    for path in sorted(
        output.glob(f"{variant}-seed*/{METRICS_FILE}"), key=lambda path: natural_key(str(path))
    ):
        rows = list(csv.DictReader(path.read_text("utf-8").splitlines()))
        settings = RunFolder(path.parent).load_settings()
        if settings and len(rows) == settings.recipe.epochs:
            scores.append(float(rows[-1]["val_top1"]))
    return scores


def table(output: Path, truncation: int | None) -> str:
    lines = ["| Variant | Options | Top-1 (%), mean ± standard deviation | Each seed |", "|---|---|---|---|"]
    for variant in VARIANTS:
        if not (values := finished_scores(output, variant)):
            continue
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        options = " ".join(options_of(variant, truncation))
        each = ", ".join(f"{value:.1f}" for value in values)
        lines.append(f"| {variant} | `{options}` | {statistics.fmean(values):.1f}{spread} | {each} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="by default all")
    parser.add_argument(
        "--truncation", type=int, choices=range(1, 6), help="for every walk; the paper's is 5"
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    arguments, shared = parser.parse_known_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if any(word.partition("=")[0] == "--seed" for word in shared):
        parser.error("each run has a seed of its own. Give --seeds, their number")

    output, truncation = arguments.output, arguments.truncation
    require_one_recipe(output, [*shared, *([f"--truncation={truncation}"] if truncation else [])])
    variants = arguments.variants or [name for name in VARIANTS if name != f"hops-{truncation or 3}"]
    for seed in range(arguments.seeds):  # outermost, so that a table cut short is still balanced
        for variant in dict.fromkeys(variants):
            options = [f"--model-kwargs={option}" for option in options_of(variant, truncation)]
            train(
                output / f"{variant}-seed{seed}", [str(arguments.data), *shared, *options, f"--seed={seed}"]
            )
            with atomic_write(output / "table.md") as file:
                file.write(table(output, truncation).encode())
    print(table(output, truncation), end="")


if __name__ == "__main__":
    main()

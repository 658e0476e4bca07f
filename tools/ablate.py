"""The paper's ablations, on any folder that `lisa train` reads. Run it again to go on after a stop.

    python tools/ablate.py DATA --output runs/ablations --img-size 64 --epochs 15

Options that it does not know go to every `lisa train`.
"""

import argparse
import csv
import statistics
import subprocess
import sys
from pathlib import Path

from lisa_models.training.run_folder import METRICS_FILE, atomic_write

# Each variant's model options. Those of the first five make the shortest useful comparison.
VARIANTS = {
    "linear": ["attention=linear"],
    "flatten": ["attention=flatten"],
    "lisa": ["attention=lisa"],
    "global-only": ["alpha=0"],
    "local-only": ["alpha=1"],
    "softmax": ["attention=softmax"],
    **{f"hops-{hops}": [f"truncation={hops}"] for hops in (1, 2, 4, 5)},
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


def train(data: Path, folder: Path, variant: str, seed: int, shared: list[str]) -> float:
    """The last epoch's top-1. `--resume` skips a finished run, and refuses one with another recipe."""
    options = [f"--model-kwargs={option}" for option in VARIANTS[variant]]
    command = [sys.executable, "-m", "lisa_models", "train", str(data), *shared, *options]
    if subprocess.run(
        [*command, f"--seed={seed}", f"--output={folder}", "--resume"], stdout=sys.stderr
    ).returncode:
        sys.exit(f"error: {folder} failed, as above. The finished runs are kept.")
    with (folder / METRICS_FILE).open(newline="") as file:
        return float(list(csv.DictReader(file))[-1]["val_top1"])


def table(scores: dict[str, list[float]]) -> str:
    lines = ["| Variant | Options | Top-1 (%), mean ± standard deviation | Each seed |", "|---|---|---|---|"]
    for variant, values in scores.items():
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        options, each = " ".join(VARIANTS[variant]), ", ".join(f"{value:.1f}" for value in values)
        lines.append(f"| {variant} | `{options}` | {statistics.fmean(values):.1f}{spread} | {each} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    arguments, shared = parser.parse_known_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if any(word.partition("=")[0] == "--seed" for word in shared):
        parser.error("each run has a seed of its own. Give --seeds, their number")

    scores: dict[str, list[float]] = {}
    for seed in range(arguments.seeds):  # outermost, so that a table cut short is still balanced
        for variant in dict.fromkeys(arguments.variants):
            score = train(arguments.data, arguments.output / f"{variant}-seed{seed}", variant, seed, shared)
            scores.setdefault(variant, []).append(score)
            with atomic_write(arguments.output / "table.md") as file:
                file.write(table(scores).encode())
    print(table(scores), end="")


if __name__ == "__main__":
    main()

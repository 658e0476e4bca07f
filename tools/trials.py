"""What the comparisons of attentions share: variants' names, a common start, a results file and intervals."""

import argparse
import hashlib
import json
import math
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from scipy import stats
from timm.layers import trunc_normal_
from torch import nn

from lisa_models.cli.app import import_modules
from lisa_models.cli.options import parse_model_kwargs
from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.layers.registry import attention_names
from lisa_models.runtime.files import atomic_write
from lisa_models.runtime.output_folder import locked
from lisa_models.runtime.progress import Reporter
from lisa_models.runtime.settings import refuse_changes
from lisa_models.training.loading import derive_seed

Trial = dict[str, Any]

# The paper's variants. The first five make the shortest useful comparison.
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


def variant_options(variant: str) -> dict[str, Any]:
    """Of a name in `VARIANTS` or a registered attention, and any options after it: `hops-5+alpha=0`."""
    name, *more = variant.split("+")
    if name not in VARIANTS and name not in attention_names():
        known = ", ".join(dict.fromkeys([*VARIANTS, *attention_names()]))
        raise InputError(f"unknown variant {name!r}. Give one of {known}; or --import your own attention.")
    if not all("=" in option for option in more):
        raise InputError(f"{variant!r} must look like lisa+truncation=5+alpha=0.")
    return parse_model_kwargs([*VARIANTS.get(name, [f"attention={name}"]), *more])


def attention_of(variant: str) -> tuple[str, dict[str, Any]]:
    """The attention's name and its own options, which are checked."""
    options = variant_options(variant)
    name = options.pop("attention", "lisa")
    try:
        AttentionFactory(name, options).build(64, 2, (8, 8))
    except (TypeError, ValueError) as error:
        raise InputError(f"{variant}: {error}") from None
    return name, options


def every_attention() -> list[str]:
    """With LiSA at T = 2, 3 and 5."""
    return list(dict.fromkeys(["hops-2", "lisa", "hops-5", *attention_names()]))


def draw_paired_weights(model: nn.Module, seed: int, by_fan_in: bool = False) -> None:
    """As `init_weights`, but each module draws from its own name's seed, so no other module affects it."""
    for name, module in reversed(list(model.named_modules())):  # a layer has the last word on its parts
        torch.manual_seed(derive_seed(seed, zlib.crc32(name.encode())))
        if isinstance(module, nn.Linear):
            trunc_normal_(module.weight, std=module.in_features**-0.5 if by_fan_in else 0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif reset := getattr(module, "reset_parameters", None):
            reset()


class Results:
    """A folder's `results.json`, with one set of settings and the finished trials, and its `table.md`.

    Processes may share it. A lock ends with its process, so a killed one's trial is free again.
    """

    def __init__(self, folder: Path, tool: str, render: Callable[[dict[str, Any], list[Trial]], str]) -> None:
        self.folder, self.tool, self.render = folder, tool, render
        self.path, self._locks = folder / "results.json", folder / ".locks"

    def begin(self, settings: dict[str, Any], has_checkpoints: bool = False) -> None:
        """Until there is work to keep, other settings replace the folder's."""
        self._settings = json.loads(json.dumps(settings))
        with locked(self._locks):
            if self.path.exists() and (self._read()["trials"] or has_checkpoints):
                self.trials()
            else:
                self._write([])

    def saved_settings(self) -> dict[str, Any]:
        return self._read()["settings"] if self.path.exists() else {}

    def trials(self) -> list[Trial]:
        content = self._read()
        saved = content["settings"]
        refuse_changes(self.folder, saved, dict.fromkeys(saved) | self._settings)
        return content["trials"]

    def complete(self, keys: Sequence[Trial], run: Callable[..., Trial], again: bool = False) -> None:
        """Record `run(**key)` for each key that has no result yet, or `again` in place of it."""
        for timeout in (-1,) if again else (0, -1):  # first those that are free, then wait for the others
            for key in keys:
                lock = FileLock(self._locks / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16])
                try:
                    held = lock.acquire(timeout)
                except Timeout:
                    continue
                with held:
                    if again or not select(self.trials(), **key):
                        Reporter().say(", ".join(f"{name} {value}" for name, value in key.items()))
                        start = time.process_time()
                        self._record(key, run(**key) | {"cpu_seconds": round(time.process_time() - start, 1)})

    def table(self) -> str:
        content = self._read() if self.path.exists() else {"trials": []}
        if not content["trials"]:
            raise InputError(f"{self.folder} holds no results yet. Check --output, or leave out --table.")
        return self.render(content["settings"], content["trials"])

    def _record(self, key: Trial, scores: Trial) -> None:
        with locked(self._locks):
            self._write([*(trial for trial in self.trials() if not select([trial], **key)), key | scores])
            with atomic_write(self.folder / "table.md") as file:
                file.write(self.table().encode())

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
            tool = content["tool"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path} is damaged or not ours. Restore it, or change --output.") from None
        if tool != self.tool:
            raise InputError(f"{self.folder} holds the results of {tool}. Change --output.")
        return content

    def _write(self, trials: list[Trial]) -> None:
        """One trial to a line, for short diffs."""
        head = json.dumps({"tool": self.tool, "settings": self._settings}).removesuffix("}")
        lines = ",\n".join(map(json.dumps, trials))
        with atomic_write(self.path) as file:
            file.write(f'{head}, "trials": [\n{lines}\n]}}\n'.encode())


def rounded(score: float) -> float:
    """To the digits that fp32 holds, which keeps the results small."""
    return float(f"{score:.6g}")


def select(trials: Iterable[Trial], **wanted: Any) -> list[Trial]:
    return [trial for trial in trials if all(trial.get(name) == value for name, value in wanted.items())]


def variants_in(trials: Iterable[Trial]) -> list[str]:
    """In an order that does not depend on which process finished first."""
    order = list(VARIANTS)
    names = {trial["variant"] for trial in trials if "variant" in trial}
    return sorted(names, key=lambda name: (order.index(name) if name in order else len(order), name))


def choose_baseline(wanted: str | None, variants: Sequence[str], usual: str) -> str:
    return wanted or (usual if usual in variants else variants[0])


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of Student's 95% interval, which one value leaves unknown."""
    count = len(values)
    half = stats.t.ppf(0.975, count - 1) * stats.sem(values) if count > 1 else math.nan
    return statistics.fmean(values), float(half)


def differences(values: dict[Any, float], baseline: dict[Any, float]) -> list[float]:
    """Of the pairs that both have finished."""
    return [values[key] - baseline[key] for key in values if key in baseline]


def with_interval(values: Sequence[float], form: str) -> str:
    if not values:
        return ""
    mean, half = interval(values)
    return f"{mean:{form}}" + ("" if math.isnan(half) else f" ± {half:{form.lstrip('+')}}")


def markdown(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (heads, ["---"] * len(heads), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def common_parser(description: str | None, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=Path(output))
    names = f"registered attentions, or {', '.join(VARIANTS)}. Options may follow: lisa+local_window=5"
    parser.add_argument("--variants", nargs="+", metavar="NAME", help=names)
    parser.add_argument("--baseline", metavar="NAME", help="the variant that the table compares others with")
    parser.add_argument("--table", action="store_true", help="print the results so far, and run nothing")
    parser.add_argument("--import", dest="imports", action="append", help="registers your own attention")
    return parser


def run_tool(arguments: argparse.Namespace, results: Results, work: Callable[[list[str]], None]) -> None:
    """Call `work` with the variants that were named, unless only the table is wanted, and print that."""
    try:
        if not arguments.table:
            import_modules(arguments.imports)
            work(list(dict.fromkeys(arguments.variants or ())))
        table = results.table()
        variants = variants_in(results._read()["trials"])
        if arguments.baseline not in (None, *variants):
            raise InputError(f"{arguments.baseline} has no results. Give --baseline one of {variants}.")
        print(table, end="")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to go on.")

"""Results as tables, a JSON file and a plot."""

import itertools
import json
import platform
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from rich.table import Table

from lisa_models.analysis.bench.workloads import Result, find_rival
from lisa_models.loading.names import recorded_name
from lisa_models.ops.lisa.attention import explain_choice
from lisa_models.runtime.files import atomic_write

COLOURS = {"lisa": "tab:blue", "flatten": "tab:orange", "softmax": "tab:gray"}
OTHER_COLOURS = [f"tab:{name}" for name in ("green", "red", "purple", "brown", "pink", "olive", "cyan")]
LINE_STYLES: dict[str, Any] = {"": "-", "compiled": "--", "portable": ":", "matrix": ":"}
LINE_STYLES |= {"eager": (0, (8, 2)), "openvino": "-."}


def describe_machine(device: torch.device, dtype: str) -> dict[str, Any]:
    instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    cpu = f"{platform.machine()} CPU, {instructions}, {threads} thread(s)"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "dtype": dtype,
        "backend": explain_choice(device)[0],
        "torch": str(torch.__version__),
    }


def title(run: list[Result]) -> str:
    """A run's results differ only in size. A folder keeps only its last name, since results may be shared."""
    subject, mode, batch, _ = run[0].case
    return f"{recorded_name(subject.name)}, {mode}, batch {batch}"


def crossover(run: list[Result]) -> str | None:
    """From which measured size LiSA stays faster than fused softmax."""
    pairs = [result for result in run if {"lisa", "softmax"} <= result.rivals.keys()]
    if not pairs:
        return None
    losses = [result.case.tokens for result in pairs if _ratio(result, "softmax") > 1]
    wins = [result.case.tokens for result in pairs if result.case.tokens > max(losses, default=0)]
    if not wins:
        return "LiSA does not overtake fused softmax at these sizes"
    if not losses:
        return "LiSA is faster than fused softmax at every size"
    return f"LiSA overtakes fused softmax between {max(losses):,} and {min(wins):,} tokens"


def table(run: list[Result], rivals: list[str]) -> Table:
    """One block of rows per size. `LiSA / this` is a ratio of times: below 1, LiSA is faster."""
    grid = Table(title=title(run), caption=crossover(run), box=None, min_width=70)
    for name in ("pixels", "tokens", "rival", "ms", "LiSA / this", "peak MB", "kept / input"):
        grid.add_column(name, justify="left" if name == "rival" else "right", no_wrap=name == "rival")
    for result in run:
        size = ["{}x{}".format(*result.case.size), f"{result.case.tokens:,}"]
        for name in rivals:
            cells = ["skipped"]
            if found := result.rivals.get(name):
                kept = "" if found.kept_ratio is None else f"{found.kept_ratio:.1f}"
                cells = [f"{found.milliseconds:,.2f}", *_ratio_and_peak(result, name), kept]
            grid.add_row(*size, name, *cells, style="bold" if name == "lisa" else None)
            size = ["", ""]
        if result.floor_milliseconds is not None:
            grid.add_row(*size, "product floor", f"{result.floor_milliseconds:,.2f}", style="dim")
    return grid


def markdown(results: list[Result], rivals: list[str]) -> str:
    """One subject and batch: a row for each size and rival, with its modes side by side."""
    modes = list(dict.fromkeys(result.case.mode for result in results))
    rows = [["Tokens", "Attention", "Parameters", "MACs, millions"]]
    for mode in modes:
        rows[0] += [f"{'Step' if mode == 'train' else 'Forward'}, ms", "LiSA / this", "Peak MB"]
    rows.append(["--:", "---", *["--:"] * (len(rows[0]) - 2)])
    for size in dict.fromkeys(result.case.size for result in results):
        runs = [result for result in results if result.case.size == size]
        for index, name in enumerate(rivals):
            cells = ["" if index else f"{runs[0].case.tokens:,}", f"`{name}`", "", ""]
            for result in runs:
                if (found := result.rivals.get(name)) is None:
                    cells += ["skipped", "", ""]
                    continue
                cells[2:4] = f"{found.parameters:,}", f"{found.macs / 1e6:,.0f}" if found.macs else ""
                time = f"{found.milliseconds:,.{1 if found.milliseconds < 100 else 0}f}"
                cells += [time, *_ratio_and_peak(result, name)]
            rows.append(cells)
    heading = f"{recorded_name(results[0].case.subject.name)}, batch {results[0].case.batch}"
    return "\n".join([heading, "", *(f"| {' | '.join(row)} |" for row in rows)])


def write_json(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    rows = []
    for case, floor, rivals in results:
        name, options, picture = case.subject.name, case.subject.options, case.subject.picture
        asked = case._asdict() | {"subject": recorded_name(name), "options": _without_paths(options)}
        asked["picture"] = picture and picture.name
        found = {rival: vars(measurement) for rival, measurement in rivals.items()}
        rows.append({"case": asked, "floor_milliseconds": floor, "rivals": found, "tokens": case.tokens})
    with atomic_write(path, durable=False) as file:
        file.write(json.dumps({"machine": machine, "results": rows}, indent=1).encode() + b"\n")


def _without_paths(option: Any) -> Any:
    """An attention of the user's own may take a file."""
    if isinstance(option, dict):
        return {name: _without_paths(value) for name, value in option.items()}
    if isinstance(option, list | tuple):
        return list(map(_without_paths, option))
    return PureWindowsPath(option).name if isinstance(option, str) else option  # which splits at / too


def write_plot(path: Path, machine: dict[str, Any], runs: list[list[Result]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    columns = min(len(runs), max(len({run[0].case.batch for run in runs}), 2))
    rows = -(-len(runs) // columns)
    figure = Figure(figsize=(max(4.6 * columns, 7), 3.3 * rows + 0.8), layout="constrained")
    others = itertools.cycle(itertools.product("s^x", OTHER_COLOURS))
    looks: dict[str | None, tuple[str, str]] = defaultdict(lambda: next(others))
    looks.update({name: ("o", colour) for name, colour in COLOURS.items()})
    legend = {}
    for index, run in enumerate(runs, start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel="ms")
        axes.set_title(title(run), fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):  # the usual labels collide over a narrow range
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
        for name in dict.fromkeys(name for result in run for name in result.rivals):
            points = [(case.tokens, rivals[name].milliseconds) for case, _, rivals in run if name in rivals]
            attention, way = find_rival(name)
            (marker, colour), line = looks[attention], LINE_STYLES[way]
            (legend[name],) = axes.plot(*zip(*points, strict=True), marker, ls=line, color=colour, ms=3)
        if floors := [(case.tokens, floor) for case, floor, _ in run if floor]:
            (legend["product floor"],) = axes.plot(*zip(*floors, strict=True), color="black", linewidth=0.6)
    figure.suptitle(f"{machine['device']}, {machine['dtype']}, {machine['backend']} backend")
    entries_across = min(len(legend), 2 + 2 * columns)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=entries_across, frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _ratio(result: Result, rival: str) -> float:
    return result.rivals["lisa"].milliseconds / result.rivals[rival].milliseconds


def _ratio_and_peak(result: Result, rival: str) -> tuple[str, str]:
    ratio = f"{_ratio(result, rival):.2f}" if "lisa" in result.rivals and rival != "lisa" else ""
    peak = result.rivals[rival].peak_megabytes
    return ratio, "" if peak is None else f"{peak:,.0f}"

"""Results as tables, a JSON file and a plot."""

import dataclasses
import itertools
import json
import platform
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from rich.table import Table

from lisa_models.analysis.bench.workloads import Measurement, Result, family
from lisa_models.ops.lisa.attention import explain_choice
from lisa_models.runtime.files import atomic_write

COLOURS = {"lisa": "tab:blue", "flatten": "tab:orange", "softmax": "tab:gray"}
OTHER_COLOURS = [f"tab:{name}" for name in ("green", "red", "purple", "brown", "pink", "olive", "cyan")]
LINE_STYLES: dict[str, Any] = {"": "-", "-compiled": "--", "-portable": ":", "-matrix": ":"}
LINE_STYLES |= {"-eager": (0, (8, 2)), "-openvino": "-."}


def describe_machine(device: torch.device, dtype: str) -> dict[str, Any]:
    instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    cpu = f"{platform.machine()} CPU, {instructions}, {threads} thread(s)"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "dtype": dtype,
        "backend": explain_choice(device)[0],
        "torch": str(torch.__version__),
    }


def series(results: list[Result]) -> list[tuple[str, list[Result]]]:
    """Runs of results that differ only in size, each with its title."""
    groups = itertools.groupby(results, lambda one: (one.case.subject, one.case.mode, one.case.batch))
    runs = [list(run) for _, run in groups]
    return [(f"{run[0].case.label}, {run[0].case.mode}, batch {run[0].case.batch}", run) for run in runs]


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


def table(title: str, run: list[Result], rivals: list[str]) -> Table:
    """One block of rows per size. `LiSA / this` is a ratio of times: below 1, LiSA is faster."""
    grid = Table(title=title, caption=crossover(run), box=None, min_width=70)
    for heading in ("pixels", "tokens", "rival", "ms", "LiSA / this", "peak MB", "kept / input"):
        grid.add_column(
            heading, justify="left" if heading == "rival" else "right", no_wrap=heading == "rival"
        )
    for result in run:
        size = ["{}x{}".format(*result.case.size), f"{result.case.tokens:,}"]
        for name in rivals:
            found = result.rivals.get(name)
            cells = ["skipped"]
            if found is not None:
                ratio = _ratio_text(result, name)
                kept = "" if found.kept_ratio is None else f"{found.kept_ratio:.1f}"
                cells = [f"{found.milliseconds:,.2f}", ratio, _megabytes(found), kept]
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
                cells += [time, _ratio_text(result, name), _megabytes(found)]
            rows.append(cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_json(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    rows = [{**dataclasses.asdict(result), "tokens": result.case.tokens} for result in results]
    for row, result in zip(rows, results, strict=True):
        case = result.case
        row["case"] |= {"subject": case.label, "options": _without_paths(case.options)}
        row["case"]["picture"] = case.picture and case.picture.name
    with atomic_write(path, durable=False) as file:
        file.write(json.dumps({"machine": machine, "results": rows}, indent=1).encode() + b"\n")


def _without_paths(option: Any) -> Any:
    """An attention of the user's own may take a file."""
    if isinstance(option, dict):
        return {name: _without_paths(value) for name, value in option.items()}
    if isinstance(option, list | tuple):
        return list(map(_without_paths, option))
    return PureWindowsPath(option).name if isinstance(option, str) else option  # which splits at / too


def write_plot(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    panels = series(results)
    columns = len({result.case.batch for result in results})
    columns = min(len(panels), columns if columns > 1 else 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(4.6 * columns, 7), 3.3 * rows + 0.8), layout="constrained")
    families = dict.fromkeys(family(name) for result in results for name in result.rivals)
    looks = zip(
        (name for name in families if name not in COLOURS),
        itertools.cycle(itertools.product("s^x", OTHER_COLOURS)),
        strict=False,
    )
    styles = {name: ("o", colour) for name, colour in COLOURS.items()} | dict(looks)
    legend = {}
    for index, (title, run) in enumerate(panels, start=1):
        axes = figure.add_subplot(
            rows, columns, index, xscale="log", yscale="log", xlabel="tokens", ylabel="ms"
        )
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):  # the usual labels collide over a narrow range
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
        for name in dict.fromkeys(name for result in run for name in result.rivals):
            points = [
                (result.case.tokens, result.rivals[name].milliseconds)
                for result in run
                if name in result.rivals
            ]
            (marker, colour), line = styles[family(name)], LINE_STYLES[name.removeprefix(family(name))]
            (legend[name],) = axes.plot(*zip(*points, strict=True), marker, ls=line, color=colour, ms=3)
        floor = [
            (result.case.tokens, result.floor_milliseconds) for result in run if result.floor_milliseconds
        ]
        if floor:
            (legend["product floor"],) = axes.plot(*zip(*floor, strict=True), color="black", linewidth=0.6)
    figure.suptitle(f"{machine['device']}, {machine['dtype']}, {machine['backend']} backend")
    figure.legend(
        list(legend.values()),
        list(legend),
        loc="outside lower center",
        ncols=min(len(legend), 2 + 2 * columns),
        frameon=False,
    )
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _megabytes(found: Measurement) -> str:
    return "" if found.peak_megabytes is None else f"{found.peak_megabytes:,.0f}"


def _ratio(result: Result, rival: str) -> float:
    return result.rivals["lisa"].milliseconds / result.rivals[rival].milliseconds


def _ratio_text(result: Result, rival: str) -> str:
    return f"{_ratio(result, rival):.2f}" if "lisa" in result.rivals and rival != "lisa" else ""

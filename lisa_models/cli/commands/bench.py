"""`lisa bench`"""

import itertools
import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from typer import Option

from lisa_models.cli.options import parse_model_kwargs, parse_size
from lisa_models.errors import InputError

PAPER_SIZES = ["224", "384", "512", "768", "1024", "2048", "800x1344"]
# At stride 4, these span the token counts that the paper's sizes give DeiT.
STAGE_ONE_SIZES = ["56", "112", "224", "384", "512", "800x1344"]
SIDES = range(32, 4097)
USUAL_RIVALS = ("lisa", "lisa-portable", "flatten", "softmax", "softmax-matrix")


def command(
    subject: Annotated[
        list[str] | None,
        Option(help="deit-layer, pvt-layer, any timm model or a saved folder. Default: both layers."),
    ] = None,
    size: Annotated[
        list[str] | None, Option(help="Pixels, as 224 or 800x1344. Default: 224 to 2048.")
    ] = None,
    batch: Annotated[list[int] | None, Option(min=1, max=4096, help="Default: 1.")] = None,
    mode: Annotated[
        list[str] | None, Option(help="forward, or train (with backward). Default: both.")
    ] = None,
    rival: Annotated[
        list[str] | None,
        Option(
            help="Any attention, or as-is, with or without -eager, -compiled, -openvino or -portable; "
            "softmax-matrix; or all. Default: LiSA, FLatten and softmax; "
            "as-is for a folder or a model of timm's."
        ),
    ] = None,
    full: Annotated[
        bool, Option("--full", help="Add two whole models, batches 8 and 64, and the compiled rivals.")
    ] = False,
    device: Annotated[str | None, Option(help="cpu or cuda. Default: cuda, if there is one.")] = None,
    dtype: Annotated[
        str | None, Option(help="fp32, bf16, fp16 or int8. Default: bf16 on a GPU, else fp32.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="CPU threads. Default: PyTorch's.")] = None,
    seconds: Annotated[float, Option(min=0, help="Time to spend on each figure.")] = 0.3,
    limit: Annotated[float, Option(min=0, help="Skip a rival whose call would take more seconds.")] = 3,
    output: Annotated[Path | None, Option(help="Folder for bench.json and bench.png.")] = None,
    model_kwargs: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="An option of the subject, or of the rivals that take it."),
    ] = None,
    picture: Annotated[
        Path | None, Option(help="Time a model with its trained weights, on this picture. Default: noise.")
    ] = None,
    markdown: Annotated[
        bool, Option("--markdown", help="Print Markdown tables, with parameters and operations.")
    ] = False,
) -> None:
    """Time LiSA and its rivals in turns. Repeat an option to give it several values."""
    import torch
    from rich.console import Console

    from lisa_models.analysis.bench import report
    from lisa_models.analysis.bench.subjects import LAYERS, open_subject
    from lisa_models.analysis.bench.workloads import AS_IS, DTYPES, MODES, Case, Runner, find_rival
    from lisa_models.layers.registry import attention_names
    from lisa_models.runtime.progress import Reporter

    options = parse_model_kwargs(model_kwargs or [])
    asked = [*(rival or ()), *([str(options.pop("attention"))] if "attention" in options else ())]
    asked = [each for name in asked for each in (attention_names() if name == "all" else [name])]
    named = {name: find_rival(name) for name in asked}  # first, as this loads other packages' attentions
    usual = [*USUAL_RIVALS, *(["lisa-compiled", "flatten-compiled"] if full else [])]
    models = ["lisa_deit_tiny", "lisa_pvt_tiny"] if full else []
    modes = _chosen("--mode", mode or list(MODES), MODES)
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    place = torch.device(*_chosen("--device", [device or devices[0]], devices))
    (dtype,) = _chosen("--dtype", [dtype or ("bf16" if place.type == "cuda" else "fp32")], DTYPES)
    batches = sorted(set(batch or ([1, 8, 64] if full else [1])))
    sizes, rivals = {}, {}
    for name in dict.fromkeys(subject or [*LAYERS, *models]):  # all are checked before anything is timed
        host = open_subject(name, options, picture)
        sizes[host] = _sizes(size or (STAGE_ONE_SIZES if name == "pvt-layer" else PAPER_SIZES))
        rivals[host] = list(named or (usual if host.has_rivals else [AS_IS]))
        for each_mode in modes:
            Case(host, each_mode, 1, sizes[host][0]).check(rivals[host], place, DTYPES[dtype])
    output = output or Path("runs", time.strftime("bench-%Y%m%d-%H%M%S"))
    if (output / "bench.json").exists() or (output / "bench.png").exists():
        raise InputError(f"{output} already holds a benchmark; choose another --output")
    output.mkdir(parents=True, exist_ok=True)
    if threads:
        torch.set_num_threads(threads)

    console, machine = Console(markup=False, highlight=False), report.describe_machine(place, dtype)
    console.print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    runner, runs = Runner(place, DTYPES[dtype], seconds, limit), []
    for host, each_mode, each_batch in itertools.product(rivals, modes, batches):
        run = []
        for case in (Case(host, each_mode, each_batch, sides) for sides in sizes[host]):
            with Reporter(activity=f"{host.name}, {case}"):
                run.append(runner.measure(case, rivals[host]))
            report.write_json(output / "bench.json", machine, runner.results)
        runs.append(run)
        if not markdown:
            console.print("", report.table(run, rivals[host]))
    for host, each_batch in itertools.product(rivals, batches) if markdown else ():
        run = [done for done in runner.results if (done.case.subject, done.case.batch) == (host, each_batch)]
        print(f"\n{report.markdown(run, rivals[host])}")
    report.write_plot(output / "bench.png", machine, runs)
    if runner.met_landmarks and not picture:
        console.print(
            "\nLandmark attention's time depends on the picture, and these inputs are random, which is its "
            "worst case. --picture times it on one of yours."
        )
    console.print(f"\nWrote {output / 'bench.json'} and {output / 'bench.png'}", soft_wrap=True)


def _chosen(option: str, values: list[str], known: Collection[str]) -> list[str]:
    for value in values:
        if value not in known:
            raise InputError(f"{option} {value!r} is not available; choose from {', '.join(known)}")
    return list(dict.fromkeys(values))


def _sizes(texts: list[str]) -> list[tuple[int, int]]:
    sizes = {parse_size(text, "--size", SIDES) for text in texts}
    return sorted(sizes, key=lambda sides: sides[0] * sides[1])

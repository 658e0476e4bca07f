"""`lisa doctor`: what is installed, what will run, and how to repair what is broken."""

import os
import platform
from collections.abc import Mapping

import typer


def command() -> None:
    """Prove and time the kernels on each device, and check OpenMMLab. Exits with 1 if that is broken."""
    import torch

    from lisa_models.analysis.checkup import check_up
    from lisa_models.mm_setup.diagnose import INSTALL, Problem, inspect_stack, installed_versions
    from lisa_models.ops.lisa.attention import describe_backends, explain_choice
    from lisa_models.runtime.progress import Reporter

    packages = installed_versions("lisa-models", "torch", "torchvision", "timm", "triton", "numpy")
    _section("Versions", {"python": platform.python_version(), **packages, "torch": torch.__version__})
    devices = _devices()
    _section("Devices", devices)
    _section("Backends", describe_backends())
    _section("LiSA runs on", {device: "{} ({})".format(*explain_choice(device)) for device in devices})
    for device in {kind: device for device, kind in reversed(devices.items())}.values():  # one card of a kind
        with Reporter(activity=f"Trying {device}"):
            tried = check_up(torch.device(device))
        _section(f"Tried on {device}", tried)

    with Reporter(activity="Checking OpenMMLab"):
        stack = inspect_stack()
    if stack.absent:
        _section("OpenMMLab", {"status": f"not installed. Segmentation and detection need it: {INSTALL}"})
        return
    problems = stack.problems()
    if stack.works and torch.cuda.is_available() and not stack.has_cuda_ops:
        problems.append(Problem("mmcv has no CUDA ops, so detectors cannot use the GPU", f"{INSTALL} --cuda"))
    ops = {"mmcv's ops": "CPU and CUDA" if stack.has_cuda_ops else "CPU"} if stack.passed("ops") else {}
    _section("OpenMMLab", {**stack.versions, **ops, "status": "needs repair" if problems else "works"})
    for problem in problems:
        typer.echo(f"Problem: {problem.cause}\n    Fix: {problem.fix}")
    if problems:
        raise typer.Exit(1)


def _devices() -> dict[str, str]:
    import torch

    threads = f"torch uses {torch.get_num_threads()} of {os.cpu_count()} threads"
    devices = {"cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}; {threads}"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = (
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
        )
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    return devices


def _section(title: str, rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    typer.secho(title, bold=True)
    typer.echo("".join(f"  {name:<{width}}  {value}\n" for name, value in rows.items()))

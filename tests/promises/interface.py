"""Every public name, argument and flag, one to a line. `python -m tests.promises.interface` adds new ones."""

import importlib
import inspect
from pathlib import Path

import timm
import typer

import lisa_models
import mhla.cli
from lisa_models.cli.app import build_app
from lisa_models.layers.factory import ATTENTION_OPTIONS, ATTENTIONS

SNAPSHOT = Path(__file__).with_name("interface.txt")
PACKAGES = [
    *("lisa_models", "lisa_models.ops", "lisa_models.mm", "lisa_models.analysis.attention_maps"),
    *("mhla", "mhla.machines"),
]
IN_THE_MANUAL = {
    "lisa_models.errors": ["InputError", "BackendError"],
    "lisa_models.mm.compat": ["checkpoint_globals"],
    "lisa_models.models.checkpoint": ["load_weights"],
    "lisa_models.models.folder": ["save_model_folder"],
    "mhla.nn": ["LinearAttention"],
}


def arguments(name, function):
    """A positional argument keeps its place, and an optional one its default."""
    yield name
    for place, (argument, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {argument}" + (
                "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
            )
            if parameter.default is not parameter.empty:
                yield f"{name} defaults {argument} to {parameter.default!r}"


def members(name, value):
    if not inspect.isclass(value):
        yield from arguments(name, value)
        return
    yield name
    yield from (f"{name}.{field}" for field in inspect.get_annotations(value) if field[0] != "_")
    for attribute, member in vars(value).items():
        if attribute in ("__init__", "__call__") or attribute[0] != "_":
            if (
                inspect.isroutine(member)
                and not isinstance(member, property)
                and callable(getattr(value, attribute))
            ):
                yield from arguments(f"{name}.{attribute}", getattr(value, attribute))
            else:
                yield f"{name}.{attribute}"


def flags(name, command):
    yield name
    positional = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{name} takes {parameter.name} at {place}" for place, parameter in enumerate(positional))
    for parameter in command.params:
        yield from (
            f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts) if flag[0] == "-"
        )
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", subcommand)


def current():
    lines = {f"attention {name}" for name in ATTENTIONS} | {
        f"attention option {name}" for name in ATTENTION_OPTIONS
    }
    exported = {package: importlib.import_module(package).__all__ for package in PACKAGES}
    for module, names in (exported | IN_THE_MANUAL).items():
        for name in names:
            lines.update(members(f"{module}.{name}", getattr(importlib.import_module(module), name)))
    lines.update(f"model {name}" for name in timm.list_models("lisa_*"))
    for family in ("deit", "pvt", "swin", "biformer"):
        options = timm.create_model(f"lisa_{family}_tiny", device="meta").resolved_options()
        lines.update(f"model option {family} {name}" for name in options)
    for folder in Path(lisa_models.__file__).with_name("configs").iterdir():
        lines.update(f"config {folder.name}/{path.name}" for path in folder.glob("*.*"))
    for name, app in (("lisa", build_app()), ("mhla", mhla.cli.app)):
        lines.update(flags(f"$ {name}", typer.main.get_command(app)))
    return lines


def promised():
    return set(SNAPSHOT.read_text("utf-8").splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | current())), "utf-8")

"""Every public name, argument and flag, one to a line. `python -m tests.promises.interface` adds new ones."""

import importlib
import inspect
from pathlib import Path

import numpy as np
import timm
import torch
import typer
from mmdet import registry as mmdet
from mmengine.registry import HOOKS
from mmseg import registry as mmseg

import lisa_models
import mhla.cli
from lisa_models.cli.app import build_app
from lisa_models.layers.factory import ATTENTION_OPTIONS, ATTENTIONS
from lisa_models.ops.dispatch import BACKENDS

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
    "lisa_models.pictures.framing": ["read_input"],
    "lisa_models.pictures.reading": ["read_image"],
    "lisa_models.swap.linearize": ["describe_attention"],
    "mhla.nn": ["LinearAttention"],
}
MADE_BY_US = (
    "Certificate",
    "LandmarkMaps",
    "LandmarkRecord",
    "LayerMaps",
)  # results, whose constructors take private types


def arguments(name, function):
    """A positional argument keeps its place, and an optional one its default."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            where = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
            yield f"{name} takes {parameter.name}{where}"
            if isinstance(parameter.default, int | float | str | tuple | None):
                yield f"{name} defaults {parameter.name} to {parameter.default!r}"


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("lisa_models", "mhla"))


def members(name, value):
    if not inspect.isclass(value):
        yield from arguments(name, value)
        return
    yield name
    constructor = [] if value.__name__ in MADE_BY_US else ["__init__"]
    for base in filter(is_ours, value.__mro__):
        if base is not value and issubclass(base, torch.nn.Module):  # the layers' shared insides
            continue
        yield from (f"{name}.{field}" for field in inspect.get_annotations(base) if field[0] != "_")
        for attribute, member in vars(base).items():
            if attribute in (*constructor, "__call__") or attribute[0] != "_":
                if isinstance(member, property):
                    yield f"{name}.{attribute}"
                elif inspect.isroutine(method := getattr(value, attribute)) and is_ours(member):
                    yield from arguments(f"{name}.{attribute}", method)


def fitted_attributes():
    X = np.random.default_rng(0).normal(size=(12, 3, 2))
    regressor = mhla.MHLARegressor().fit(X, X[:, -1])
    for value in (regressor, regressor.model_, mhla.certify(X)):
        yield from (f"mhla.{type(value).__name__}.{name}" for name in vars(value) if name[0] != "_")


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
    lines.update(fitted_attributes(), (f"backend {name}" for name in BACKENDS))
    for registry in (mmdet.DATASETS, mmdet.MODELS, mmseg.DATASETS, mmseg.TRANSFORMS, HOOKS):
        lines.update(f"registered {name}" for name, kind in registry.module_dict.items() if is_ours(kind))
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

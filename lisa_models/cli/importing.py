"""`--import`, which lets a command see the attentions and models that a user's module registers."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from lisa_models.errors import InputError


def import_modules(modules: list[str] | None) -> None:
    for module in modules or ():
        path = Path(module).absolute()
        is_file = path.suffix == ".py"
        folder, name = (path.parent, path.stem) if is_file else (Path.cwd(), module)
        if not all(part.isidentifier() for part in name.split(".")) or (is_file and not path.is_file()):
            raise InputError(f"--import takes a module's name or an existing .py file, not {module!r}")
        if str(folder) not in sys.path:  # last, so that a user's file cannot hide an installed package
            sys.path.append(str(folder))
        try:
            found = importlib.import_module(name)
        except ImportError as error:
            raise InputError(f"--import {module}: {error}. Give an installed module or a .py file") from None
        if is_file and Path(found.__file__ or "").resolve() != path.resolve():
            raise InputError(f"--import {module}: another module is already called {name}; rename the file")


Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        help="A module or .py file that registers your own attention. Repeatable.",
        callback=import_modules,
        is_eager=True,
        expose_value=False,
    ),
]


def with_imports(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, with `--import` among its options."""

    @functools.wraps(command)
    def wrapped(*arguments: Any, imports: Imports = None, **options: Any) -> None:
        command(*arguments, **options)

    signature = inspect.signature(command)
    option = inspect.Parameter("imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Imports)
    wrapped.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    wrapped.__annotations__ = command.__annotations__ | {"imports": Imports}
    return wrapped

"""The `lisa` command."""

import functools
import gc
import importlib
import inspect
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from lisa_models.cli import commands
from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.runtime.printing import printable_message


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the encoding lacks costs no result
    try:
        build_app()(prog_name="lisa")
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            sys.exit("error: out of memory. Use a smaller batch, image size or model.")
        if isinstance(error, InputError | OSError):
            sys.exit(f"error: {printable_message(error)}")
        raise


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def lisa(imports: Imports = None) -> None:
        """Train, run and measure LiSA models."""

    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=found.name)
        else:
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            app.command(found.name, context_settings=settings)(_with_models(module.command))
    return app


def _with_models(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, run with our models registered, and with `--import` among its options."""

    @functools.wraps(command)
    def wrapped(*arguments: Any, imports: Imports = None, **options: Any) -> None:
        _load_libraries()
        command(*arguments, **options)

    signature = inspect.signature(command)
    option = inspect.Parameter("imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Imports)
    wrapped.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    wrapped.__annotations__ = command.__annotations__ | {"imports": Imports}
    return wrapped


def _load_libraries() -> None:
    """The seconds that torch and timm take, which help and a mistyped option are spared."""
    from PIL import Image

    from lisa_models.runtime.progress import Reporter

    # Large pictures are expected here. Pillow's refusal, at twice the pixels of its warning, still holds.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    if "lisa_models.models" not in sys.modules:
        with Reporter(os.environ.get("RANK", "0") != "0", "Loading PyTorch"):
            gc.disable()  # it would search the libraries' lasting objects over and over, and again at exit
            importlib.import_module("lisa_models.models")
            gc.freeze()
            gc.enable()


def import_modules(modules: list[str] | None) -> None:
    """Import what `--import` names, so that a command sees the attentions and models that it registers."""
    for module in modules or ():
        _load_libraries()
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

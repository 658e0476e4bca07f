"""The `lisa` command."""

import importlib
import io
import pkgutil
import sys
import warnings

import typer
from PIL import Image

from lisa_models.cli import commands
from lisa_models.cli.importing import with_imports
from lisa_models.errors import InputError, is_out_of_memory
from lisa_models.runtime.printing import printable_message


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Train, run and measure LiSA models.")(with_imports(lambda: None))
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=found.name)
        else:
            app.command(found.name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(
                with_imports(module.command)
            )
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the encoding lacks costs no result
    # Large pictures are expected here. Pillow's refusal, at twice the pixels of its warning, still holds.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    try:
        build_app()(prog_name="lisa")
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            sys.exit("error: out of memory. Use a smaller batch, image size or model.")
        if isinstance(error, InputError | OSError):
            sys.exit(f"error: {printable_message(error)}")
        raise

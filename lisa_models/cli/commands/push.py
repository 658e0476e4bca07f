"""`lisa push`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[
        Path, typer.Argument(help="A saved model's folder, such as the --output of lisa train.")
    ],
    repo: Annotated[str, typer.Argument(help="OWNER/NAME on Hugging Face. It is created if need be.")],
    public: Annotated[bool, typer.Option("--public", help="Let anybody read it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that is there.")] = False,
) -> None:
    """Upload a saved model and its card to the Hugging Face Hub, privately unless you say --public."""
    from lisa_models.models.folder import load_model_folder
    from lisa_models.runtime.progress import Reporter
    from lisa_models.sharing.push import push
    from lisa_models.storage.repository import repository_of

    with Reporter(activity="Uploading") as reporter:
        load_model_folder(folder)
        target = push(repository_of(folder), repo, public, overwrite, reporter.say)
    print(f"Next: lisa predict {target} IMAGES")

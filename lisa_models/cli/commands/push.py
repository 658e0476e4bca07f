"""`lisa push`."""

from typing import Annotated

import typer

from lisa_models.errors import InputError


def command(
    folder: Annotated[
        str, typer.Argument(help="A saved model's folder, such as the --output of lisa train.")
    ],
    repo: Annotated[str, typer.Argument(help="OWNER/NAME on Hugging Face. It is created if need be.")],
    public: Annotated[bool, typer.Option("--public", help="Let anybody read it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that is there.")] = False,
) -> None:
    """Upload a saved model and its card to the Hugging Face Hub, privately unless you say --public."""
    from lisa_models.loading.names import resolve
    from lisa_models.loading.opening import open_model
    from lisa_models.runtime.progress import Reporter
    from lisa_models.sharing.push import push

    source = resolve(folder)
    if source.kind != "timm":
        raise InputError(
            f"{folder} is not a model folder of ours or of timm's. Push the --output of lisa train or "
            "lisa linearize, or what save_model_folder wrote."
        )
    with Reporter(activity="Uploading") as reporter:
        open_model(source)  # with every check, so that what goes up will open
        target = push(source.repository, repo, public, overwrite, reporter.say)
    print(f"Next: lisa predict {target} IMAGES")

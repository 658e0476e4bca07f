"""Uploading a saved model to the Hugging Face Hub, and nothing else that its folder holds."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from lisa_models.errors import InputError
from lisa_models.sharing.card import CARD_FILE, HERE, card_of, is_unedited
from lisa_models.storage.folder_config import for_transformers, read_model_config, without_local_paths
from lisa_models.storage.repository import (
    ADAPTER_FILE,
    CONFIG_FILE,
    HUB_PREFIX,
    PICKLED_FILE,
    WEIGHTS_FILE,
    Repository,
    one_line,
)

# Left beside our files, each of these would be read with them, or in their place.
_ANOTHER_MODELS_FILES = {ADAPTER_FILE, PICKLED_FILE, "preprocessor_config.json", "processor_config.json"}


def push(
    folder: Repository, name: str, public: bool, overwrite: bool, say: Callable[[str], None]
) -> Repository:
    """Upload the config, the weights and the card in one commit, to `name`, which is `OWNER/NAME`."""
    target = _target(name)
    files = _model_files(folder) | {CARD_FILE: _card(folder, target)}
    if not get_token():
        raise InputError("you are not logged in to Hugging Face. Run `hf auth login`, or set HF_TOKEN.")
    try:
        _upload(files, target, public, overwrite, say)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub passes on its HTTP library's errors
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        remedy = (
            "Run `hf auth login` with a token that may write there."
            if is_refused
            else "Check that and your connection, and push again."
        )
        raise InputError(f"cannot push to {target} ({' '.join(str(error).split())}). {remedy}") from None
    return target


def _target(name: str) -> Repository:
    name = name.removeprefix(HUB_PREFIX)
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"{name!r} cannot name a repository ({one_line(error)}). Give OWNER/NAME.") from None
    if "/" not in name:
        raise InputError(f"give the repository's owner too, as in OWNER/{name}.")
    return Repository(name)


def _model_files(folder: Repository) -> dict[str, Path | bytes]:
    if not (weights := folder.find(WEIGHTS_FILE)):
        raise InputError(f"{folder} holds no {WEIGHTS_FILE}. Load the model, and use save_model_folder.")
    config = for_transformers(without_local_paths(folder.read_json(CONFIG_FILE)))
    return {CONFIG_FILE: f"{json.dumps(config, indent=2)}\n".encode(), WEIGHTS_FILE: weights}


def _card(folder: Repository, target: Repository) -> bytes:
    """The user's own README, or else a card that names the model by its place on the Hub."""
    if not (path := folder.find(CARD_FILE)) or is_unedited(card := path.read_bytes()):
        return card_of(read_model_config(folder), str(target))
    try:
        return card.decode("utf-8-sig").encode()  # the Hub reads no metadata behind a byte-order mark
    except UnicodeDecodeError:
        raise InputError(f"{path} is not in UTF-8, which the Hub needs. Save it in that encoding.") from None


def _upload(
    files: dict[str, Any], target: Repository, public: bool, overwrite: bool, say: Callable[[str], None]
) -> None:
    api, name = HfApi(), str(target.location)
    api.create_repo(name, private=not public, exist_ok=True)
    found = api.model_info(name)
    there = {file.rfilename for file in found.siblings or ()}
    if not (found.private or public):
        raise InputError(f"{target} exists, and anybody can read it. Add --public, or give another name.")
    if public and found.private:
        raise InputError(f"{target} exists, and is private. Leave out --public, or change that on its page.")
    if others := sorted(there & _ANOTHER_MODELS_FILES):
        raise InputError(f"{target} holds another model's {others[0]}. Delete it, or give another name.")
    if there & {CONFIG_FILE, WEIGHTS_FILE} and not overwrite:
        raise InputError(f"{target} holds a model already. Add --overwrite, or give another name.")

    theirs = card = files[CARD_FILE]
    if CARD_FILE in there:
        theirs = Path(api.hf_hub_download(name, CARD_FILE, revision=found.sha)).read_bytes()
    # A person's README gives way only to a person's, and only when asked.
    if not (theirs == card or is_unedited(theirs) or (overwrite and not is_unedited(card))):
        del files[CARD_FILE]
        say(f"The repository's {CARD_FILE} is kept, as somebody edited it. Check that it fits this model.")
    elif f'"{HERE}"'.encode() in card:
        say(f'Your {CARD_FILE} goes up as you edited it. On the Hub, its "{HERE}" should be "{target}".')
    operations = [CommitOperationAdd(filename, content) for filename, content in files.items()]
    api.create_commit(name, operations, commit_message="Upload with lisa push", parent_commit=found.sha)
    say(f"Pushed {', '.join(files)} to {api.endpoint}/{name}, which is {'public' if public else 'private'}.")

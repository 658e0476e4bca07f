"""Reading a model card as its reader would."""

import contextlib
import io
import json
import shutil
from pathlib import Path

from markdown_it import MarkdownIt

from tests.training.commands import lisa

SAVED = Path(__file__).parents[1] / "promises/format-1"


def blocks(card, language):
    return [token.content for token in MarkdownIt().parse(card) if token.info == language]


def follow(card, folder, picture):
    """Run its Python in `folder`. Returns what that printed, and its probabilities, values or features."""
    shutil.copy(picture, Path(folder, "picture.jpg"))
    (snippet,), names, printed = blocks(card, "python"), {}, io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(printed):
        exec(snippet, names)
    (result,) = names.keys() & {"probabilities", "values", "features"}
    return printed.getvalue(), names[result].tolist()


def predicted(model, picture):
    options = ["--json", "--top-k=999", "--device=cpu", "--precision=fp32"]
    (answer,) = json.loads(lisa("predict", model, picture, *options).out)
    return answer.get("features") or {guess["class"]: guess["probability"] for guess in answer["predictions"]}

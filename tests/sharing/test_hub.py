"""`hf-hub:` names and `lisa push`. Whatever names the Hub runs in `client`, against the stand-in."""

import contextlib
import json
import os
import shutil
from unittest.mock import patch

import pytest
import timm

from lisa_models.errors import InputError
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import save_model_folder
from tests.manual import commands, run_snippets
from tests.models.small import create, perturbed
from tests.sharing.cards import SAVED, follow, predicted
from tests.sharing.stand_in import Repo
from tests.training.commands import assert_same_run, lisa, refusal
from tests.training.folders import CLASSES

FILES = {"config.json", "model.safetensors", "README.md"}


def within(folder, function, *arguments):
    with contextlib.chdir(folder):
        return function(*arguments)


def with_token(token, function, *arguments):
    with patch.dict(os.environ, HF_TOKEN=token):
        return function(*arguments)


def through_timm(name):
    timm.create_model(name, pretrained=True)


def into_a_model(name):
    load_weights(create("deit"), name)


def through_transformers(name, picture):
    from transformers import pipeline

    guesses = pipeline("image-classification", name, device="cpu")(str(picture))
    return {guess["label"]: guess["score"] for guess in guesses}


def the_manuals_guesses():
    return run_snippets("docs/sharing.md")["guesses"]


def test_a_run_on_the_hub_keeps_its_record_and_trains_on_as_its_folder_does(hub, client, run, data, tmp_path):
    name = hub.hold("me/commands", run)
    assert "--include-trained" in client(refusal, "eval", name, data / "train")
    for model, output in ((name, tmp_path / "hub"), (run, tmp_path / "local")):
        client(lisa, "train", data, "--init", model, "--epochs=1", "--device=cpu", "--output", output)
    assert_same_run(tmp_path / "hub", tmp_path / "local")


def test_a_teacher_and_its_student_on_the_hub(hub, client, converted, tmp_path):
    teacher, student = hub.hold("me/dino", converted.with_name("dino")), hub.hold("me/student", converted)
    said = client(lisa, "compare", teacher, student, converted.with_name("pictures"), "--img-size=16").err
    assert "whose weights are not" not in said
    client(lisa, "linearize", "me/dino", "--attention=landmark", "--minutes=0", "--output", tmp_path)
    assert "derive from `me/dino`" in (tmp_path / "README.md").read_text()


def test_a_prefix_has_the_last_word(hub, client, run, picture, tmp_path):
    name = hub.hold("me/twice", run)
    save_model_folder(create("deit"), tmp_path / "me/twice")
    assert client(within, tmp_path, predicted, name, picture) == predicted(run, picture)
    assert len(client(within, tmp_path, predicted, "local-dir:me/twice", picture)) == 7
    assert client(predicted, "me/twice", picture) == predicted(run, picture)
    assert len(client(within, tmp_path, predicted, "me/twice", picture)) == 7
    hub.hold("me/elsewhere", run), hub.hold("runs/pets", run)
    for mistyped in ("me/elsewhere", "runs/pets"):
        assert "give hf-hub:OWNER/NAME" in client(within, tmp_path, refusal, "predict", mistyped, picture)


def test_a_prefixed_run_is_scored_on_its_held_out_images(run, data):
    assert "--include-trained" in refusal("eval", f"local-dir:{run}", data / "train")


def test_revisions_and_names_that_cannot_be_read(hub, client, run, picture):
    name = hub.hold("me/private", run)
    assert client(predicted, f"{name}@{hub.repos['me/private'].commit}", picture) == predicted(run, picture)
    assert "RevisionNotFound" in client(refusal, "predict", f"{name}@other", picture)
    unread = hub.hold("me/unread", run)
    for wrong in (unread, "hf-hub:me/absent", "hf-hub:"):
        assert "hf auth login" in client(with_token, "hf_other", refusal, "predict", wrong, picture)


def configured(**changes):
    return lambda files: {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (configured(format_version=99), "format version 99"),
        (configured(weights_id="another"), "saved with another config.json"),
        (configured(label_names=["one"]), "disagrees with itself"),
        (configured(num_classes=9), "not those that its config.json describes"),
        (lambda files: {"model.safetensors": files["model.safetensors"][:-4] + b"oops"}, "checksum fails"),
        (lambda files: {"adapter_config.json": b"{}"}, "holds an adapter"),
    ],
)
def test_a_name_gets_a_folders_checks(fault, message, hub, client, picture, tmp_path):
    save_model_folder(perturbed(create("deit")), tmp_path)
    name = hub.hold("me/faulty", tmp_path)
    hub.repos["me/faulty"].files |= fault(hub.repos["me/faulty"].files)
    assert message in client(refusal, "predict", name, picture)
    with pytest.raises(InputError, match=message):
        client(through_timm, name)
    if "describes" not in message:  # these weights do fit this model
        with pytest.raises(InputError, match=message):
            client(into_a_model, name)


def test_a_pushed_run_works_from_its_card(hub, client, run, picture, tmp_path):
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert "which is private" in client(lisa, "push", run, "me/run").err
    repo, expected = hub.repos["me/run"], predicted(run, picture)
    assert repo.private and repo.files.keys() == FILES
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    probabilities = client(follow, repo.files["README.md"].decode(), tmp_path, picture)[1]
    assert dict(zip(CLASSES, probabilities, strict=True)) == pytest.approx(expected, abs=1e-5)
    assert client(through_transformers, "me/run", picture) == pytest.approx(expected, abs=1e-5)


def test_no_local_path_is_pushed(hub, client, converted, picture, tmp_path):
    config = shutil.copytree(converted, tmp_path / "student") / "config.json"
    config.write_text(config.read_text().replace('dino"', '/secret-client/dino"'))  # as 0.1.0 wrote it
    assert "secret-client" in config.read_text()
    client(lisa, "push", config.parent, "hf-hub:me/converted", "--public")
    repo = hub.repos["me/converted"]
    assert not repo.private and not any(b"secret-client" in content for content in repo.files.values())
    assert client(predicted, "hf-hub:me/converted", picture) == predicted(converted, picture)


def test_an_earlier_folder_goes_up_with_a_card_and_opens_in_transformers(hub, client, picture):
    client(lisa, "push", SAVED / "converted", "me/earlier")
    assert hub.repos["me/earlier"].files.keys() == FILES
    expected = predicted(SAVED / "converted", picture)
    assert client(through_transformers, "me/earlier", picture) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("repo", "flags", "message"),
    [
        (Repo(private=False), ["--overwrite"], "anybody can read it"),
        (Repo(), ["--public"], "is private"),
        (Repo({"config.json": b"{}"}), [], "Add --overwrite"),
        (Repo({"preprocessor_config.json": b"{}"}), ["--overwrite"], "another model's"),
    ],
)
def test_a_repository_is_not_changed_unasked(repo, flags, message, hub, client, run):
    hub.repos["me/taken"], before = repo, repo.commit
    assert message in client(refusal, "push", run, "me/taken", *flags)
    assert repo.commit == before


def test_a_readme_gives_way_only_to_the_users_own(hub, client, run, picture, tmp_path):
    save_model_folder(create("deit"), tmp_path)
    client(lisa, "push", tmp_path, "me/readme")
    files = hub.repos["me/readme"].files
    client(lisa, "push", run, "me/readme", "--overwrite")
    assert b"Top-1" in files["README.md"] and client(predicted, "hf-hub:me/readme", picture) == predicted(
        run, picture
    )

    files["README.md"] = edited = files["README.md"] + b"Edited on the Hub.\n"
    assert "is kept" in client(lisa, "push", tmp_path, "me/readme", "--overwrite").err
    assert files["README.md"] == edited

    (tmp_path / "README.md").write_bytes(own := (tmp_path / "README.md").read_bytes() + b"Mine.\n")
    assert "as you edited it" in client(lisa, "push", tmp_path, "me/readme", "--overwrite").err
    assert files["README.md"] == own
    hub.repos["me/readme"] = repo = Repo({"README.md": b"Made on the site."})
    assert "is kept" in client(lisa, "push", tmp_path, "me/readme").err
    assert repo.files.keys() == FILES and repo.files["README.md"] == b"Made on the site."


def test_a_refused_push_creates_nothing(hub, client, run, tmp_path):
    before, copy = set(hub.repos), shutil.copytree(run, tmp_path / "copy")
    assert "OWNER/pets" in client(refusal, "push", run, "pets")
    assert "cannot name a repository" in client(refusal, "push", run, "me/my pets")
    assert "may write there" in client(refusal, "push", run, "somebody/pets")
    assert "not logged in" in client(with_token, "", refusal, "push", run, "me/pets")
    assert "not a model folder" in client(refusal, "push", tmp_path, "me/pets")
    (copy / "README.md").write_text("é", "utf-16")
    assert "UTF-8" in client(refusal, "push", copy, "me/pets")
    (copy / "model.safetensors").write_bytes(b"cut short")
    assert "damaged" in client(refusal, "push", copy, "me/pets")
    assert set(hub.repos) == before


def test_the_manual_runs(client, run, data, picture, tmp_path):
    shutil.copytree(run, tmp_path / "runs/pets")
    shutil.copytree(data, tmp_path / "photos")
    shutil.copy(picture, tmp_path / "cat.jpg")
    for words in commands("docs/sharing.md"):
        client(within, tmp_path, lisa, *words, *["--epochs=1"] * (words[0] == "train"))
    expected = predicted(run, picture)
    assert client(within, tmp_path, the_manuals_guesses)[0]["label"] == max(expected, key=expected.get)


def table_of_a_backbone(weights):
    from lisa_models.mm import LiSABackbone

    init_cfg = {"type": "Pretrained", "model": weights}
    backbone = LiSABackbone("test_vit", out_indices=[0], linearize=True, init_cfg=init_cfg)
    backbone.init_weights()
    return backbone.model.pos_embed.tolist()


def test_a_saved_config_takes_a_vits_weights_from_the_hub(hub, client, tmp_path):
    vit = timm.create_model("test_vit")
    timm.models.save_for_hf(vit, tmp_path, safe_serialization=True)
    hub.repos["me/vit"] = Repo({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    for prefix in ("hf-hub:", "hf_hub:"):
        assert client(table_of_a_backbone, f"{prefix}me/vit") == vit.pos_embed.tolist()

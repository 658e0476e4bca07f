import json
import shutil
from contextlib import contextmanager

import pytest
import torch

from lisa_models.errors import InputError
from lisa_models.runtime import output_folder
from lisa_models.runtime.files import atomic_write
from lisa_models.training.recipe import Recipe
from lisa_models.training.run_folder import RunSettings, TrainingFolder
from tests.training.commands import TINY, files_of, refusal, weights


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError), atomic_write(tmp_path / "file") as file:
        file.write(b"half of the n")
        raise OSError("disk full")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_default_folders_are_numbered_and_the_latest_resumes(tmp_path):
    base = tmp_path / "demo"
    assert TrainingFolder.numbered(tmp_path / "none-yet", resume=True).path.name == "none-yet"
    for name in ("demo", "demo-2", "demo-3"):
        run = TrainingFolder.numbered(base, resume=False)
        assert run.path.name == name
        with run.claim(resume=False):
            run.save_settings(RunSettings(Recipe("data"), {}, {}, {}))
        assert TrainingFolder.numbered(base, resume=True).path == run.path


def test_runs_that_start_together_get_a_default_folder_each(tmp_path):
    first, second = (TrainingFolder.numbered(tmp_path / "demo", resume=False) for _ in range(2))
    with first.claim(resume=False), second.claim(resume=False):
        second.save_settings(RunSettings(Recipe("data"), {}, {}, {}))
        assert TrainingFolder.numbered(tmp_path / "demo", resume=True).path == second.path
    assert [path.name for path in tmp_path.iterdir()] == ["demo-2"]  # the other saved nothing


def test_a_folder_has_one_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(output_folder, "LOCK_WAIT_SECONDS", 0)
    first, second = TrainingFolder(tmp_path).claim(resume=True), TrainingFolder(tmp_path).claim(resume=True)
    with first, pytest.raises(InputError, match="another process"), second:
        pass


@pytest.mark.parametrize(
    "names", [["model.safetensors"], ["run.json", "model.safetensors"], ["checkpoint.pt"]]
)
def test_resume_never_starts_afresh_over_a_model(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    with (
        pytest.raises(InputError, match="Choose another --output"),
        TrainingFolder(tmp_path).claim(resume=True),
    ):
        pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"model": {}}, "not from lisa"),
        (
            {"format_version": 1, "model": TrainingFolder("an object that only open unpickling builds")},
            "not from lisa",
        ),
    ],
)
def test_foreign_checkpoints_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match=message):
        TrainingFolder(tmp_path).load_checkpoint()


@pytest.mark.parametrize("change", [{"recipe": {"data": "x", "epoch": 3}}, {"recipe": 3}, {"notes": "mine"}])
def test_edited_settings_get_a_message(trained, tmp_path, change):
    path = shutil.copytree(trained, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "run.json is damaged" in refusal("train", "--resume", "--output", path.parent)


@pytest.mark.parametrize("place", ["weights", "start", "end"])
def test_a_damaged_checkpoint_replaces_nothing(trained, tmp_path, place):
    run = shutil.copytree(trained, tmp_path / "run")
    content = bytearray((run / "checkpoint.pt").read_bytes())
    largest = max(weights(run).values(), key=torch.numel).numpy().tobytes()
    start = {"weights": content.index(largest), "start": 0, "end": len(content) - 4096}[place]
    content[start : start + 4096] = bytes(4096)
    (run / "checkpoint.pt").write_bytes(content)
    before = files_of(run)
    assert "checkpoint.pt is damaged" in refusal("train", "--resume", "--output", run)
    assert files_of(run) == before


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_checkpoint_that_cannot_be_written_gets_one_line(colours, tmp_path):
    with files_of_at_most(50_000):
        message = refusal("train", colours, *TINY, "--output", tmp_path)
    assert "File too large" in message and "checkpoint.pt" in message and "\n" not in message
    assert set(files_of(tmp_path)) == {"run.json"}

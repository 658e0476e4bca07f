"""`lisa features`: its files, and what a second run does to them."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from lisa_models import extract_features
from lisa_models.features.extractor import Extractor
from lisa_models.pictures.finding import find_images
from tests.convert.teachers import edit_config, save_transformers
from tests.features.support import by_transformers, close, files_in, noise, read, write_noise
from tests.manual import ROOT, commands, run_snippets
from tests.training.commands import lisa, refusal, run_lisa, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:.*no preprocessor_config")
NAMES = ["a.jpg", "a.png", "sub/a.png", "[red] é.PNG"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    return write_noise(tmp_path / "photos", *NAMES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def features(dino, photos, out):
    return ["features", dino, photos, "--output", out]


def endings(names, ending=".safetensors"):
    return {name + ending for name in names}


def test_each_picture_gets_its_own_file(features, dino, original, photos, out):
    assert "4 pictures" in lisa(*features).out
    assert set(files_in(out)) == endings(NAMES)
    for name in NAMES:
        tensors, record = read(out / f"{name}.safetensors")
        with Image.open(photos / name) as picture:
            close(tensors, by_transformers(original, picture))
        assert record.pop("picture") == name and len(record.pop("picture_sha256")) == 64
        assert record == extract_features(dino, photos / name)[1]


def test_several_arguments_are_mirrored_from_the_folder_that_holds_them(dino, tmp_path, out):
    write_noise(tmp_path, "x/day/1.png", "y/day/1.png", "y/2.png")
    lisa("features", dino, "x/day", tmp_path / "y/day/1.png", "y/day", "y/2.png", "--output", out)
    assert set(files_in(out)) == endings(["x/day/1.png", "y/day/1.png", "y/2.png"])


def test_a_rerun_does_only_what_is_missing(features, dino, photos, out, tmp_path):
    lisa(*features)
    before = files_in(out)
    (out / "a.png.safetensors").rename(out / ".a.png.safetensors.partial")  # as a kill leaves it
    os.utime(photos / "a.jpg", (0, 0))
    assert "1 picture to" in (result := lisa(*features).out) and "3 done before" in result
    after = files_in(out)
    assert after.pop("a.png.safetensors")[1] == before.pop("a.png.safetensors")[1] and after == before
    moved = [shutil.copytree(folder, tmp_path / f"moved-{folder.name}") for folder in (dino, photos)]
    assert "4 done before" in lisa("features", *moved, "--output", out, "--overwrite").out


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--dtype=fp16", "dtype fp32, not fp16"),
        ("--layers=0,-1", "layers"),
        ("--attention=softmax", "attention"),
        ("--tolerance=0.04", "attention_options"),
        ("--img-size=8x12", "img_size"),
        ("--scale=2", "scale"),
        ("--tile=8", "tile"),
        ("--pixel-range=0,4095", "pixel_range"),
        ("--precision=bf16", "precision"),
    ],
)
def test_other_settings_need_overwrite(flag, named, features, out):
    lisa(*features)
    before = files_in(out)
    assert named in refusal(*features, flag) and files_in(out) == before
    assert "4 pictures" in lisa(*features, flag, "--overwrite").out
    assert "4 done before" in lisa(*features, flag).out


@pytest.mark.parametrize("change", ["weights", "config"])
def test_a_changed_model_is_noticed(change, photos, out, tmp_path):
    model = save_transformers(tmp_path / "model", "Dinov2Model")
    lisa("features", "model", photos, "--output", out)
    if change == "weights":
        model.layernorm.bias.data += 1
        model.save_pretrained("model")
    else:
        edit_config(tmp_path / "model", num_attention_heads=4)
    assert "another version of model" in refusal("features", "model", photos, "--output", out)


def test_one_folder_never_holds_two_kinds_of_features(features, dino, out, tmp_path):
    lisa(*features)
    others = write_noise(tmp_path / "others", "new/b.png")
    arguments = ["features", dino, others, "--output", out]
    assert "would not replace it" in refusal(*arguments, "--dtype=fp16", "--overwrite")
    assert "1 picture" in lisa(*arguments).out


def test_files_of_format_1_are_skipped_unless_the_earlier_landmark_attention_made_them(tmp_path):
    """An earlier release wrote both folders. Never make them again."""
    teacher, saved = ROOT / "tests/convert/stopped-format-1/teacher", ROOT / "tests/features/format-1"
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    arguments = ["features", teacher, "photos", "--output"]
    write_noise(tmp_path / "photos", "b.png")
    summary = lisa(*arguments, "softmax", "--attention=softmax", "--components").out
    assert "1 picture to" in summary and "1 done before" in summary
    close(*(read(tmp_path / f"softmax/{name}.png.safetensors")[0] for name in "ab"))
    assert (tmp_path / "softmax/a.png-components.png").is_file()
    before = files_in(tmp_path / "landmark")
    assert "an earlier landmark attention" in refusal(*arguments, "landmark")
    assert files_in(tmp_path / "landmark") == before
    assert "2 pictures" in lisa(*arguments, "landmark", "--overwrite").out


def test_changed_pictures_and_foreign_files_are_named_and_kept(features, original, photos, out):
    lisa(*features, "--components")
    noise(12, 20, seed=9).save(photos / "a.png")
    damaged = out / "a.jpg.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    before, result = files_in(out), run_lisa(*features)
    assert result.status == 1 and files_in(out) == before
    assert "a.png.safetensors was made from another picture" in result.err
    assert "a.jpg.safetensors is damaged" in result.err
    assert "2 done before" in lisa(*features, "--overwrite").out
    close(read(out / "a.png.safetensors")[0], by_transformers(original, noise(12, 20, seed=9)))
    assert not (out / "a.png-components.png").exists() and (out / "sub/a.png-components.png").exists()


def test_files_that_fail_are_named_and_the_rest_are_written(features, photos, out):
    (photos / "0-text.jpg").write_text("no picture")
    (photos / "0-cut.png").write_bytes((photos / "a.png").read_bytes()[:200])
    (photos / "0-link.png").symlink_to("nowhere")
    long_name = "0" * 245 + ".png"
    shutil.copy(photos / "a.png", photos / long_name)
    result = run_lisa(*features)
    assert result.status == 1 and "4 left out" in result.out and set(files_in(out)) == endings(NAMES)
    assert all(name in result.err for name in ("0-text.jpg", "0-cut.png", "0-link.png", long_name))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_unicode(dino, tmp_path, out):
    write_noise(tmp_path / "old", os.fsdecode(b"caf\xe9.png"))
    arguments = ["features", dino, "old", "--output", out, "--components"]
    assert "1 picture" in lisa(*arguments).out and "1 done before" in lisa(*arguments).out
    assert read(out / r"caf\xe9.png.safetensors")[0]["patches"].shape == (3, 5, 32)


def test_a_picture_past_the_limit_is_refused_from_its_header(dino, out, monkeypatch):
    Image.new("1", (1500, 1500)).save("large.png")
    monkeypatch.delattr(Extractor, "read")
    result = run_lisa("features", dino, "large.png", "--output", out)
    assert result.status == 1 and "140,625 patches, and the limit is 131,072" in result.err
    assert "--tile 512" in result.err


@pytest.mark.parametrize("place", ["photos", "photos/out"])
def test_what_was_drawn_among_the_pictures_is_not_read(place, dino, photos, tmp_path):
    arguments = ["features", dino, photos, "--output", place, "--components"]
    lisa(*arguments)
    assert len(find_images(photos)) == 4
    (tmp_path / place / "a.png.safetensors").unlink()
    assert "1 picture to" in lisa(*arguments).out
    assert set(files_in(tmp_path / place)) - set(NAMES) == endings(NAMES) | endings(NAMES, "-components.png")


def test_components_lie_over_the_picture_and_can_be_drawn_later(dino, out):
    picture = Image.new("RGB", (42, 22), "blue")
    picture.paste("yellow", (8, 4, 20, 12))
    picture.save("box.png")
    arguments = ["features", dino, "box.png", "--output", out]
    lisa(*arguments)
    before = files_in(out)
    assert "1 done before" in lisa(*arguments, "--components").out and before.items() < files_in(out).items()
    patches = read(out / "box.png.safetensors")[0]["patches"]
    with Image.open(out / "box.png-components.png") as drawn:
        colours = np.asarray(drawn)
    cells = colours[::4, ::4]
    assert colours.shape == (22, 42, 3) and (colours == cells.repeat(4, 0).repeat(4, 1)[:22, :42]).all()
    centred = patches.flatten(0, 1) - patches.mean((0, 1))
    first = torch.linalg.svd(centred).U[:, 0]
    assert abs(np.corrcoef(cells[..., 0].ravel(), first.numpy())[0, 1]) > 0.99


def test_refusals_before_any_work(features, dino, photos, out, monkeypatch):
    assert "is a file" in refusal("features", dino, photos, "--output", photos / "a.png")
    assert "--layers takes" in refusal(*features, "--layers", "last")
    assert "--tile" in refusal(*features, "--img-size", "2000") and not out.exists()
    out.mkdir()
    monkeypatch.setattr("lisa_models.runtime.output_folder.LOCK_WAIT_SECONDS", 0)
    with FileLock(out / ".lock"):
        assert "another process" in refusal(*features)


def test_two_ranks_share_the_pictures_and_outlast_a_failure(features, dino, photos, out, tmp_path):
    (photos / "a.tif").write_text("no picture")  # the second process gets it
    result = torchrun("-m", "lisa_models", *features)
    assert result.returncode != 0 and result.stderr.count("cannot read") == 1, result.stderr
    assert result.stdout.count("Wrote") == 1 and "4 pictures" in result.stdout and "1 left" in result.stdout
    run_lisa("features", dino, photos, "--output", "alone")
    for name in endings(NAMES):
        close(read(out / name)[0], read(tmp_path / "alone" / name)[0])


@pytest.mark.slow
def test_a_killed_run_goes_on(dino, tmp_path, out):
    names = [f"{number}.png" for number in range(150)]
    arguments = ["features", dino, write_noise(tmp_path / "many", *names, size=(128, 128)), "--output", out]
    with subprocess.Popen([sys.executable, "-m", "lisa_models", *arguments]) as process:
        while process.poll() is None and not (out / "2.png.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = {name: file for name, file in files_in(out).items() if not name.startswith(".")}
    assert f"{len(kept)} done before" in lisa(*arguments).out
    assert set(files_in(out)) == endings(names) and kept.items() <= files_in(out).items()


def test_the_manual(tmp_path):
    page = ROOT / "docs/features.md"
    # A folder of the same name spares the download.
    save_transformers("facebook/dinov2-small", "Dinov2Model", patch_size=14, image_size=28)
    write_noise(tmp_path, "photos/field.jpg", "large.jpg", size=(150, 250))
    labels = np.ones((150, 250), np.uint8)
    labels[:, 110:] = 2
    (tmp_path / "masks").mkdir()
    Image.fromarray(labels).save("masks/field.png")
    Image.fromarray(np.uint8([[0, 0, 0], [200, 30, 30], [30, 30, 200]])[labels]).save("photos/field.jpg")
    for words in commands(page):
        lisa(*words)
    names = run_snippets(page)
    close(names["vector"], names["features"]["patches"][7, 14])
    assert (names["row"], names["column"]) == (7, 14) and (names["mask"] == labels).mean() > 0.98
    assert (tmp_path / "features/field.jpg-components.png").is_file()

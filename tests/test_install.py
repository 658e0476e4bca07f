"""Installing as a user would, and running the demo elsewhere. pip fetches setuptools for each build."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import transformers
from PIL import Image

from tests.manual import commands

CHECKOUT = Path(__file__).parents[1]
OVERRIDES = ("PYTHONPATH", "LISA_BACKEND", "CC", "CXX")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in OVERRIDES} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    """A repository of the checkout's files as they are now, without anything built."""
    folder = tmp_path / "source"
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).stdout
    for name in filter(None, listing.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy the checkout"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture
def scripts(tmp_path):
    """The `bin` of a new environment that borrows this one's torch and pip.

    A borrowed folder's own .pth files are not read, so an editable lisa-models stays out of sight.
    """
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def install(scripts, requirement, **variables):
    pip = [scripts / "python", "-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-cache-dir"]
    run(*pip, requirement, cwd=scripts, **variables)


def run_demo(scripts, folder, **variables):
    """One epoch of the installed demo. Returns what it said."""
    folder.mkdir()
    where = run(scripts / "python", "-c", "import lisa_models; print(lisa_models.__file__)", cwd=folder)
    assert Path(where.stdout.strip()).is_relative_to(scripts.parent)
    result = run(scripts / "lisa", "train", "--demo", "--epochs=1", "--device=cpu", cwd=folder, **variables)
    assert (folder / "runs/demo/predictions.png").is_file()
    return result.stderr


def draw_features(scripts, folder):
    """The first command of the manual's page, with a small model in a folder of the published one's name."""
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(folder / "facebook/dinov2-small")
    (folder / "photos").mkdir()
    Image.effect_noise((90, 60), 50).save(folder / "photos/field.jpg")
    run(scripts / "lisa", *commands("docs/features.md")[0], cwd=folder)
    return Image.open(folder / "features/field.jpg-components.png")


def test_a_wheel_runs_on_native(source, scripts, tmp_path):
    """The wheel is built from the source archive, as a release is, so the archive must be complete too."""
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    install(scripts, wheel)
    assert "Backend: native" in run_demo(scripts, tmp_path / "elsewhere")
    assert draw_features(scripts, tmp_path / "features").size == (90, 60)
    (configs,) = scripts.parent.glob("lib/python*/site-packages/lisa_models/configs")
    for kind in ("timm", "mmseg", "mmdet"):
        assert recipes_in(configs / kind) == recipes_in(CHECKOUT / f"{kind}_configs") != set()


@pytest.mark.slow
def test_a_git_url_runs_on_native(source, scripts, tmp_path):
    install(scripts, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert "Backend: native" in run_demo(scripts, tmp_path / "elsewhere")


@pytest.mark.slow
def test_without_a_compiler_it_runs_on_portable_and_says_so(source, scripts, tmp_path):
    install(scripts, source, PATH=str(scripts))
    shutil.rmtree(source)
    said = run_demo(scripts, tmp_path / "elsewhere", PATH=str(scripts))
    assert "Backend: portable" in said and "install a C++ compiler" in said


def recipes_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".yaml")}

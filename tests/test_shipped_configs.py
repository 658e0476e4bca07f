"""Where git makes no symbolic links, as on Windows, it writes each one as a text file."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
TOOLBOXES = ("timm", "mmseg", "mmdet")


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "lisa_models/configs").mkdir(parents=True)
    for toolbox in TOOLBOXES:
        (tmp_path / "lisa_models/configs" / toolbox).write_text(f"../../{toolbox}_configs")
        shutil.copytree(CHECKOUT / f"{toolbox}_configs", tmp_path / f"{toolbox}_configs")
    for name in (
        "setup.py",
        "setup.cfg",
        "README.md",
        "lisa_models/__init__.py",
        "lisa_models/shipped_configs.py",
    ):
        shutil.copy(CHECKOUT / name, tmp_path / name)
    return tmp_path


def configs_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".yaml")}


def assert_finds_all(package):
    config_folder = runpy.run_path(package / "shipped_configs.py")["config_folder"]
    for toolbox in TOOLBOXES:
        assert configs_in(config_folder(toolbox)) == configs_in(CHECKOUT / f"{toolbox}_configs") != set()


def test_a_clone_without_links_has_its_configs(clone):
    assert_finds_all(clone / "lisa_models")


def test_so_has_the_package_that_is_built_from_it(clone):
    subprocess.run([sys.executable, "setup.py", "-q", "build_py", "-d", "built"], cwd=clone, check=True)
    assert_finds_all(clone / "built/lisa_models")

"""Each broken stack is the real one with a fault laid over it, in a folder ahead of it on the import path."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lisa_models.cli.app import build_app
from lisa_models.mm_setup.diagnose import FORKS, STACK, Stack, inspect_stack


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def copy_of(package, overlay):
    source = Path(importlib.util.find_spec(package).origin).parent
    return shutil.copytree(source, overlay / package, ignore=shutil.ignore_patterns("*.so", ".mim", "csrc"))


def hide(module, overlay):
    (overlay / f"{module}.py").write_text(f"raise ModuleNotFoundError(\"No module named '{module}'\")")


def doctor():
    return CliRunner().invoke(build_app(), ["doctor"])


def test_doctor_prints_a_fix_for_mmcv_without_ops(overlay, monkeypatch):
    """tests/test_first_commands.py runs it, and `lisa mm install`, on the stack that works."""
    monkeypatch.setenv("LISA_BACKEND", "portable")
    copy_of("mmcv", overlay)
    result = doctor()
    assert result.exit_code == 1
    assert result.output.count("Problem:") == 1
    words = " ".join(result.output.split())
    assert "cpu portable (asked for by name)" in words and f"mmcv {STACK['mmcv']}" in words
    assert "no compiled ops, which mmseg and mmdet import\n    Fix: lisa mm install" in result.output


def foreign_ops(overlay):
    (copy_of("mmcv", overlay) / f"_ext{sysconfig.get_config_var('EXT_SUFFIX')}").write_bytes(bytes(4096))


def newer_mmcv(overlay):
    source = Path(importlib.util.find_spec("mmcv").origin).parent
    version = shutil.copytree(source, overlay / "mmcv") / "version.py"
    version.write_text(version.read_text().replace(STACK["mmcv"], "2.2.0"))


def no_training(overlay):
    source = copy_of("mmengine", overlay) / "utils/dl_utils/misc.py"
    source.write_text(source.read_text().replace("pkgutil.find_loader", "pkgutil.removed_since"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause", "fix"),
    [
        (foreign_ops, "do not run with this torch", "lisa mm install"),
        (newer_mmcv, "before 2.2", "lisa mm install"),
        (no_training, "`training` check failed", "lisa mm install"),
        (lambda overlay: hide("ftfy", overlay), "ftfy", "pip install ftfy regex"),
        (lambda overlay: hide("pkg_resources", overlay), "pkg_resources", 'pip install "setuptools'),
    ],
)
def test_a_spoilt_stack_gets_its_fix(spoil, cause, fix, overlay):
    spoil(overlay)
    problems = inspect_stack().problems()
    assert any(cause in problem.cause and problem.fix.startswith(fix) for problem in problems), problems


@pytest.mark.parametrize(
    ("error", "place", "cause", "fix"),
    [
        ("ImportError: libGL.so.1: cannot open shared object file", "cv2", "headless", "lisa mm install"),
        (
            "KeyError: 'Adafactor is already registered in optimizer'",
            "mmengine",
            "optimiser",
            "lisa mm install",
        ),
        ("ValueError: numpy.dtype size changed", "pycocotools", "NumPy", "pip install --upgrade pycocotools"),
        ("ModuleNotFoundError: No module named 'pkg_resources'", "mmengine", "setuptools", "pip install"),
        ("ModuleNotFoundError: No module named 'regex'", "mmseg", "regex", "pip install ftfy regex"),
        ("Python crashed", "", "Python crashed", "lisa mm install"),
    ],
)
def test_known_errors_are_explained(error, place, cause, fix):
    trace = f'File "/site-packages/{place}/__init__.py", line 1\n{error}'
    (problem,) = Stack(STACK, {"imports": {"error": error, "trace": trace}}).problems()
    assert cause in problem.cause
    assert problem.fix.startswith(fix)


def test_no_stack_at_all_is_told_from_half_of_one():
    outcomes = {"imports": {"error": "ModuleNotFoundError: No module named 'mmengine'", "trace": ""}}
    assert Stack({"setuptools": "84.0"}, outcomes).absent
    half = Stack({"mmcv-lite": "2.2.0"}, outcomes)
    assert not half.absent
    assert [problem.cause.split()[0] for problem in half.problems()] == ["mmcv-lite", *STACK]


def test_onedls_forks_are_not_blamed_for_standing_in():
    outcomes = {
        "bases": {"error": "ModuleNotFoundError: mmsegmentation is not installed, please", "trace": ""}
    }
    (problem,) = Stack(dict.fromkeys(FORKS, "1"), outcomes).problems()
    assert "cannot find the configs" in problem.cause

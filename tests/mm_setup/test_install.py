import importlib.metadata
import os
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from lisa_models.cli.app import build_app
from lisa_models.errors import InputError
from lisa_models.mm_setup.build import build_wheel, cuda_architectures, toolkit_obstacle, wheel_folder
from lisa_models.mm_setup.install import install
from lisa_models.mm_setup.pip import Pip


def lisa(*arguments):
    return CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False).output


def environment():
    return {
        (found.name, found.version, found.read_text("RECORD")) for found in importlib.metadata.distributions()
    }


def test_a_working_stack_is_left_alone(tmp_path):
    before = environment()
    assert "nothing was changed" in lisa("mm", "install", "--no-cuda", "--cache-dir", tmp_path / "cache")
    assert environment() == before
    assert not (tmp_path / "cache").exists()


def test_a_failed_build_changes_nothing_and_points_to_its_log(tmp_path, monkeypatch):
    (tmp_path / "mmcv.py").touch()  # hides the real one, so that a build is needed
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    before = environment()
    with pytest.raises(InputError, match=r"(?s)pip \w+` failed.*No matching distribution.*install\.log"):
        install(tmp_path / "cache", False, print)
    assert environment() == before
    assert [path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()] == ["install.log"]


def test_a_missing_compiler_is_named_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="no-such-compiler"):
        build_wheel(tmp_path, False, Pip(tmp_path / "log"), print)
    assert list(tmp_path.iterdir()) == []


def test_cuda_ops_are_refused_without_nvcc(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    with pytest.raises(InputError, match="cannot build mmcv's CUDA ops"):
        install(tmp_path, True, print)


def test_nvcc_without_the_headers_is_no_toolkit(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    for folder in ("bin", "include"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert "headers" in toolkit_obstacle()
    (tmp_path / "include/cuda_runtime_api.h").touch()
    assert toolkit_obstacle() is None


def test_cuda_ops_have_an_architecture_even_where_no_gpu_is_visible(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert cuda_architectures().endswith("+PTX")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert cuda_architectures() == "9.0"


def test_a_cached_wheel_is_not_shared_between_builds(tmp_path, monkeypatch):
    folders = {wheel_folder(tmp_path, cuda) for cuda in (False, True)}
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    assert len(folders | {wheel_folder(tmp_path, False)}) == 3


@pytest.mark.parametrize("toolbox", ["mmseg", "mmdet"])
def test_the_scripts_and_configs_are_found(toolbox):
    assert Path(lisa("mm", "tools", toolbox).strip(), "dist_train.sh").is_file()
    assert list(Path(lisa("mm", "configs", toolbox).strip()).glob("template_*.py"))

import importlib.metadata
import runpy
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from lisa_models.cli.app import build_app
from lisa_models.errors import InputError
from lisa_models.mm_setup import install as installer
from lisa_models.mm_setup.diagnose import STACK, Stack
from lisa_models.mm_setup.install import (
    Pip,
    build_variables,
    build_wheel,
    cuda_architectures,
    fetch_source,
    install,
    prepare_source,
    wheel_folder,
    why_no_cuda_ops,
)


def lisa(*arguments):
    return CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False).output


def environment():
    return {
        (found.name, found.version, found.read_text("RECORD")) for found in importlib.metadata.distributions()
    }


def test_a_failed_build_changes_nothing_and_points_to_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(installer, "inspect_stack", lambda: Stack({}, {}))  # so that a build is needed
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


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A slim CUDA 13 toolkit, with a torch of that release and none of its NVIDIA packages."""
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages")])
    monkeypatch.delenv("CPATH", raising=False)
    for folder in ("bin", "include"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho Cuda compilation tools, release 13.1, V13.1.80")
    (tmp_path / "bin/nvcc").chmod(0o755)
    (tmp_path / "include/cuda_runtime_api.h").touch()
    return tmp_path


def test_nvcc_without_the_headers_is_no_toolkit(toolkit):
    (toolkit / "include/cuda_runtime_api.h").unlink()
    assert "headers" in why_no_cuda_ops()


def test_library_headers_come_from_torchs_packages(toolkit):
    assert "cusparse.h is neither" in why_no_cuda_ops()
    shipped = toolkit / "site-packages/nvidia/cu13/include"
    shipped.mkdir(parents=True)
    for name in ("cusparse.h", "cublas_v2.h", "cusolverDn.h"):
        (shipped / name).touch()
    assert why_no_cuda_ops() is None
    assert build_variables(cuda=True)["CPATH"] == str(shipped)


def test_an_nvcc_of_another_release_leaves_the_cuda_ops_out(toolkit):
    nvcc, lines = toolkit / "bin/nvcc", []
    nvcc.write_text(nvcc.read_text().replace("13.1", "12.4"))
    assert not installer._choose_cuda(None, lines.append)
    assert "Leaving out" in lines[0] and "release 12.4, and torch was built with 13.0" in lines[0]


def test_cuda_ops_that_do_not_build_are_left_out_unless_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    cached, lines = wheel_folder(tmp_path, False) / f"mmcv-{STACK['mmcv']}-any.whl", []
    cached.parent.mkdir()
    cached.touch()
    assert installer._mmcv_wheel(tmp_path, True, False, Pip(tmp_path / "log"), lines.append) == cached
    assert "Leaving out" in lines[0]
    with pytest.raises(InputError, match="--no-cuda"):
        installer._mmcv_wheel(tmp_path, True, True, Pip(tmp_path / "log"), lines.append)


def test_the_source_arrives_on_old_and_new_pythons(tmp_path, monkeypatch):
    setup = "def get_version():\n    return locals()['__version__']\nget_version()"  # fails, as on 3.13
    (tmp_path / "setup.py").write_text(setup)
    name, work = f"mmcv-{STACK['mmcv']}", tmp_path / "work"
    with tarfile.open(tmp_path / f"{name}.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "setup.py", f"{name}/setup.py")
    extract = tarfile.TarFile.extractall
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extract(self, path))  # as in 3.11.2
    work.mkdir()
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    source = fetch_source(work, Pip(tmp_path / "log"), index)
    assert (source / "setup.py").read_text() == setup
    (source / "mmcv/ops/csrc/pytorch/cpu").mkdir(parents=True)
    prepare_source(source)
    assert runpy.run_path(source / "setup.py")["get_version"]() == STACK["mmcv"]


def test_missing_python_headers_are_named_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(InputError, match=r"python3\.\d+-dev"):
        build_wheel(tmp_path, False, Pip(tmp_path / "log"), print)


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

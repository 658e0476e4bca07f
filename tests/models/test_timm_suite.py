"""timm's own tests/test_models.py, from the source distribution of the installed release."""

import os
import subprocess
import sys
import tarfile
from xml.etree import ElementTree

import pytest
import timm

# In timm 1.0.32, which does not try `features_only`'s default wrapper on token models.
CASES = {"lisa_deit_tiny": 10, "lisa_pvt_tiny": 11, "lisa_swin_tiny": 11, "lisa_biformer_tiny": 11}

# The suite picks its models from two lists of its own, so ours are added to them.
ADDITIONS = {
    "FEAT_INTER_FILTERS = [": "'lisa_deit', 'lisa_pvt', 'lisa_swin', 'lisa_biformer',",
    "NON_STD_FILTERS = [": "'lisa_deit*', 'lisa_vit*',",
}
CONFTEST = """
import timm
import lisa_models

every_model = timm.list_models
timm.list_models = lambda *args, **kwargs: [name for name in every_model(*args, **kwargs) if name == {!r}]
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "timm"]
    subprocess.run([*pip, "--dest", folder, f"timm=={timm.__version__}"], check=True)
    with tarfile.open(next(folder.glob("timm-*.tar.gz"))) as archive:
        source = archive.extractfile(f"timm-{timm.__version__}/tests/test_models.py").read().decode()
    for start, ours in ADDITIONS.items():
        source = source.replace(f"\n{start}", f"\n{start}{ours}")
    return source


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_timms_own_suite(name, suite, tmp_path):
    (tmp_path / "test_models.py").write_text(suite, "utf-8")
    (tmp_path / "conftest.py").write_text(CONFTEST.format(name))
    # On GitHub Actions the suite leaves tests out.
    environment = {key: value for key, value in os.environ.items() if key != "GITHUB_ACTIONS"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", name, "--junitxml=report.xml"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    totals = ElementTree.parse(tmp_path / "report.xml").find("testsuite").attrib
    assert (int(totals["tests"]), int(totals["skipped"])) == (CASES[name], 0)

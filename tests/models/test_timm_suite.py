"""timm's own tests/test_models.py, from the source distribution of the installed release."""

import os
import subprocess
import sys
import tarfile
from xml.etree import ElementTree

import pytest
import timm

TINY = ("lisa_deit_tiny", "lisa_pvt_tiny", "lisa_swin_tiny", "lisa_biformer_tiny")
CASES = 4 * 11 - 1  # in timm 1.0.32, which does not try `features_only`'s default wrapper on token models

# The suite picks its models from two lists of its own, so ours are added to them.
ADDITIONS = {
    "FEAT_INTER_FILTERS = [": "'lisa_deit', 'lisa_pvt', 'lisa_swin', 'lisa_biformer',",
    "NON_STD_FILTERS = [": "'lisa_deit*', 'lisa_vit*',",
}
CONFTEST = f"""
import timm
import lisa_models

every_model = timm.list_models
timm.list_models = lambda *args, **kwargs: [name for name in every_model(*args, **kwargs) if name in {TINY}]
"""


@pytest.mark.slow
def test_timms_own_suite(tmp_path):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "timm"]
    subprocess.run([*pip, "--dest", tmp_path, f"timm=={timm.__version__}"], check=True)
    with tarfile.open(next(tmp_path.glob("timm-*.tar.gz"))) as archive:
        source = archive.extractfile(f"timm-{timm.__version__}/tests/test_models.py").read().decode()
    for start, ours in ADDITIONS.items():
        source = source.replace(f"\n{start}", f"\n{start}{ours}")
    (tmp_path / "test_models.py").write_text(source)
    (tmp_path / "conftest.py").write_text(CONFTEST)

    environment = {
        name: value for name, value in os.environ.items() if name != "GITHUB_ACTIONS"
    }  # it hides tests
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "lisa_", "--junitxml=report.xml"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    totals = ElementTree.parse(tmp_path / "report.xml").find("testsuite").attrib
    assert (int(totals["tests"]), int(totals["skipped"])) == (CASES, 0)

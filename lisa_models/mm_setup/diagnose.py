"""The OpenMMLab releases that the project is tested with, and telling a working stack from a broken one."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

STACK = {"mmengine": "0.10.7", "mmcv": "2.1.0", "mmsegmentation": "1.2.2", "mmdet": "3.3.0"}

# mmcv's setup.py, and mmengine's lookup of `mmseg::` bases, import pkg_resources.
# setuptools 82 removed it, and from 80.9 it prints a warning at each lookup.
SETUPTOOLS = "setuptools>=77.0.3,<80.9"

INSTALL = "lisa mm install"

FORKS = ("onedl-mmengine", "onedl-mmcv", "onedl-mmsegmentation", "onedl-mmdetection")
# Other distributions of the same import packages. pip lets them overwrite each other's files.
RIVALS = ("mmcv-lite", "mmcv-full", *FORKS)
OPENCV = (
    "opencv-python",
    "opencv-python-headless",
    "opencv-contrib-python",
    "opencv-contrib-python-headless",
)

_NUMPY_MISMATCH = r"numpy\.dtype size changed|_ARRAY_API not found|multiarray failed to import"


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str = INSTALL


@dataclass(frozen=True)
class Stack:
    versions: dict[str, str]  # of the relevant distributions that are installed
    outcomes: dict[str, dict[str, str]]  # of the steps in probe.py

    def passed(self, step: str) -> bool:
        return "value" in self.outcomes.get(step, {})

    @property
    def works(self) -> bool:
        return self.passed("bases") and all(map(self.passed, self.outcomes))

    @property
    def absent(self) -> bool:
        return not self.works and not self.versions.keys() & {*STACK, *RIVALS}

    @property
    def lacks_mmseg_alias(self) -> bool:
        """OneDL's mmengine looks for `mmseg::` bases under the name that its mmseg no longer has."""
        error = self.outcomes.get("bases", {}).get("error", "")
        return "onedl-mmsegmentation" in self.versions and "mmsegmentation is not installed" in error

    @property
    def has_cuda_ops(self) -> bool:
        return self.passed("ops") and self.outcomes["ops"]["value"] != "not available"

    def problems(self) -> list[Problem]:
        if self.works:
            return []
        found = (
            self._explain(step, **outcome) for step, outcome in self.outcomes.items() if "error" in outcome
        )
        return list(dict.fromkeys([*self._wrong_releases(), *filter(None, found)]))

    def _wrong_releases(self) -> Iterator[Problem]:
        if self.versions.keys() & {*STACK, *RIVALS} == set(FORKS):
            return
        for name in RIVALS:
            if name in self.versions:
                yield Problem(f"{name} {self.versions[name]} stands in for a release that the project needs")
        for name, wanted in STACK.items():
            if name not in self.versions:
                yield Problem(f"{name} is not installed")
            elif self.versions[name] != wanted:
                yield Problem(f"{name} is {self.versions[name]}, and the project is tested with {wanted}")

    def _explain(self, step: str, error: str, trace: str) -> Problem | None:
        if step == "bases" and self.lacks_mmseg_alias:
            return Problem("OneDL's mmengine cannot find the configs of OneDL's mmseg")
        if re.search("libGL|libgthread|libglib|libxcb", error):
            return Problem("OpenCV needs a desktop's libraries; its headless build does not")
        if re.search(_NUMPY_MISMATCH, trace):
            *_, package = None, *re.findall(r"[/\\](cv2|pycocotools|shapely|scipy|matplotlib)[/\\]", trace)
            if package == "cv2":
                return Problem("OpenCV was built for another NumPy")
            if package:
                return Problem(f"{package} was built for another NumPy", f"pip install --upgrade {package}")
        if "already registered in optimizer" in error:
            return Problem("this mmengine registers an optimiser under a name that torch now uses")
        if re.search(r"MMCV==\S+ is used but incompatible", error):
            return Problem("mmseg and mmdet refuse this mmcv; they need a release before 2.2")
        if missing := re.search(r"No module named '([\w.]+)'", error):
            return self._explain_missing(missing[1])
        if step == "ops":
            return Problem(f"mmcv's ops do not run with this torch or GPU ({error.splitlines()[0]})")
        return Problem(f"the `{step}` check failed ({error.splitlines()[0]})")

    def _explain_missing(self, module: str) -> Problem | None:
        if module in ("pkg_resources", "distutils"):
            return Problem(
                f"OpenMMLab imports {module}, which only an older setuptools supplies",
                f'pip install "{SETUPTOOLS}"',
            )
        if module in ("ftfy", "regex"):
            return Problem(f"mmseg imports {module} without declaring it", "pip install ftfy regex")
        if module == "mmcv._ext":
            present = self.versions.keys() & {"mmcv", "mmcv-lite"}
            return Problem("mmcv has no compiled ops, which mmseg and mmdet import") if present else None
        distribution = {"mmseg": "mmsegmentation"}.get(module, module)
        if distribution in STACK and distribution not in self.versions:
            return None  # already listed as not installed
        return Problem(f"the module {module} is missing")


def installed_versions(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def inspect_stack() -> Stack:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "outcomes.json")
        # -P keeps the script's folder off the import path.
        subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("probe.py"), results], capture_output=True
        )
        outcomes = json.loads(results.read_text())
    return Stack(installed_versions(*STACK, *RIVALS, *OPENCV, "setuptools"), outcomes)

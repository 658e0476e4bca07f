"""Running pip for this interpreter, with its output kept in a log."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lisa_models.errors import InputError


@dataclass(frozen=True)
class Pip:
    log: Path

    def __call__(
        self,
        *arguments: str | Path,
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        # Not `find_spec`: looking for pip that way turns off setuptools' distutils for this process.
        if not any(importlib.metadata.distributions(name="pip")):
            raise InputError(f"this environment has no pip. Add it with `{sys.executable} -m ensurepip`")
        command = [sys.executable, "-m", "pip", *map(str, arguments)]
        lines = []
        with (
            self.log.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
        ):
            assert process.stdout is not None
            print("$", *command, file=log)
            for line in process.stdout:
                log.write(line)
                lines.append(line.strip())
                if on_line:
                    on_line(line)
        if process.returncode:
            errors = [line for line in lines if "error:" in line.lower()] or lines[-3:]
            excerpt = "".join(f"\n  {line[:300]}" for line in errors[:3])
            raise InputError(f"`pip {arguments[0]}` failed:{excerpt}\n  The whole output is in {self.log}")

"""What is asked of an export, refused before a model is opened if it cannot be met."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lisa_models.errors import InputError

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
TOLERANCE = 1e-4
MIN_COSINE = 0.98


@dataclass(frozen=True)
class Request:
    output: Path
    tolerance: float = TOLERANCE
    fixed_size: bool = False
    int8_pictures: Sequence[Path] = ()  # with none, the file stays in fp32
    min_cosine: float = MIN_COSINE

    def __post_init__(self) -> None:
        if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
            raise InputError(f"exporting needs more packages. Run: pip install {' '.join(missing)}")
        if self.output.suffix != ".onnx":
            raise InputError(f"--output must name a file that ends in .onnx, not {self.output}")
        require_free(self.output)
        if not self.tolerance >= 0:
            raise InputError(f"--tolerance must be 0 or more, not {self.tolerance}")
        if not 0 <= self.min_cosine <= 1:
            raise InputError(f"--min-cosine must be from 0 to 1, not {self.min_cosine}")


def require_free(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists. Remove it, or choose another --output")

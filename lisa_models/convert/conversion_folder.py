"""What a conversion keeps in its output folder."""

from dataclasses import dataclass
from typing import Any

from lisa_models.convert.plan import Plan
from lisa_models.models.folder import CONFIG_FILE, WEIGHTS_FILE
from lisa_models.runtime.output_folder import RunFolder

REPORT_FILE, PICTURE_FILE = "report.txt", "features.png"


@dataclass(frozen=True)
class ConversionSettings:
    recipe: Plan
    images: str  # fingerprints; this one is empty until fitting begins
    teacher: str


class ConversionFolder(RunFolder[ConversionSettings]):
    command = "lisa linearize"
    settings_file = "conversion.json"
    result_files = (CONFIG_FILE, WEIGHTS_FILE, REPORT_FILE, PICTURE_FILE)

    def _parse_settings(self, content: dict[str, Any]) -> ConversionSettings:
        return ConversionSettings(Plan(**content.pop("recipe")), **content)

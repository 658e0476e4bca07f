"""Where the recipes for timm, mmsegmentation and mmdetection lie."""

from pathlib import Path


def config_folder(toolbox: str) -> Path:
    """The folder of the configs for `timm`, `mmseg` or `mmdet`."""
    package = Path(__file__).resolve().parent
    inside = package / "configs" / toolbox
    # A checkout has a link there, which is a text file where git makes no links, as on Windows.
    return inside.resolve() if inside.is_dir() else package.with_name(f"{toolbox}_configs")

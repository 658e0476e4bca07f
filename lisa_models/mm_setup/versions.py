"""The OpenMMLab releases that the project is tested with."""

STACK = {"mmengine": "0.10.7", "mmcv": "2.1.0", "mmsegmentation": "1.2.2", "mmdet": "3.3.0"}

# mmcv's setup.py, and mmengine's lookup of `mmseg::` bases, import pkg_resources.
# setuptools 82 removed it, and from 80.9 it prints a warning at each lookup.
SETUPTOOLS = "setuptools>=77.0.3,<80.9"

# What the four need besides OpenCV. mmsegmentation imports ftfy and regex without declaring them,
# as both toolboxes' analyze_logs.py does seaborn.
DEPENDENCIES = (
    *("addict", "ftfy", "matplotlib", "numpy", "packaging", "pillow", "prettytable", "pycocotools", "pyyaml"),
    *("regex", "rich", "scipy", "shapely", "six", "termcolor", "terminaltables", "tqdm", "yapf", SETUPTOOLS),
    "seaborn",
)

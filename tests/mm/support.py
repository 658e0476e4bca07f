"""Small datasets, shrunken configs and the upstream scripts, for the OpenMMLab tests."""

import contextlib
import io
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import timm
from PIL import Image, ImageDraw

from lisa_models.cli.commands.mm import Toolbox, tools_folder
from lisa_models.models.folder import save_model_folder
from lisa_models.shipped_configs import config_folder

SEG_CONFIGS, DET_CONFIGS = config_folder("mmseg"), config_folder("mmdet")
SEG_TEMPLATE = SEG_CONFIGS / "template_own-masks.py"
VIT_TEMPLATE = SEG_CONFIGS / "template_pretrained-vit.py"
DET_TEMPLATE = DET_CONFIGS / "template_own-coco.py"
VIT_DET_TEMPLATE = DET_CONFIGS / "template_pretrained-vit.py"
SPLITS = ("training", "validation")
SLIM = {"model.backbone.depths": (1, 1, 1, 1), "model.backbone.img_size": 64}
SLIM_HEADS = {
    "model.roi_head.bbox_head.fc_out_channels": 32,
    "model.rpn_head.feat_channels": 32,
    "model.test_cfg.rpn.max_per_img": 4,
}


def picture(index):
    """A dark 80x64 image with a bright square, and the square's corners."""
    x, y = 6 + 8 * index, 4 + 5 * index
    image = Image.new("RGB", (80, 64), (20, 20, 20))
    ImageDraw.Draw(image).rectangle((x, y, x + 31, y + 31), fill=(230, 230, 230))
    return image, (x, y, x + 32, y + 32)


def save_vit(folder, **options):
    """A small landmark ViT with patches of 8 pixels."""
    shape = {"embed_dim": 24, "depth": 2, "patch_size": 8, "img_size": 32, "attention": "landmark"}
    save_model_folder(timm.create_model("lisa_vit_tiny", **shape | options), folder)


def write_masks(root, background=0, foreground=1):
    for split in SPLITS:
        for kind in ("images", "annotations"):
            (root / kind / split).mkdir(parents=True)
        for index in range(4):
            image, (left, top, right, bottom) = picture(index)
            mask = np.full((64, 80), background, np.uint8)
            mask[top:bottom, left:right] = foreground
            # Each split has its own bytes, or else its pictures would be taken for copies.
            image.save(root / "images" / split / f"{index}.png", compress_level=SPLITS.index(split))
            Image.fromarray(mask).save(root / "annotations" / split / f"{index}.png")
    return root


def write_coco(root, edit=lambda content: None):
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
        content = {
            "images": [],
            "annotations": [],
            "categories": [{"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}],
        }
        for index in range(4):
            image, (left, top, right, bottom) = picture(index)
            image.save(root / split / f"{index}.jpg", comment=split)  # so that it is no copy
            content["images"].append({"id": index, "file_name": f"{index}.jpg", "width": 80, "height": 64})
            content["annotations"].append(
                {
                    "id": index + 1,
                    "image_id": index,
                    "category_id": (3, 7)[index % 2],
                    "bbox": [left, top, 32, 32],
                    "area": 1024,
                    "iscrowd": 0,
                    "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
                }
            )
        edit(content)
        (root / f"{split}.json").write_text(json.dumps(content))
    return root


def copy_template(template, folder, **settings):
    """Do as a user does: copy the file elsewhere and edit its first block."""
    text = template.read_text()
    for name, value in settings.items():
        line = f"{name} = {(str(value) if isinstance(value, Path) else value)!r}"
        text, count = re.subn(rf"^{name} = .*$", lambda _, line=line: line, text, count=1, flags=re.M)
        assert count == 1, name
    (folder / "mine.py").write_text(text)
    return folder / "mine.py"


def shrunk(source, folder, changes=None):
    """`source` with small images, few proposals, no workers and a log line per step."""
    from mmengine import Config

    config = Config.fromfile(source)
    for name in ("train", "val", "test"):
        loader = config[f"{name}_dataloader"]
        loader.update(num_workers=0, persistent_workers=False)
        _shrink_pipeline(loader.dataset.pipeline)
    config.merge_from_dict({"default_hooks.logger.interval": 1, "train_dataloader.batch_size": 2})
    if config.default_scope == "mmseg":
        _shrink_pipeline(config.test_pipeline)
        config.model.data_preprocessor.size = (64, 64)
    else:
        config.model.train_cfg.rcnn.sampler.num = 4
        config.merge_from_dict(SLIM_HEADS)
        if config.model.roi_head.mask_head:
            config.model.roi_head.mask_head.update(num_convs=1, conv_out_channels=32)
        config.model.test_cfg.rcnn.update(score_thr=0.0, max_per_img=3)
    config.merge_from_dict({"work_dir": str(folder / "run"), "randomness.seed": 0, **(changes or {})})
    config.dump(folder / "small.py")
    return folder / "small.py"


def _shrink_pipeline(steps):
    for step in steps:
        small = {"scale": (96, 64), "scales": [(96, 64)], "crop_size": (64, 64)}
        step.update({key: value for key, value in small.items() if key in step})
        if step["type"] == "RandomChoice":
            for branch in step["transforms"]:
                _shrink_pipeline(branch)


def run_tool(toolbox, script, *arguments, cwd):
    """Run an unedited upstream script and return what it printed."""
    path = tools_folder(Toolbox(toolbox)) / script
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PORT": str(port),
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = ["bash" if path.suffix == ".sh" else sys.executable, path, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def run_tool_here(toolbox, script, *arguments, cwd):
    """The same in this process, which spares the ten seconds that the toolboxes take to import."""
    path, output = tools_folder(Toolbox(toolbox)) / script, io.StringIO()
    time.sleep(1 - time.time() % 1)  # runs that start in one second would share a logger, and its output
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(output),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]),
    ):
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()


def train(toolbox, config, folder):
    """The run ends up in another folder, alone."""
    run_tool_here(toolbox, "train.py", config, cwd=folder)
    moved = shutil.copytree(folder / "run", folder / "moved")
    for checkpoint in (folder / "run").glob("*.pth"):  # mmengine's one visualizer goes on using the folder
        checkpoint.unlink()
    return moved


def logged(output, name):
    """Every value that a log gives for `name`."""
    return [float(value) for value in re.findall(rf"\s{re.escape(name)}: (-?[\d.]+|nan|inf)", output)]

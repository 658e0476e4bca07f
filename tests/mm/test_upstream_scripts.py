"""Whole runs through mmseg's and mmdet's own, unedited scripts."""

import functools
import math
import re

import numpy as np
import pytest
from mmdet.apis import DetInferencer
from mmseg.apis import MMSegInferencer, init_model
from PIL import Image

from tests.mm import support
from tests.mm.support import (
    DET_CONFIGS,
    DET_TEMPLATE,
    SEG_CONFIGS,
    SEG_TEMPLATE,
    SLIM,
    logged,
    run_tool,
    run_tool_here,
)

SCORES = {"mmseg": ["mIoU"], "mmdet": ["coco/bbox_mAP", "coco/segm_mAP"]}
LISA_SETTINGS = sorted(
    path
    for folder in (SEG_CONFIGS, DET_CONFIGS)
    for path in folder.glob("*_lisa-*.py")
    if not path.name.startswith("check")
)


def steps(toolbox, count):
    """The option that ends training after `count` saves, and the last checkpoint's name."""
    if toolbox == "mmseg":
        return f"train_cfg.max_iters={2 * count}", f"run/iter_{2 * count}.pth"
    return f"train_cfg.max_epochs={count}", f"run/epoch_{count}.pth"


def assert_trained_and_scored(toolbox, output):
    for name in ("loss", *SCORES[toolbox]):
        assert logged(output, name), name
        assert all(map(math.isfinite, logged(output, name))), name


def train_resume_test_and_draw(toolbox, config, image, folder):
    first = run_tool_here(toolbox, "train.py", config, "--cfg-options", steps(toolbox, 1)[0], cwd=folder)
    assert "starts from scratch" in first
    assert_trained_and_scored(toolbox, first)

    longer, checkpoint = steps(toolbox, 2)
    resumed = run_tool_here(toolbox, "train.py", config, "--resume", "--cfg-options", longer, cwd=folder)
    assert re.search(r"resumed epoch: \d, iter: 2", resumed)
    assert len(logged(resumed, "loss")) == 2
    assert_trained_and_scored(toolbox, resumed)

    tested = run_tool_here(toolbox, "test.py", config, checkpoint, cwd=folder)
    for name in SCORES[toolbox]:
        assert logged(tested, name) == logged(resumed, name)

    weights, drawn = str(folder / checkpoint), folder / "drawn"
    if toolbox == "mmseg":
        MMSegInferencer(str(config), weights, device="cpu")(str(image), out_dir=str(drawn))
    else:
        DetInferencer(str(config), weights, device="cpu")(str(image), out_dir=str(drawn), pred_score_thr=0)
    before, after = (np.asarray(Image.open(path), int) for path in (image, drawn / "vis" / image.name))
    assert before.shape == after.shape
    assert np.abs(before - after).max() > 50
    return tested


def own_data(toolbox, folder):
    if toolbox == "mmseg":
        template, root, image = SEG_TEMPLATE, support.write_masks(folder / "data"), "images/validation/0.png"
    else:
        template, root, image = DET_TEMPLATE, support.write_coco(folder / "data"), "val/0.jpg"
    config = support.copy_template(
        template, folder, data_root=root, size=64 if toolbox == "mmseg" else (96, 64)
    )
    return support.shrunk(config, folder, SLIM | {"visualizer.name": str(folder)}), root / image


def use_the_tools(toolbox, config, folder):
    checkpoint, tool = steps(toolbox, 2)[1], functools.partial(run_tool_here, toolbox, cwd=folder)
    tested = tool("test.py", config, checkpoint, "--tta", "--out", "found.pkl")
    assert len(logged(tested, SCORES[toolbox][-1])) == 1
    log = min(folder.glob("run/*/vis_data/scalars.json"))
    plot = [*(["plot_curve"] if toolbox == "mmdet" else []), log, "--keys", "loss", "--out", "loss.png"]
    tool("analysis_tools/analyze_logs.py", *plot)
    assert Image.open(folder / "loss.png").width > 100
    tool("analysis_tools/browse_dataset.py", config, "--output-dir", "browsed", "--not-show")
    assert len(list(folder.glob("browsed/*"))) == 4
    (folder / "confused").mkdir()
    run = run_tool if toolbox == "mmseg" else run_tool_here  # the repair is made when the plugin is imported
    run(toolbox, "analysis_tools/confusion_matrix.py", config, "found.pkl", "confused", cwd=folder)
    assert (folder / "confused/confusion_matrix.png").is_file()
    publisher = "misc" if toolbox == "mmseg" else "model_converters"
    tool(f"{publisher}/publish_model.py", checkpoint, "published.pth")  # by a plain `torch.load`
    assert any(folder.glob("published*.pth"))


def test_a_segmentor_on_own_masks(tmp_path):
    config, image = own_data("mmseg", tmp_path)
    tested = train_resume_test_and_draw("mmseg", config, image, tmp_path)
    for name in ("background", "foreground"):
        assert math.isfinite(float(re.search(rf"\| +{name} +\| +(\S+)", tested)[1]))
    model = init_model(config, str(tmp_path / "run/iter_4.pth"), device="cpu")
    assert list(model.dataset_meta["classes"]) == ["background", "foreground"]
    use_the_tools("mmseg", config, tmp_path)


def test_a_detector_on_own_annotations(tmp_path):
    config, image = own_data("mmdet", tmp_path)
    train_resume_test_and_draw("mmdet", config, image, tmp_path)
    use_the_tools("mmdet", config, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", LISA_SETTINGS, ids=lambda path: path.stem)
def test_a_paper_setting_on_real_data(path, benchmarks):
    toolbox = path.parent.name.removesuffix("_configs")
    if toolbox == "mmseg":
        changes, images = {}, "data/ade/ADEChallengeData2016/images/validation"
    else:
        counts = {"train": 4, "val": 2, "test": 2}
        changes = {f"{split}_dataloader.dataset.indices": count for split, count in counts.items()}
        changes["train_dataloader.batch_sampler"], images = None, "data/coco/val2017"
    config = support.shrunk(path, benchmarks, changes)
    train_resume_test_and_draw(toolbox, config, min((benchmarks / images).iterdir()), benchmarks)


@pytest.mark.parametrize("toolbox", [pytest.param("mmseg", marks=pytest.mark.slow), "mmdet"])
def test_two_cpu_ranks_train_and_evaluate(toolbox, tmp_path):
    config, _ = own_data(toolbox, tmp_path)
    # DDP finds an unused parameter only at the step after.
    length, checkpoint = steps(toolbox, 2 if toolbox == "mmseg" else 3)
    options = length, "model.backbone.frozen_stages=1", "train_cfg.val_interval=100"
    output = run_tool(toolbox, "dist_train.sh", config, 2, "--cfg-options", *options, cwd=tmp_path)
    assert "GPU number: 2" in output
    assert_trained_and_scored(toolbox, output)
    assert (tmp_path / checkpoint).is_file()


@pytest.mark.slow
def test_mmsegs_operation_counter_runs(tmp_path):
    config = SEG_CONFIGS / "fpn_softmax-pvt-t_8xb4-40k_ade20k-512x512.py"
    output = run_tool("mmseg", "analysis_tools/get_flops.py", config, "--shape", 512, 2048, cwd=tmp_path)
    assert "Flops: 0.158T" in output  # the paper's figure, of which 31 G is attention


@pytest.mark.slow
def test_semantic_fpn_learns_camvid(benchmarks):
    output = run_tool("mmseg", "train.py", SEG_CONFIGS / "check_fpn_lisa-pvt-t_camvid.py", cwd=benchmarks)
    assert logged(output, "mIoU")[-1] >= 35


@pytest.mark.slow
def test_mask_rcnn_overfits_four_images(benchmarks):
    config = DET_CONFIGS / "check_mask-rcnn_lisa-pvt-t_overfit.py"
    output = run_tool("mmdet", "train.py", config, cwd=benchmarks)
    assert logged(output, "coco/bbox_mAP_50")[-1] >= 0.5
    assert logged(output, "coco/segm_mAP_50")[-1] >= 0.5

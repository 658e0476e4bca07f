"""`lisa tables`, on folders that the toolchains' own code wrote."""

import json
import shutil

import pytest
import yaml
from mmengine import Config
from timm.utils import update_summary

from lisa_models.analysis.tables import paper_tables
from lisa_models.training.timm_scripts import RECIPES
from tests.mm import support
from tests.mm.support import DET_CONFIGS, SEG_CONFIGS, SLIM, logged, run_tool_here
from tests.training.commands import lisa, refusal

SEGMENTOR = SEG_CONFIGS / "fpn_lisa-pvt-t_8xb4-40k_ade20k-512x512.py"
DETECTOR = DET_CONFIGS / "mask-rcnn_lisa-pvt-t_fpn_1x_coco.py"


def report(*folders):
    """The runs in each row, by the row's recipe, and the other runs."""
    found = json.loads(lisa("tables", *folders, "--json").out)
    rows = [row for table in found["tables"].values() for row in table]
    return {row["recipe"]: row["runs"] for row in rows if row["runs"]}, found["other_runs"]


def timm_run(folder, scores, recipe="flatten_swin_tiny", **changes):
    """train.py's own files, without its days of training."""
    folder.mkdir()
    defaults = {"pretrained": False, "initial_checkpoint": "", "model_ema": False, "num_classes": None}
    defaults |= {"train_split": "train", "val_split": "validation", "data_dir": "/data/imagenet"}
    settings = defaults | yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text()) | changes
    (folder / "args.yaml").write_text(yaml.safe_dump(settings))
    for epoch, top1 in scores.items():  # a resumed run repeats the header
        update_summary(epoch, {"loss": 1.0}, {"loss": 1.0, "top1": top1}, folder / "summary.csv", 0.1, True)
    return folder


def test_without_runs_every_row_of_the_paper_is_printed_as_not_yet_run():
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lisa("tables").out.splitlines()]
    assert sum(line[-1:] == ["not yet run"] for line in lines) == 24 + 8 + 6 + 5
    assert ["upernet", "swin_tiny", "lisa", "45.03 / 56.4", "", "not yet run"] in lines


def test_a_classifier_stands_in_its_row_with_its_last_score(tmp_path):
    timm_run(tmp_path / "whole", {0: 5.0, 298: 81.5, 299: 81.25})
    stopped = timm_run(
        tmp_path / "a|b\nc", {0: 5.0, 1: 9.5}, model_kwargs={"attention": "flatten", "focus_power": 3}
    )
    with (stopped / "summary.csv").open("a") as summary:
        summary.write("2,1.0,1.0,1")  # killed in the middle of a line
    text = lisa("tables", tmp_path, tmp_path / "whole").out
    first, second = (
        [cell.strip() for cell in line.split(" | ")] for line in text.splitlines() if "/data/" in line
    )
    assert first[1:5] == ["swin_tiny", "flatten", "82.1", "9.5"] and second[3:5] == ["82.1", "81.25"]
    assert r"a\|b\nc, unfinished at epoch 2 of 300" in first[5] and "unfinished" not in second[5]
    assert text.endswith("1 of the paper's 43 rows have a finished run.\n")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"epochs": 10}, "epochs: 10, not 300"),
        ({"num_classes": 10}, "num_classes: 10, not 1000"),
        ({"val_split": "train"}, "val_split: 'train', not 'validation'"),
        ({"model_kwargs": {"truncation": 5}}, "model.truncation: 5, not 3"),
        ({"model": "resnet50"}, "the paper has no such row: classifier, resnet50"),
    ],
)
def test_another_experiment_fills_no_row(changes, reason, tmp_path):
    rows, (other,) = report(timm_run(tmp_path / "run", {299: 99.0}, "lisa_pvt_tiny", **changes))
    assert not rows and other["reasons"] == [reason] and other["scores"] == {"top-1": 99.0}


def test_what_is_no_run_is_named(tmp_path):
    assert "holds no run" in refusal("tables", tmp_path)
    (timm_run(tmp_path / "run", {}) / "args.yaml").write_text("[")
    assert "run cannot be read" in refusal("tables", tmp_path)


@pytest.fixture(scope="module", params=[SEGMENTOR, DETECTOR], ids=["mmseg", "mmdet"])
def trained(request, tmp_path_factory):
    """A shrunken run of a paper's config: that config, the run's folder and what it printed."""
    folder, recipe = tmp_path_factory.mktemp("tables"), request.param
    changes = SLIM | {"visualizer.name": str(folder)}
    if recipe == SEGMENTOR:
        dataset = {"data_root": str(support.write_masks(folder / "data", 1, 2)), "img_suffix": ".png"}
        changes |= {
            "train_cfg.max_iters": 2,
            "train_cfg.val_interval": 1,
            "model.decode_head.num_classes": 150,
        }
    else:
        dataset = {"data_root": str(support.write_coco(folder / "data")), "ann_file": "val.json"}
        dataset |= {"data_prefix": {"img": "val/"}, "metainfo": {"classes": ["cat", "dog"]}}
        changes |= {f"model.roi_head.{head}_head.num_classes": 2 for head in ("bbox", "mask")}
        changes |= {"train_cfg.max_epochs": 2, "val_evaluator.ann_file": str(folder / "data/val.json")}
    changes |= {f"{split}_dataloader.dataset": dataset for split in ("train", "val")}
    toolbox, config = recipe.parent.name.removesuffix("_configs"), support.shrunk(recipe, folder, changes)
    return recipe, folder / "run", run_tool_here(toolbox, "train.py", config, cwd=folder)


def test_a_short_dense_run_is_set_apart_with_its_logged_score(trained):
    recipe, run, output = trained
    rows, (other,) = report(run)
    assert not rows and (other["done"], other["total"], other["source"]) == (2, 2, "from scratch")
    if recipe == SEGMENTOR:
        assert other["scores"] == {name: logged(output, name)[-1] for name in ("mIoU", "mAcc")}
        assert {"batch: 2, not 32", "train_cfg.max_iters: 2, not 40000"} < set(other["reasons"])
    else:
        assert other["scores"]["mask AP50"] == pytest.approx(100 * logged(output, "coco/segm_mAP_50")[-1])
        assert {"batch: 2, not 16", "train_cfg.max_epochs: 2, not 12"} < set(other["reasons"])


def test_each_dense_recipe_leads_to_its_own_row(trained, tmp_path):
    """The logs are real, and the config beside them is that of a run on one large GPU."""
    recipe, run, _ = trained
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.pth"))
    (saved,) = tmp_path.glob("run/*/vis_data/config.py")
    recipes = [row.recipe for table in paper_tables().values() for row in table]
    for path in (path for path in recipes if path.parent == recipe.parent):
        config = Config.fromfile(path)
        config.train_dataloader.batch_size *= 8
        config.merge_from_dict({"model.backbone.init_cfg.checkpoint": "mine", "model.backbone.with_cp": True})
        config.dump(saved)
        rows, others = report(tmp_path)
        assert not others and list(rows) == [path.name] and rows[path.name][0]["source"] == "from mine"

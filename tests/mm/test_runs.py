"""A work directory after training: moved, without its backbone's source, and under `lisa predict`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine import Config, init_default_scope
from mmengine.runner import Runner
from mmseg.apis import MMSegInferencer, inference_model, init_model
from PIL import ExifTags, Image
from pycocotools.mask import decode

from lisa_models.errors import InputError
from lisa_models.mm import LiSABackbone, predicting
from lisa_models.mm.drawing import draw_objects
from lisa_models.mm.runs import load_run
from lisa_models.models.checkpoint import load_weights
from tests.manual import run_snippets, snippets
from tests.mm import support
from tests.mm.support import VIT_TEMPLATE, copy_template, logged, run_tool_here, save_vit, shrunk, train
from tests.training.commands import lisa, run_lisa

CLASSES = ["back[ground]", "fore\nground"]


@pytest.fixture(scope="module")
def segmentor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmentor")
    save_vit(folder / "vit")
    settings = {"data_root": support.write_masks(folder / "data"), "classes": CLASSES, "scale": 1.5}
    mine = copy_template(VIT_TEMPLATE, folder, model_name=folder / "vit", **settings)
    changes = {"train_cfg.max_iters": 30, "model.decode_head.channels": 8, "optim_wrapper.optimizer.lr": 0.05}
    run = train("mmseg", shrunk(mine, folder, changes), folder)
    shutil.rmtree(folder / "vit")
    return run


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    mine = copy_template(support.DET_TEMPLATE, folder, data_root=support.write_coco(folder / "data"))
    return train("mmdet", shrunk(mine, folder, {**support.SLIM, "train_cfg.max_epochs": 1}), folder)


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    support.picture(1)[0].resize((107, 75)).save("photos/a.png")
    return "photos/a.png"


def predicted(*arguments):
    return json.loads(lisa("predict", *arguments, "--json").out)


def edited(run, target, change):
    content = torch.load(run / "iter_30.pth", weights_only=False)
    change(content)
    torch.save(content, target)
    return target


def test_the_manuals_inferencers_draw(segmentor, detector, photo):
    for run, name, old, new in (
        (segmentor, "masks", "iter_30", "iter_20000"),
        (detector, "objects", "epoch_1", "epoch_12"),
    ):
        copy = Path(shutil.copytree(run, f"runs/{name}"))
        (copy / "small.py").rename(copy / f"{name}.py")
        (copy / f"{old}.pth").rename(copy / f"{new}.pth")
    Image.open(photo).save("photo.jpg")
    exec(snippets("docs/openmmlab.md")[0], {})
    assert Image.open("drawn/vis/photo.jpg").size == (107, 75)


def test_the_manual_takes_a_backbone_from_a_run(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/fpn").mkdir(parents=True)
    shutil.copy(detector / "epoch_1.pth", "runs/fpn/iter_40000.pth")
    model = timm.create_model("lisa_pvt_tiny", depths=(1, 1, 1, 1), img_size=64)
    run_snippets("docs/checkpoints.md", "py", model=model, load_weights=load_weights)
    torch.testing.assert_close(
        model.stages.state_dict(), load_run(detector).model.backbone.model.stages.state_dict()
    )


def test_upstreams_tools_need_only_the_run(segmentor, photo, tmp_path):
    run = shutil.copytree(segmentor, tmp_path / "copy")
    config = run / "small.py"
    tested = run_tool_here(
        "mmseg", "test.py", config, run / "iter_30.pth", "--work-dir", "test", cwd=tmp_path
    )
    assert logged(tested, "mIoU")[0] > 70
    MMSegInferencer(str(config), str(run / "iter_30.pth"), device="cpu")(photo, out_dir="drawn")
    assert (tmp_path / "drawn/vis/a.png").is_file()
    longer = "--resume", "--cfg-options", "train_cfg.max_iters=31"
    resumed = run_tool_here("mmseg", "train.py", config, "--work-dir", run, *longer, cwd=tmp_path)
    assert len(logged(resumed, "loss")) == 1 and (run / "iter_31.pth").is_file()


def test_a_new_run_from_the_saved_config_does_not_start_from_scratch_unnoticed(segmentor, tmp_path):
    with pytest.raises(InputError, match=r"vit is not a model folder"):
        run_tool_here("mmseg", "train.py", segmentor / "small.py", "--work-dir", "new", cwd=tmp_path)


def test_published_weights_are_fetched_again_only_to_start_training(tmp_path):
    name, options = "vit_tiny_patch16_224", {"embed_dim": 16, "depth": 2, "num_heads": 2}
    source = timm.create_model(name, **options)
    torch.save(source.state_dict(), tmp_path / "vit.pth")
    options["pretrained_cfg_overlay"] = {"file": str(tmp_path / "vit.pth"), "custom_load": False}
    first = LiSABackbone(name, pretrained=True, linearize=True, **options)
    assert first.model.pos_embed.equal(source.pos_embed)
    again = LiSABackbone(linearize=True, **first.standalone_settings())
    assert not again.model.pos_embed.equal(source.pos_embed)
    again.init_weights()
    torch.testing.assert_close(again.state_dict(), first.state_dict())


def test_a_mask_is_mmsegs_own(segmentor, photo):
    model = init_model(segmentor / "small.py", str(segmentor / "iter_30.pth"), device="cpu")
    wanted = inference_model(model, photo).pred_sem_seg.data[0].numpy()
    assert 0.1 < wanted.mean() < 0.4
    (record,) = predicted(segmentor, photo, "--output", "out")
    assert np.array_equal(Image.open(record["mask"]), wanted)
    shares = {row["class"]: row["share"] for row in record["classes"]}
    assert shares == pytest.approx({CLASSES[0]: 1 - wanted.mean(), CLASSES[1]: wanted.mean()})
    drawn = np.asarray(Image.open("out/a.png-drawn.jpg"), float)[:75]
    tinted = (
        np.asarray(Image.open(photo), float) + np.asarray(Image.open(record["mask"]).convert("RGB"))
    ) / 2
    assert np.abs(drawn - tinted).mean() < 5


@pytest.mark.parametrize("at_once", [2, 100])
def test_boxes_and_masks_are_mmdets_own(at_once, detector, photo, monkeypatch):
    monkeypatch.setattr(predicting, "MASK_PIXELS", at_once * 107 * 75)
    model = init_detector(str(detector / "small.py"), str(detector / "epoch_1.pth"), device="cpu")
    init_default_scope("mmdet")
    wanted = inference_detector(model, photo).pred_instances
    (record,) = predicted(detector, photo, "--output", "out", "--min-score", 0)
    objects = record["objects"]
    assert [one["class"] for one in objects] == [("cat", "dog")[label] for label in wanted.labels] != []
    torch.testing.assert_close(torch.tensor([one["box"] for one in objects]), wanted.bboxes)
    assert np.array_equal([decode(one["mask"]) for one in objects], wanted.masks)
    assert np.abs(np.asarray(Image.open(record["drawn"]), int) - Image.open(photo)).max() > 50
    assert "nothing scores 100%" in lisa("predict", detector, photo, "--min-score", 1).out


def test_a_list_that_is_cut_short_says_so_and_can_be_lengthened(detector, photo):
    """The run has room for 3 objects, from 4 proposals of 2 classes."""
    command = "predict", detector, photo, "--json", "--min-score"
    assert "limit of 3 and may hold more" in lisa(*command, 0).err
    assert "limit" not in lisa(*command, 1).err
    assert len(json.loads(lisa(*command, 0, "--max-objects", 9).out)[0]["objects"]) == 9


def test_the_runs_limit_on_objects_grows_for_each_picture_that_reaches_it(detector, photo, monkeypatch):
    monkeypatch.setattr(predicting, "MOST_OBJECTS", 14)
    (wanted,) = predicted(detector, photo, "--min-score=1e-6", "--max-objects=14")
    (found,) = predicted(detector, photo, "--min-score=1e-6")
    assert len(found["objects"]) == 14 and found == wanted


def test_a_mask_is_drawn_on_its_own_pixels_even_if_it_has_none():
    masks = torch.zeros(2, 60, 90, dtype=torch.bool)
    masks[0, 40:50, 55:75] = True
    masks[0, 40:44, 55:60] = False
    cat = {"class": "cat", "label": 0, "score": 1, "box": [0, 0, 1, 1]}
    objects = [cat | {"mask": mask} for mask in predicting._run_lengths(masks)]
    drawn = np.asarray(draw_objects(Image.new("RGB", (90, 60), "white"), objects, [(200, 0, 0)]))
    assert np.array_equal((drawn < 255).any(-1)[20:], masks[0, 20:])  # the tags lie above


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_leaves_boxes_in_place(precision, detector, photo):
    """It is a GPU's default."""
    (exact,), (half,) = (
        predicted(detector, photo, "--min-score=0", "--max-objects=50", f"--precision={name}")
        for name in ("fp32", precision)
    )
    boxes = [torch.tensor([one["box"] for one in record["objects"]]) for record in (exact, half)]
    assert 0 < (boxes[0][:, None] - boxes[1]).norm(dim=-1).amin(1).median() < 0.5


def test_a_detectors_drawing_does_not_keep_a_segmentors_mask(segmentor, detector, photo, tmp_path):
    lisa("predict", segmentor, photo, "--output", "out")
    lisa("predict", detector, photo, "--output", "out", "--overwrite")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.png-drawn.jpg"]


def test_results_are_not_taken_for_pictures(segmentor, photo):
    lisa("predict", segmentor, "photos", "--output", "photos/out")
    for name in ("hand-drawn.jpg", "hand-mask.png"):
        Image.open(photo).save(f"photos/{name}")
    found = [record["path"] for record in predicted(segmentor, "photos")]
    assert found == [photo, "photos/hand-drawn.jpg", "photos/hand-mask.png"]


def test_a_run_that_names_a_folder_needs_it_until_it_trains_on(segmentor, photo, tmp_path):
    """As the first release saved them."""
    run = shutil.copytree(segmentor, tmp_path / "old")
    config = Config.fromfile(run / "small.py")
    backbone = {"type": "LiSABackbone", "model_name": "local-dir:vit", "out_indices": [-1], "out_norm": True}
    config.model.backbone = backbone | {"window": 24}
    config.dump(run / "small.py")
    edited(run, run / "iter_30.pth", lambda content: content["meta"].update(cfg=config.pretty_text))
    assert "from vit, which is not here" in run_lisa("predict", run, photo).status
    save_vit("vit")
    assert predicted(run, photo) == predicted(segmentor, photo)
    longer = "--resume", "--cfg-options", "train_cfg.max_iters=31"
    run_tool_here("mmseg", "train.py", run / "small.py", "--work-dir", run, *longer, cwd=tmp_path)
    shutil.rmtree("vit")
    assert "iter_31.pth" in lisa("predict", run, photo).err


def test_the_first_landmark_attentions_options_are_refused_unless_a_run_was_saved_with_them(
    segmentor, photo, tmp_path
):
    run = shutil.copytree(segmentor, tmp_path / "old")
    config = Config.fromfile(run / "small.py")
    config.model.backbone.update(window=24, landmarks=256)
    config.dump(run / "small.py")
    refused = "no longer takes landmarks or window.*tolerance"
    with pytest.raises(InputError, match=refused):
        run_tool_here("mmseg", "train.py", run / "small.py", "--work-dir", "new", cwd=tmp_path)
    with pytest.raises(InputError, match=refused):
        run_tool_here(
            "mmseg", "test.py", run / "small.py", run / "iter_30.pth", "--work-dir", "new", cwd=tmp_path
        )

    edited(run, run / "iter_30.pth", lambda content: content["meta"].update(cfg=config.pretty_text))
    assert predicted(run, photo) == predicted(segmentor, photo)
    longer = "--resume", "--cfg-options", "train_cfg.max_iters=31"
    run_tool_here("mmseg", "train.py", run / "small.py", "--work-dir", run, *longer, cwd=tmp_path)
    assert (run / "iter_31.pth").is_file()


def test_a_folder_is_mirrored_and_nothing_is_replaced_unasked(segmentor, photo, tmp_path):
    (tmp_path / "photos/more").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(photo).transpose(Image.Transpose.ROTATE_90).convert("LA").save("photos/more/a.png", exif=exif)
    (tmp_path / "photos/broken.jpg").write_text("no picture")
    command = "predict", segmentor, "photos", "--output", "photos/out"
    first = run_lisa(*command)
    assert "broken.jpg" in first.err and len(first.out.splitlines()) == 2
    masks = [np.asarray(Image.open(f"photos/out/{name}-mask.png")) for name in ("a.png", "more/a.png")]
    assert np.array_equal(*masks)
    (tmp_path / "photos/broken.jpg").unlink()
    assert "--overwrite" in run_lisa(*command).status
    assert lisa(*command, "--overwrite").out == first.out


def test_the_size_can_be_chosen_and_has_a_limit(segmentor, photo, monkeypatch):
    monkeypatch.setattr(predicting, "MAX_PIXELS", 112 * 160)  # the run enlarges 75x107 to 113x161
    assert "smaller --img-size" in run_lisa("predict", segmentor, photo).err
    (record,) = predicted(segmentor, photo, "--img-size", "112x160", "--output", "out")
    assert Image.open(record["mask"]).size == (107, 75)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["state_dict"].pop("decode_head.conv_seg.bias"), "do not fit its config"),
        (lambda content: content.pop("meta"), "holds no config"),
        (lambda content: content["meta"].update(cfg="model = open('ran', 'w')"), "more than plain values"),
        (lambda content: content["meta"].update(cfg="model = dict(type='io.open')"), "registered types"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_is_refused(change, message, segmentor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load_run(edited(segmentor, tmp_path / "edited.pth", change))
    assert not (tmp_path / "ran").exists()


def test_a_diverged_run_gives_no_mask(segmentor, photo, tmp_path):
    def diverge(content):
        content["state_dict"]["decode_head.conv_seg.bias"][1] = torch.nan

    failed = run_lisa("predict", edited(segmentor, tmp_path / "nan.pth", diverge), photo)
    assert "not finite" in failed.err


def test_the_config_that_is_read_is_the_one_that_was_saved(segmentor):
    read, saved = load_run(segmentor).config, Config.fromfile(segmentor / "small.py")
    assert (read.model, read.test_dataloader) == (saved.model, saved.test_dataloader)


def with_data_of(run, folder, change):
    """The run's config, on a copy of its data that `change` has edited."""
    config = Config.fromfile(run / "small.py")
    root = shutil.copytree(config.test_dataloader.dataset.data_root, folder / "data")
    change(root)
    for split in ("train", "val", "test"):
        config[f"{split}_dataloader"].dataset.data_root = str(root)
    config.merge_from_dict({"work_dir": str(folder / "run"), "visualizer.name": str(folder)})
    config.dump(folder / "changed.py")
    return folder / "changed.py"


def test_copies_of_training_pictures_are_left_out_of_a_segmentors_score(segmentor, tmp_path):
    def add_a_mislabelled_copy(root):
        shutil.copy(root / "images/training/1.png", root / "images/validation/copy.png")
        Image.new("L", (80, 64), 1).save(root / "annotations/validation/copy.png")
        shutil.rmtree(root / "images/training")  # the checkpoint knows them

    def score(config, *options):
        return run_tool_here("mmseg", "test.py", config, segmentor / "iter_30.pth", *options, cwd=tmp_path)

    config = with_data_of(segmentor, tmp_path, add_a_mislabelled_copy)
    clean, output = logged(score(segmentor / "small.py", "--work-dir", "clean"), "mIoU"), score(config)
    assert logged(output, "mIoU") == clean and "1 of the 5 pictures" in output
    assert logged(score(config, "--cfg-options", "custom_hooks.0.include_trained=True"), "mIoU") < clean


def test_a_score_on_training_pictures_alone_is_named_so(segmentor, tmp_path):
    def validate_on_training(root):
        shutil.copytree(root / "images/training", root / "images/validation", dirs_exist_ok=True)

    config = with_data_of(segmentor, tmp_path, validate_on_training)
    options = "--cfg-options", "train_cfg.max_iters=1", "model.backbone.init_cfg=None"
    output = run_tool_here("mmseg", "train.py", config, *options, cwd=tmp_path)
    assert logged(output, "trained_on/mIoU") and not logged(output, "mIoU")


def test_copies_of_training_pictures_are_left_out_of_a_detectors_score(detector, tmp_path):
    path = with_data_of(detector, tmp_path, lambda root: shutil.copy(root / "train/1.jpg", root / "val"))
    runner = Runner.from_cfg(Config.fromfile(path))
    runner.call_hook("before_train")
    for index in range(4):  # only the copy is found
        box = torch.tensor([support.picture(index)[1]]) * (1.0 if index == 1 else 0.1)
        found = {"bboxes": box, "labels": torch.tensor([index % 2]), "scores": torch.ones(1)}
        found["masks"] = torch.zeros(1, 64, 80, dtype=torch.bool)
        runner.val_evaluator.process([{"img_id": index, "ori_shape": (64, 80), "pred_instances": found}])
    assert runner.val_evaluator.evaluate(4)["coco/bbox_mAP"] == 0


def test_pictures_of_one_base_name_get_files_of_their_own(segmentor, tmp_path):
    def share_a_name(root):
        for path in list(root.glob("*/validation/*.png")):
            (path.parent / f"site{path.stem}").mkdir()
            path.rename(path.parent / f"site{path.stem}/a.png")

    config, options = with_data_of(segmentor, tmp_path, share_a_name), ("--out", "out", "--show-dir", "shown")
    run_tool_here("mmseg", "test.py", config, segmentor / "iter_30.pth", *options, cwd=tmp_path)
    for index in range(4):
        true = np.asarray(Image.open(tmp_path / f"data/annotations/validation/site{index}/a.png"))
        assert (np.asarray(Image.open(tmp_path / f"out/site{index}--a.png")) == true).mean() > 0.85
    assert len(list(tmp_path.glob("shown/**/*.png"))) == 4


def test_tta_takes_a_saved_config_that_has_no_pipeline_for_it(segmentor, tmp_path):
    config = Config.fromfile(segmentor / "small.py")
    config.pop("tta_pipeline")
    config.dump(tmp_path / "old.py")
    options = segmentor / "iter_30.pth", "--tta", "--work-dir", "test"
    assert logged(run_tool_here("mmseg", "test.py", "old.py", *options, cwd=tmp_path), "mIoU")[0] > 70

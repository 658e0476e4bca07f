import json
import shutil

import pytest
import timm
import torch

from lisa_models.training import loading, loop
from tests.training.commands import TINY, TINY_LAYOUT, assert_same_run, lisa, metrics, refusal, weights
from tests.training.folders import CLASSES, write_classes, write_splits


def test_a_run_learns_and_ends_as_a_timm_model(trained):
    history = metrics(trained)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert history[-1]["val_top1"] == 100 and history[-1]["train_loss"] < 0.7 * history[0]["train_loss"]
    model = timm.create_model(f"local-dir:{trained}", pretrained=True)
    assert model.pretrained_cfg["label_names"] == list(CLASSES)
    assert tuple(model.pretrained_cfg["input_size"]) == (3, 16, 16)
    torch.testing.assert_close(dict(model.state_dict()), weights(trained), rtol=0, atol=0)


def test_neither_workers_nor_the_cache_change_the_result(colours, tmp_path, monkeypatch):
    lisa("train", colours, *TINY, "--augment", "strong", "--output", tmp_path / "plain")
    monkeypatch.setattr(loading, "CACHE_BYTES", 5000)
    lisa("train", colours, *TINY, "--augment", "strong", "--output", tmp_path / "other", "--workers", 1)
    assert_same_run(tmp_path / "plain", tmp_path / "other")


@pytest.mark.parametrize("option", ["--seed=1", "--no-flip", "--augment=none", "--weight-decay=0"])
def test_each_option_takes_effect(colours, trained, tmp_path, option):
    lisa("train", colours, *TINY, option, "--output", tmp_path)
    assert not torch.equal(weights(tmp_path)["head.weight"], weights(trained)["head.weight"])
    assert metrics(tmp_path)[-1]["val_top1"] == 100


def test_every_precision_learns_and_auto_suits_the_cpu(colours, trained, tmp_path):
    heads = {}
    for precision in ("fp32", "bf16", "fp16"):
        lisa("train", colours, *TINY, "--precision", precision, "--output", tmp_path / precision)
        assert metrics(tmp_path / precision)[-1]["val_top1"] == 100
        heads[precision] = weights(tmp_path / precision)["head.weight"]
    like_auto = [name for name, head in heads.items() if torch.equal(head, weights(trained)["head.weight"])]
    assert like_auto == ["bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"]


def test_model_options_are_parsed_and_saved(colours, tmp_path):
    pairs = ["use_key_pos=false", "truncation=inf", "hop_weighting=geometric", "in_chans=1", "num_heads=1,2"]
    said = lisa(
        "train", colours, *TINY, *(f"--model-kwargs={pair}" for pair in pairs), "--output", tmp_path
    ).err
    saved = json.loads((tmp_path / "config.json").read_text())["model_args"]
    assert [saved[pair.split("=")[0]] for pair in pairs] == [False, "inf", "geometric", 1, [1, 2]]
    assert "Backend: portable" in said
    assert json.loads(lisa("eval", tmp_path, colours, "--json").out)["images"] == 9


def test_a_tiny_dataset_in_the_working_folder_trains_twice(tmp_path, monkeypatch):
    data = write_classes(tmp_path / "$a_[b]^$", 2, ["[red]", "$x^$ :smile:"])
    monkeypatch.chdir(data)
    for _ in range(2):
        assert "2 images are held out" in lisa("train", ".", *TINY, "--epochs", 1).err
    assert_same_run(data / "runs" / data.name, data / "runs" / f"{data.name}-2")


@pytest.mark.parametrize(
    ("classes", "keeps_head"), [(CLASSES, True), (("blue", "green", "grey"), False), (("grey", "red"), False)]
)
def test_init_keeps_the_body_and_only_a_head_for_the_same_classes(trained, tmp_path, classes, keeps_head):
    data, run = write_splits(tmp_path / "data", classes), tmp_path / "run"
    lisa("train", data, "--init", trained, "--img-size", 32, "--epochs", 1, "--lr", 1e-9, "--output", run)
    before, after = weights(trained), weights(run)
    body = "stages.1.blocks.0.attn.qkv.weight"
    torch.testing.assert_close(after[body], before[body])
    assert after["stages.0.blocks.0.attn.key_pos"].shape[:2] == (8, 8)
    assert len(after["head.weight"]) == len(classes)
    assert torch.allclose(after["head.weight"][:2], before["head.weight"][:2], atol=1e-6) == keeps_head


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("local_window=5", "alpha=1", {"alpha": 1, "local_window": 5}),
        ("local_window=5", "attention=lisa", {"local_window": 5}),
        ("focus_power=2", "attention=flatten", {"attention": "flatten", "focus_power": 2}),
        ("use_key_pos=true", "attention=softmax", {"attention": "softmax", "linear_stages": None}),
        ("attention=softmax", "attention=lisa", {"linear_stages": [0, 1], "class_token": False}),
        ("truncation=5", "truncation=none", {"truncation": 3}),
        ("attention=flatten", "attention=lisa", {"attention": "lisa", "truncation": 3}),
        ("attention=flatten", "dwc_kernel_size=3", {"attention": "flatten", "dwc_kernel_size": 3}),
    ],
)
def test_init_changes_the_option_given_and_keeps_the_others(colours, tmp_path, first, then, expected):
    start, run = tmp_path / "start", tmp_path / "run"
    lisa("train", colours, *TINY, "--epochs", 1, "--model-kwargs", first, "--output", start)
    lisa("train", colours, "--init", start, "--epochs", 1, "--model-kwargs", then, "--output", run)
    saved = json.loads((run / "config.json").read_text())["model_args"]
    assert saved.items() >= (expected | TINY_LAYOUT | {"img_size": [16, 16]}).items()


def test_init_takes_a_file_of_weights_for_a_named_model(colours, trained, tmp_path):
    file = trained / "model.safetensors"
    assert "also give --model" in refusal("train", colours, "--init", file, "--output", tmp_path)
    lisa("train", colours, *TINY, "--init", file, "--epochs", 1, "--lr", 1e-9, "--output", tmp_path)
    torch.testing.assert_close(weights(tmp_path)["norm.weight"], weights(trained)["norm.weight"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "lisa_pvt_tny"], "Did you mean lisa_pvt_tiny?"),
        (["--model-kwargs", "trunction=2"], "trunction"),
        (["--model-kwargs", "truncation=0"], "truncation"),
        (["--model-kwargs", "truncation"], "KEY=VALUE"),
        (["--model-kwargs", "num_classes=4"], "class folders decide"),
        (["--model-kwargs", "pretrained_cfg=x"], "use --init"),
        (["--model-kwargs", f"embed_dims={2**53},32", "--model-kwargs", "num_heads=1,1"], "out of memory"),
        (["--model-kwargs", "global_pool="], "one score per class"),
        (["--model-kwargs", "in_chans=4"], "4 channels"),
        (["--img-size", "2"], "img_size"),
        (["--model", "lisa_biformer_tiny", "--batch-size", "1"], "Raise --batch-size to 2"),
        (["--lr", "nan"], "--lr is nan"),
        (["--val-share", "1"], "--val-share"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--init", "absent"], "absent"),
        (["--demo"], "its own images"),
    ],
)
def test_bad_options_get_a_message_and_leave_no_folder(colours, tmp_path, arguments, message):
    assert message in refusal("train", colours, *TINY, *arguments, "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_missing_data_gets_a_message(tmp_path):
    assert "does not exist" in refusal("train", tmp_path / "absent", "--output", tmp_path / "run")
    assert "--demo" in refusal("train")
    assert "no run to resume" in refusal("train", "--resume", "--output", tmp_path / "run")


def test_another_run_is_left_alone(colours, trained):
    before = {path: path.read_bytes() for path in trained.iterdir()}
    assert "holds another run" in refusal("train", colours, *TINY, "--output", trained)
    assert {path: path.read_bytes() for path in trained.iterdir()} == before


@pytest.mark.parametrize("output", ["train/red", "."])
def test_a_folder_of_the_images_cannot_be_the_output(tmp_path, output):
    write_splits(tmp_path)
    assert "holds some of the images" in refusal("train", tmp_path, *TINY, "--output", tmp_path / output)


def test_every_unreadable_image_is_named_before_training(colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    broken = [data / "train/red/3.png", data / "val/blue/0.png"]
    for path in broken:
        path.write_bytes(path.read_bytes()[:60])
    message = refusal("train", data, *TINY, "--output", tmp_path / "run")
    assert all(str(path) in message for path in broken)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("quantity", ["loss", "gradient"])
def test_a_non_finite_step_leaves_the_last_good_checkpoint(colours, trained, tmp_path, monkeypatch, quantity):
    step = loop.Trainer._step

    def spoiled_step(trainer, parallel, loader):
        if trainer.position.step == 7 and quantity == "loss":
            loader = ((images * torch.nan, labels) for images, labels in loader)
        elif trainer.position.step == 7:
            trainer.model.head.weight.register_hook(lambda gradient: gradient * torch.inf)
        return step(trainer, parallel, loader)

    with monkeypatch.context() as spoiled:
        spoiled.setattr(loop.Trainer, "_step", spoiled_step)
        message = refusal("train", colours, *TINY, "--output", tmp_path)
    assert f"the {quantity} stopped being finite in epoch 3" in message and "model of epoch 2" in message
    assert metrics(tmp_path) == metrics(trained)[:2]
    lisa("train", "--resume", "--output", tmp_path, "--device", "cpu")
    assert_same_run(tmp_path, trained)


def test_a_diverging_rate_saves_nothing_and_frees_the_folder(colours, trained, tmp_path):
    assert "lower --lr" in refusal("train", colours, *TINY, "--lr", 1e30, "--output", tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    lisa("train", colours, *TINY, "--output", tmp_path)
    assert_same_run(tmp_path, trained)


def test_a_run_names_its_classes_and_the_folders_that_it_skips(tmp_path):
    data = write_classes(tmp_path / "data", 2, ["train/steam", "train/diesel", "car", "bus"])
    (data / "notes").mkdir()
    said = lisa("train", data, *TINY, "--epochs", 1, "--output", tmp_path / "run").err
    assert "beside it: 'bus', 'car'." in said and "2 classes ('diesel', 'steam')" in said


def test_info_amends_a_run_as_init_does(trained):
    answer = json.loads(lisa("info", trained, "--model-kwargs", "attention=flatten", "--json").out)
    assert answer["options"].items() >= (TINY_LAYOUT | {"attention": "flatten"}).items()


def test_the_crop_margin_follows_the_new_runs_augmentation(colours, tmp_path):
    start, run = tmp_path / "start", tmp_path / "run"
    lisa("train", colours, *TINY, "--epochs", 1, "--augment", "none", "--output", start)
    lisa("train", colours, "--init", start, "--epochs", 1, "--output", run)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (start, run)]
    assert [config["pretrained_cfg"]["crop_pct"] for config in configs] == [1.0, 0.875]


@pytest.mark.parametrize("pair", ["pretrained_cfg=x", "pretrained_cfg_overlay=x", "checkpoint_path=x"])
def test_info_refuses_options_that_load_weights(pair):
    assert "loads no weights" in refusal("info", "lisa_pvt_tiny", "--model-kwargs", pair)

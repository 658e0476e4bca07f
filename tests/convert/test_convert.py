import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from timm.data import create_transform, resolve_data_config

from lisa_models.convert import blockwise
from lisa_models.convert.fitting import Fitter
from lisa_models.layers import registry
from lisa_models.layers.factory import ATTENTIONS, AttentionFactory
from lisa_models.runtime.progress import Reporter
from tests.convert.outputs import BRIEF, compared, cosines, recorded, reported_sizes
from tests.convert.teachers import LABELS, edit_config, save_timm, save_transformers, write_pictures
from tests.training.commands import TINY, files_of, lisa, refusal, run_lisa, weights
from tests.training.folders import write_splits

OUTSIDE_ATTENTION = """
import torch, lisa_models

class Mean(torch.nn.Module):
    def __init__(self, dim, num_heads, grid, num_prefix_tokens, gain=1):
        super().__init__()
        self.proj = torch.nn.Linear(dim, dim)
        self.register_buffer("calls", torch.tensor([gain, 0, 0]))

    def forward(self, x, grid):
        return self.proj(x.mean(1, keepdim=True)).expand_as(x)

    def start_from_softmax(self):
        self.calls[1] += 1

    def calibrate(self, x):
        self.calls[2] += x.shape[-1]

lisa_models.register_attention("mean", Mean)
"""


def test_the_likeness_rises_and_is_reported(converted, teacher):
    folder, outcome = converted
    first, *_, last = cosines(outcome.err)
    assert last[0] > first[0] + 0.02 and last[1] > first[1] + 0.02
    report = (folder / "report.txt").read_text()
    assert report in outcome.out and "faster" in report and "about 18 pixels" in report
    assert "has no preprocessor_config.json" in outcome.err
    assert reported_sizes(report) == ["16", "32", "48", "96"]
    assert str(teacher.parent) not in report and teacher.name in report
    assert Image.open(folder / "features.png").width > 500


def test_a_converted_model_is_fine_tuned_gently(converted, tmp_path):
    lisa(
        "train",
        write_splits(tmp_path / "data"),
        "--init",
        converted[0],
        "--epochs=1",
        "--output",
        tmp_path / "run",
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["recipe"]["lr"] == 2e-5


def test_the_folder_opens_everywhere_with_its_teachers_classes(converted, teacher, photos, tmp_path):
    folder, _ = converted
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    assert model.pretrained_cfg["architecture"].startswith("lisa_vit_")
    assert model.resolved_options()["attention"] == "lisa"
    assert model.pretrained_cfg["label_names"] == list(LABELS.values())
    assert list(model.pretrained_cfg["mean"]) == [0.5] * 3
    assert recorded(folder)["teacher"]["name"] == teacher.name
    assert str(teacher.parent) not in (folder / "config.json").read_text()
    assert "[red]cat" in lisa("predict", folder, photos / "0.png").out
    tuned = ["--init", folder, "--epochs=1", "--lr=1e-9", "--img-size=24", "--output", tmp_path / "run"]
    lisa("train", write_splits(tmp_path / "data"), *tuned)
    assert recorded(tmp_path / "run")["teacher"] == recorded(folder)["teacher"]
    assert teacher.name in timm.create_model(f"local-dir:{tmp_path / 'run'}").pretrained_cfg["license"]
    for name in ("pos_embed", "blocks.1.attn.gate.fc1.weight"):
        torch.testing.assert_close(weights(tmp_path / "run")[name], weights(folder)[name])


@torch.no_grad()
def test_compare_agrees_with_transformers_and_timm(converted, teacher, photos, tmp_path):
    folder, _ = converted
    options = ["--img-size=16", "--json", "--picture", tmp_path / "a.png"]
    (row,) = json.loads(lisa("compare", teacher, folder, photos, *options).out)["rows"]
    original = transformers.ViTForImageClassification.from_pretrained(teacher).eval()
    student = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = create_transform(**resolve_data_config(model=student))
    images = torch.stack([transform(Image.open(path)) for path in photos.iterdir()])
    alike = F.cosine_similarity(original.vit(images)[0], student.forward_features(images), dim=-1)
    same = (original(images).logits.argmax(-1) == student(images).argmax(-1)).float().mean()
    wanted = {
        "images": 60,
        "class_token": alike[:, 0].mean(),
        "patches": alike[:, 1:].mean(),
        "same_class": same,
    }
    assert row["likeness"].pop("stages") is row["error"] is None and not row["likeness"].pop("exact")
    assert row["likeness"] == pytest.approx({name: float(x) for name, x in wanted.items()}, abs=1e-4)
    each = {
        path.name: (x[0].item(), x[1:].mean().item()) for path, x in zip(photos.iterdir(), alike, strict=True)
    }
    for found in row["pictures"]:
        cosines = found["likeness"]["class_token"], found["likeness"]["patches"]
        assert cosines == pytest.approx(each[found["name"]], abs=1e-4)
    assert row["worst"]["name"] == min(each, key=lambda name: min(each[name]))
    assert "new file" in refusal("compare", teacher, folder, photos, *options)


def test_nearest_class_means_tell_colours_apart_and_notice_swapped_labels(
    converted, teacher, photos, tmp_path
):
    data = write_splits(tmp_path)
    (data / "val/red/damaged.png").write_bytes(b"no image")

    def scores():
        options = ["--labelled", data, "--img-size=16", "--max-images=1", "--json"]
        found = json.loads(lisa("compare", teacher, converted[0], photos, *options).out)["class_means"]
        return found["teacher"], found["student"]

    assert scores() == (100, 100)
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (data / "val" / old).rename(data / "val" / new)
    assert scores() == pytest.approx((100 / 3, 100 / 3))


def test_compare_notices_another_teacher(converted, photos, tmp_path):
    save_transformers(tmp_path / "wide", hidden_size=48)
    assert "embed_dim is 32, not 48" in refusal("compare", tmp_path / "wide", converted[0], photos)
    save_timm(tmp_path / "other")
    assert (
        "whose weights are not"
        in lisa("compare", tmp_path / "other", converted[0], photos, "--img-size=8").err
    )


def test_compare_takes_a_student_that_records_only_its_teachers_name(converted, teacher, photos, tmp_path):
    """As `lisa train` saves a model that began with published weights."""
    folder = shutil.copytree(converted[0], tmp_path / "run")
    edit_config(folder, extra={"teacher": {"name": "published", "license": "mit"}})
    assert [row["size"] for row in compared(teacher, folder, photos, "--max-images=1")["rows"]] == [
        16,
        32,
        "own",
    ]


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_every_attention_converts(attention, photos, tmp_path):
    save_transformers(tmp_path / "dino", "Dinov2WithRegistersModel")
    options = [*BRIEF, "--steps=4", "--attention", attention, "--output", tmp_path / "run"]
    first, *later = cosines(lisa("linearize", tmp_path / "dino", photos, *options).err)
    if AttentionFactory(attention, {}).follows_softmax:
        assert first == (1, 1) and not later
    else:
        assert sum(later[-1]) > sum(first)
    (answer,) = json.loads(lisa("predict", tmp_path / "run", photos / "0.png", "--json").out)
    assert len(answer["features"]) == 32
    if attention == "lisa":
        assert "no classifier" in refusal("eval", tmp_path / "run", photos)


def test_only_the_chosen_blocks_are_replaced_and_fitted(photos, tmp_path):
    save_transformers(tmp_path / "deep", num_hidden_layers=4)
    options = [*BRIEF, "--steps=8", "--blocks=1,3", "--output", tmp_path / "run"]
    log = lisa("linearize", tmp_path / "deep", photos, *options).err
    assert re.findall(r"Block (\d) of 4: .* in 8 steps", log) == ["2", "4"]
    assert sum(cosines(log)[-1]) > sum(cosines(log)[0])
    assert {name.split(".")[1] for name in weights(tmp_path / "run") if ".gate." in name} == {"1", "3"}


def test_an_outside_attention_converts_through_its_own_hooks(teacher, photos, tmp_path, monkeypatch):
    (tmp_path / "mean_attention.py").write_text(OUTSIDE_ATTENTION)
    arguments = ["linearize", teacher, photos, *BRIEF, "--lr=1e-9", "--output", tmp_path / "run"]
    arguments += ["--import=mean_attention", "--attention=mean", "--model-kwargs=gain=3"]
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(registry._LAYERS), mock.patch.dict(registry._OPTIONS):
        assert "no place for the teacher's attn.qkv.bias, attn.qkv.weight" in lisa(*arguments).err
    assert weights(tmp_path / "run")["blocks.1.attn.calls"].tolist() == [3, 1, 32]


def test_a_multi_label_teacher_stays_one(photos, tmp_path):
    original = save_transformers(tmp_path / "tags", problem_type="multi_label_classification")
    with torch.no_grad():
        original.classifier.weight.zero_()
        original.classifier.bias.fill_(5)
    original.save_pretrained(tmp_path / "tags")
    lisa("linearize", tmp_path / "tags", photos, *BRIEF, "--output", tmp_path / "run")
    assert re.findall(r"\d+\.\d%", lisa("predict", tmp_path / "run", photos / "0.png").out) == ["99.3%"] * 3


def test_a_student_is_not_scored_on_its_teachers_training_pictures(photos, tmp_path):
    data, trained, student = write_splits(tmp_path / "data"), tmp_path / "teacher", tmp_path / "student"
    lisa("train", data, *TINY, "--epochs=1", "--model-kwargs=attention=softmax", "--output", trained)
    lisa(
        "linearize",
        trained,
        photos,
        "--steps=1",
        "--batch-size=2",
        "--img-size=32",
        "--no-report",
        "--output",
        student,
    )
    assert "--include-trained" in refusal("eval", student, data / "train")
    assert json.loads(lisa("eval", student, data / "val", "--json").out)["images"] == 9
    shutil.rmtree(data / "val")
    assert "already trained on" in refusal("compare", trained, student, photos, "--labelled", data)


def test_a_regression_teacher_stays_one(tmp_path):
    save_transformers(tmp_path / "ages", problem_type="regression")
    lisa("linearize", tmp_path / "ages", "--attention=landmark", "--minutes=0", "--output", tmp_path / "run")
    assert timm.create_model(f"local-dir:{tmp_path / 'run'}").pretrained_cfg["regression"]


def test_a_teacher_without_a_class_token_converts_in_fp16(photos, tmp_path):
    save_timm(tmp_path / "pooled", class_token=False, global_pool="avg")
    options = [*BRIEF, "--steps=12", "--precision=fp16", "--output", tmp_path / "run"]
    log = lisa("linearize", tmp_path / "pooled", photos, *options).err
    assert sum(cosines(log)[-1]) > sum(cosines(log)[0])


def test_more_time_never_gives_a_worse_model(converted, teacher, photos, tmp_path, monkeypatch):
    folder = shutil.copytree(converted[0], tmp_path / "run")

    def ruin(fitter, images, progress):
        fitter.student.blocks[0].attn.proj.weight.data.normal_()

    monkeypatch.setattr(Fitter, "tuning_step", ruin)
    minutes = (torch.load(folder / "checkpoint.pt")["position"]["seconds"] + 1) / 60
    log = lisa(
        "linearize", teacher, photos, "--resume", "--no-report", "--minutes", minutes, "--output", folder
    ).err
    assert sum(cosines(log)[-1]) < sum(cosines(log)[0])
    torch.testing.assert_close(weights(folder), weights(converted[0]), rtol=0, atol=0)


def test_a_conversion_in_minutes_resumes_after_its_first_block(teacher, photos, tmp_path, monkeypatch):
    arguments = ["linearize", teacher, photos, "--batch-size=4", "--device=cpu", "--output", tmp_path]

    def stop(reporter, text):
        if "Block 1 of 2" in text:
            raise SystemExit(1)

    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "say", stop)
        assert run_lisa(*arguments, "--minutes=0.02").status == 1
    fitted = torch.load(tmp_path / "checkpoint.pt")["position"]
    assert "Add --resume" in refusal(*arguments)
    assert "began with --seed 0" in refusal(*arguments, "--resume", "--seed=1")
    assert not (tmp_path / "config.json").exists()
    log = lisa(
        *arguments, "--resume", "--no-report", "--batch-size=2", "--minutes", (fitted["seconds"] + 2) / 60
    ).err
    assert torch.load(tmp_path / "checkpoint.pt")["position"]["seconds"] >= fitted["seconds"] + 1.99
    assert re.findall(r"Block (\d) of", log) == ["2"]
    assert recorded(tmp_path)["conversion"]["blocks_fitted"] == 2


def test_a_conversion_that_the_first_release_stopped_goes_on(tmp_path):
    """That release wrote the folder, and was interrupted after ten steps of tuning."""
    saved = Path(__file__).with_name("stopped-format-1")
    run, photos = shutil.copytree(saved / "run", tmp_path / "run"), write_pictures(tmp_path / "photos", 16)
    Image.new("RGB", (20, 20)).save(photos / "unseen.jpe", "JPEG")  # a format that it did not search for
    options = ["--resume", "--device=cpu", "--no-report", "--output", run]
    log = lisa("linearize", saved / "teacher", photos, *options).err
    assert cosines(log)[0] == (0.983, 0.996) and "Block" not in log and "unseen.jpe" in log
    checkpoint = torch.load(run / "checkpoint.pt")
    assert checkpoint["optimizer"]["state"][0]["step"] == checkpoint["position"]["tuning_steps"] > 10


def test_resuming_needs_the_same_images_and_teacher(converted, teacher, photos, tmp_path):
    options = ["--resume", "--output", shutil.copytree(converted[0], tmp_path / "run")]
    assert "Restore the images" in refusal(
        "linearize", teacher, write_pictures(tmp_path / "few", 20), *options
    )
    changed = shutil.copytree(photos, tmp_path / "changed")
    Image.new("RGB", (24, 18)).save(changed / "0.png")
    assert "Restore the images" in refusal("linearize", teacher, changed, *options)
    save_timm(tmp_path / "other")
    assert "Restore the teacher" in refusal("linearize", tmp_path / "other", photos, *options)
    assert "another --output" in refusal("train", write_splits(tmp_path / "data"), *options)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "report.txt"])
def test_resuming_stops_before_it_replaces_an_edit(name, converted, teacher, photos, tmp_path):
    run = shutil.copytree(converted[0], tmp_path / "run")
    with (run / name).open("ab") as file:
        file.write(b" ")
    before, arguments = (
        files_of(run),
        ["linearize", teacher, photos, "--resume", "--no-report", "--output", run],
    )
    assert f"could replace {name}" in refusal(*arguments) and files_of(run) == before
    (run / name).rename(tmp_path / name)
    lisa(*arguments)
    assert timm.create_model(f"local-dir:{run}", pretrained=True).num_classes == 3


def test_an_edit_is_noticed_in_a_conversion_that_kept_no_checksums(converted, teacher, photos, tmp_path):
    run = shutil.copytree(converted[0], tmp_path / "run")
    settings = json.loads((run / "conversion.json").read_text())
    del settings["results"]
    settings["recipe"]["is_pyramid"] = False
    (run / "conversion.json").write_text(json.dumps(settings))
    arguments = ["linearize", teacher, photos, "--resume", "--no-report", "--output"]
    lisa(*arguments, shutil.copytree(run, tmp_path / "untouched"))
    edit_config(run, label_names=["a", "b", "c"])
    assert "could replace config.json" in refusal(*arguments, run)


def test_a_damaged_checkpoint_changes_nothing(converted, teacher, photos, tmp_path):
    run = shutil.copytree(converted[0], tmp_path / "run")
    with (run / "checkpoint.pt").open("r+b") as file:
        file.seek((run / "checkpoint.pt").stat().st_size // 2)
        file.write(bytes(4096))
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert "checkpoint.pt" in refusal("linearize", teacher, photos, "--resume", "--output", run)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


@pytest.mark.usefixtures("blank_drawing")
def test_a_conversion_among_class_folders_is_no_class(teacher, tmp_path):
    data = write_splits(tmp_path / "data") / "train"
    classes = sorted(path.name for path in data.iterdir())
    lisa("linearize", teacher, data, *BRIEF, "--report", "--output", data / "converted")
    lisa("train", data, *TINY, "--epochs=1", "--output", tmp_path / "run")
    assert json.loads((tmp_path / "run/config.json").read_text())["label_names"] == classes


def test_a_teachers_folder_is_not_overwritten(teacher, photos):
    assert "another --output" in refusal("linearize", teacher, photos, "--resume", "--output", teacher)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--img-size=18"], "Use 16 or 20"),
        (["--img-size=16x"], "such as 224,448"),
        (["--img-size=8192"], "1 to 4,096"),
        (["--minutes=nan"], "--minutes must be above 0"),
        (["--minutes=0"], "--attention landmark needs no fitting"),
        (["--minutes=1", "--steps=1"], "Give one of them"),
        (["--blocks=1-0"], "such as 0,4-11"),
        (["--blocks=2"], "0 to 1"),
        (["--pixel-range=9,1"], "LOW below HIGH"),
        (["--val-share=0.9"], "--val-share"),
        (["--attention=flaten"], "must be one of"),
        (["--model-kwargs=depth=1"], "the teacher decides"),
        (["--attention=flatten", "--model-kwargs=truncation=2"], "truncation"),
    ],
)
def test_bad_options_leave_nothing_behind(options, message, teacher, photos, tmp_path):
    assert message in refusal("linearize", teacher, photos, *options, "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("blank_drawing")
def test_damaged_pictures_are_skipped_and_do_not_count(teacher, tmp_path):
    folder = write_pictures(tmp_path / "photos", 15)
    (folder / "damaged.JPG").write_bytes(b"no image")
    (folder / "notes.txt").write_text("stray")
    arguments = ["linearize", teacher, folder, *BRIEF, "--report", "--output", folder / "run"]
    assert "holds 15 readable images that differ" in refusal(*arguments)
    Image.new("CMYK", (9, 30)).save(folder / "print.JPG")
    assert "damaged.JPG" in lisa(*arguments).err
    lisa(
        *arguments, "--resume", "--no-report"
    )  # its own picture, inside the folder, is not taken for a new image


def test_the_pool_stops_at_its_limit_however_many_images_there_are(teacher, photos, tmp_path, monkeypatch):
    held, fill = [], blockwise.BlockFitter.fill_pool

    def fill_without_hurry(fitter, batches, costs, seconds, first_block):
        fill(fitter, batches, costs, 1e9, first_block)
        held.extend(
            x.tokens.nbytes + y.tokens.nbytes for x, y in zip(fitter.inputs, fitter.targets, strict=True)
        )

    monkeypatch.setattr(blockwise, "POOL_BYTES", 100_000)
    monkeypatch.setattr(blockwise.BlockFitter, "fill_pool", fill_without_hurry)
    lisa("linearize", teacher, photos, *BRIEF[1:], "--minutes=0.001", "--output", tmp_path)
    assert sum(held[:-1]) < 100_000 <= sum(held)


@pytest.mark.gpu
def test_a_conversion_takes_the_gpu(teacher, photos, tmp_path):
    log = lisa("linearize", teacher, photos, "--minutes=0.2", "--workers=2", "--output", tmp_path).err
    assert torch.cuda.get_device_name() in log
    assert sum(cosines(log)[-1]) > sum(cosines(log)[0])

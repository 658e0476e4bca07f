"""Swin, PVT and BiFormer as teachers."""

import json
import re

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from timm.data import create_transform, resolve_data_config
from timm.models._hub import save_for_hf

from lisa_models import convert_pretrained
from lisa_models.convert.plan import FOR_PYRAMIDS, Plan
from lisa_models.convert.student import build_student
from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.convert.outputs import compared, cosines, recorded, reported_sizes
from tests.convert.teachers import LABELS, edit_config, load_teacher, randomise, write_pictures
from tests.models.published import as_published_biformer, as_published_pvt, as_published_swin
from tests.models.small import PYRAMIDS, create, perturbed
from tests.training.commands import lisa, refusal, weights

BRIEF = ["--batch-size=4", "--img-size=32,64", "--device=cpu", "--no-report"]
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
PVT = {
    "hidden_sizes": [8, 16, 24, 64],
    "num_attention_heads": [1, 2, 3, 1],
    "depths": [2, 1, 1, 1],
    "num_labels": 3,
}


def save_transformers(folder, architecture, saving=(), **changes):
    kind, shape = getattr(transformers, architecture), SWIN if "Swin" in architecture else PVT
    model = randomise(kind(kind.config_class(**shape | {"image_size": 64, "id2label": LABELS} | changes)))
    model.save_pretrained(folder, **dict(saving))
    return model


def save_timm(folder, **changes):
    options, overlay = SWIN | {"img_size": 32, "num_classes": 3} | changes, {"input_size": (3, 32, 32)}
    model = timm.create_model("swin_tiny_patch4_window7_224", pretrained_cfg_overlay=overlay, **options)
    save_for_hf(randomise(model), folder, model_args=options, safe_serialization=True)
    return model


def student_of(model, folder, **options):
    save_model_folder(model, folder)
    plan = Plan(str(folder), img_size=[64], model_kwargs=options)
    return build_student(load_teacher(str(folder)), plan, pytest.fail)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("SwinForImageClassification", {}),
        ("SwinForImageClassification", {"qkv_bias": False, "saving": {"save_original_format": False}}),
        ("SwinModel", {"mlp_ratio": 2.5}),
        ("PvtForImageClassification", {}),
        ("PvtModel", {"qkv_bias": False}),
    ],
)
@torch.no_grad()
def test_a_transformers_pyramid_equals_the_original(architecture, changes, tmp_path):
    original = save_transformers(tmp_path, architecture, **changes)
    teacher = load_teacher(str(tmp_path))
    assert teacher.preprocessing["mean"] == pytest.approx([0.485, 0.456, 0.406])
    # The second size fills no whole windows. transformers' PVT takes only its own.
    for size in [(64, 64), (44, 76)] if "Swin" in architecture else [(64, 64)]:
        images = torch.randn(2, 3, *size)
        final = teacher.model.forward_features(images)
        tokens = final.flatten(2).mT if final.ndim == 4 else final
        torch.testing.assert_close(tokens, original.base_model(images)[0], rtol=0, atol=2e-4)
        if "Classification" in architecture:
            torch.testing.assert_close(teacher.model(images), original(images).logits, rtol=0, atol=2e-4)
            assert teacher.class_names == list(LABELS.values())


@pytest.mark.parametrize("changes", [{}, {"qkv_bias": False, "global_pool": "max"}])
def test_a_timm_swin_equals_the_original(changes, tmp_path):
    original, images = save_timm(tmp_path, **changes), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(load_teacher(str(tmp_path)).model(images), original(images), rtol=0, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_the_published_swins_equal_the_originals():
    images = torch.randn(1, 3, 224, 224)
    name = "swin_tiny_patch4_window7_224.ms_in1k"
    wanted = timm.create_model(name, pretrained=True).eval()(images)
    torch.testing.assert_close(load_teacher(name).model(images), wanted, rtol=0, atol=1e-4)
    name, images = "microsoft/swin-tiny-patch4-window7-224", torch.randn(1, 3, 256, 320)
    wanted = transformers.SwinForImageClassification.from_pretrained(name)(images).logits
    torch.testing.assert_close(load_teacher(name).model(images), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "publish"),
    [
        ("lisa_pvt_tiny", as_published_pvt),
        ("lisa_biformer_tiny", as_published_biformer),
        ("lisa_swin_tiny", as_published_swin),
    ],
)
@torch.no_grad()
def test_a_published_file_gives_the_registered_model(name, publish, tmp_path):
    original, images = timm.create_model(name, attention="softmax").eval(), torch.randn(1, 3, 64, 64)
    torch.save({"model": publish(original.state_dict())}, tmp_path / "teacher.pth")
    teacher = load_teacher(str(tmp_path / "teacher.pth"))
    assert torch.equal(teacher.model(images), original(images)) and "tench" in teacher.class_names[0]
    plan = Plan("", img_size=[224], model_kwargs={"focus_power": 3})
    student = build_student(teacher, plan, pytest.fail)
    wanted = timm.create_model(name, device="meta").resolved_options()
    assert (student.pretrained_cfg["architecture"], student.resolved_options()) == (name, wanted)


@torch.no_grad()
def test_pvts_reduction_is_folded_into_its_keys_and_values(tmp_path):
    teacher = perturbed(create("pvt", attention="softmax", embed_dims=(32, 32, 32, 32)))
    original, tokens = teacher.stages[1].blocks[0].attn, torch.randn(50, 32)
    patches = tokens[:, :, None, None].expand(-1, -1, 4, 4)
    wanted = original.kv(original.norm(original.sr(patches).flatten(1)))[:, 32:]
    values = student_of(teacher, tmp_path).stages[1].blocks[0].attn.qkv(tokens)[:, 64:]
    assert (values - wanted).norm() < 0.25 * wanted.norm()


def test_biformer_keeps_its_convolutions_on_the_values(tmp_path):
    teacher = perturbed(create("biformer", attention="softmax"))
    routed, *_, last = (stage.blocks[0].attn.lepe.weight for stage in student_of(teacher, tmp_path).stages)
    assert torch.equal(routed, teacher.stages[0].blocks[0].attn.lepe.weight) and not last.any()


@pytest.mark.parametrize("family", PYRAMIDS)
def test_a_pyramid_is_fitted_and_keeps_its_classifier(family, photos, tmp_path):
    teacher = perturbed(create(family, attention="softmax", num_classes=3))
    save_model_folder(teacher, tmp_path / "teacher", class_names=["a", "b", "c"])
    log = lisa(
        "linearize", tmp_path / "teacher", photos, *BRIEF, "--steps=8", "--output", tmp_path / "run"
    ).err
    first, *_, last = cosines(log)
    assert 2 - sum(last) < 0.9 * (2 - sum(first)) and "Warning" not in log
    assert re.findall(r"Block (\d) of 5", log) == list("12345")
    student = timm.create_model(f"local-dir:{tmp_path / 'run'}", pretrained=True)
    assert student.pretrained_cfg["architecture"] == f"lisa_{family}_tiny"
    assert student.resolved_options()["linear_stages"] == (0, 1, 2, 3)
    assert student.pretrained_cfg["label_names"] == ["a", "b", "c"]
    assert torch.equal(student.get_classifier().weight, teacher.get_classifier().weight)


@torch.no_grad()
def test_each_stage_is_reported_at_the_dense_sizes(photos, tmp_path):
    original = save_timm(tmp_path / "teacher")
    with torch.enable_grad():
        options = ["--steps=1", "--batch-size=2", "--device=cpu", "--output", tmp_path / "run"]
        report = lisa("linearize", tmp_path / "teacher", photos, *options).out
    assert "pooled   stage 1   stage 2" in report
    assert reported_sizes(report) == ["32", "96", "128x192"]
    assert recorded(tmp_path / "run")["conversion"]["sizes"] == [32, 96, [128, 192]]
    assert set(FOR_PYRAMIDS.size_cycle([224])) == {224, 512, (800, 1344)}

    (row,) = compared(tmp_path / "teacher", tmp_path / "run", photos, "--img-size=32")["rows"]
    student = load_model_folder(tmp_path / "run")
    transform = create_transform(**resolve_data_config(model=student))
    images = torch.stack([transform(Image.open(path)) for path in photos.iterdir()])
    maps = (model.forward_intermediates(images, norm=True)[1] for model in (original, student))
    wanted = [F.cosine_similarity(*pair).mean().item() for pair in zip(*maps, strict=True)]
    assert row["likeness"]["stages"] == pytest.approx(wanted, abs=1e-5) and max(wanted) < 0.9999


def test_python_gives_the_commands_model(photos, tmp_path):
    save_transformers(tmp_path / "swin", "SwinForImageClassification")
    lisa("linearize", tmp_path / "swin", photos, *BRIEF, "--steps=2", "--output", tmp_path / "command")
    arguments = tmp_path / "swin", photos, tmp_path / "python"
    for wrong, message in (({"img_sizes": 32}, "takes a list"), ({"steps": -1}, "steps must be")):
        with pytest.raises(InputError, match=message):
            convert_pretrained(*arguments, **wrong)
    model = convert_pretrained(
        *arguments, steps=2, img_sizes=[32, 64], batch_size=4, report=False, device="cpu"
    )
    torch.testing.assert_close(model.state_dict(), weights(tmp_path / "command"), rtol=0, atol=0)


def test_imagenets_folders_score_a_model_with_its_classes(tmp_path):
    model = create("swin", attention="softmax", num_classes=1000)
    model.head.fc.bias.data[217] = 100  # the English springer
    torch.save(model.state_dict(), tmp_path / "swin.pth")
    lisa(
        "linearize", tmp_path / "swin.pth", "--attention=softmax", "--minutes=0", "--output", tmp_path / "run"
    )
    write_pictures(tmp_path / "val/n01440764", 1)
    write_pictures(tmp_path / "val/n02102040", 4).joinpath("0.png").unlink()
    assert json.loads(lisa("eval", tmp_path / "run", tmp_path / "val", "--json").out)["top1"] == 75


def test_only_the_chosen_stages_change(photos, tmp_path):
    save_transformers(tmp_path / "pvt", "PvtForImageClassification")
    options = [*BRIEF, "--steps=1", "--model-kwargs=linear_stages=[1,2]", "--output", tmp_path / "run"]
    assert re.findall(r"Block (\d) of 5", lisa("linearize", tmp_path / "pvt", photos, *options).err) == [
        "3",
        "4",
    ]
    assert {name.split(".")[1] for name in weights(tmp_path / "run") if ".gate." in name} == {"1", "2"}
    assert json.loads((tmp_path / "run/config.json").read_text())["global_pool"] == "token"


def test_a_stopped_pyramid_goes_on_from_its_stage(photos, tmp_path, monkeypatch):
    save_timm(tmp_path / "teacher")
    arguments = ["linearize", tmp_path / "teacher", photos, *BRIEF, "--steps=2", "--output"]
    lisa(*arguments, tmp_path / "whole")

    def stop(reporter, text):
        if "Block 3 of" in text:
            raise InputError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr("lisa_models.runtime.progress.Reporter.say", stop)
        assert "stopped" in refusal(*arguments, tmp_path / "parts")
    assert re.findall(r"Block (\d) of", lisa(*arguments, tmp_path / "parts", "--resume").err) == ["4"]
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--blocks=1"], "linear_stages=[0,1]"),
        (["--attention=landmark"], "this teacher is a pyramid"),
        (["--model-kwargs=linear_stages=[0]"], "add window_size=4"),
        (["--model-kwargs=linear_stages=7"], "linear_stages must list"),
        (["--img-size=36"], "Use 32 or 40"),
    ],
)
def test_options_that_do_not_suit_a_pyramid_are_refused(options, message, photos, tmp_path):
    save_timm(tmp_path / "swin")
    assert message in refusal("linearize", tmp_path / "swin", photos, *options, "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_pyramids_that_cannot_carry_over_are_refused_by_name(tmp_path):
    save_transformers(tmp_path / "swin", "SwinModel", use_absolute_embeddings=True)
    save_transformers(tmp_path / "pvt", "PvtModel")
    edit_config(tmp_path / "pvt", sequence_reduction_ratios=[4, 4, 2, 1])
    torch.save(create("pvt").state_dict(), tmp_path / "linear.pth")
    torch.save(create("deit", attention="softmax").state_dict(), tmp_path / "vit.pth")
    save_model_folder(create("pvt"), tmp_path / "linear")
    for name, message in {
        tmp_path / "swin": "absolute position table",
        tmp_path / "pvt": "sequence_reduction_ratios",
        tmp_path / "linear.pth": "linear attention already",
        tmp_path / "vit.pth": "name the folder",
        "swin_s3_tiny_224": "windows of several sizes",
        "swinv2_tiny_window8_256": "not a plain ViT or Swin",
        tmp_path / "linear": "has lisa attention already",
        "lisa_pvt_tiny": "no published weights",
    }.items():
        with pytest.raises(InputError, match=message):
            load_teacher(str(name))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "loss"), [("pvt", 15), ("biformer", 4)])  # PVT loses its class token too
def test_a_trained_host_keeps_most_of_its_accuracy(family, loss, tmp_path):
    """On the demo's sample of Fashion-MNIST, since no published weights of these hosts are at hand."""
    layout = ["attention=softmax", "depths=[1,1,2]", "embed_dims=[32,64,64]"]
    layout += ["mlp_ratios=2"] if family == "pvt" else ["n_win=2", "mlp_ratio=2"]
    options = [f"--model=lisa_{family}_tiny", "--img-size=32", "--epochs=3", "--device=cpu"]
    lisa("train", "--demo", *options, *(f"--model-kwargs={x}" for x in layout), "--output", tmp_path / "host")
    data = tmp_path / "host/fashion-mnist"
    options = ["--steps=150", "--batch-size=16", "--img-size=32,48", "--device=cpu", "--no-report"]
    lisa("linearize", tmp_path / "host", data / "train", *options, "--output", tmp_path / "run")
    before, after = (
        json.loads(lisa("eval", tmp_path / name, data, "--json").out)["top1"] for name in ("host", "run")
    )
    print(f"{family}: {before:.1f}% before, {after:.1f}% after")
    assert before > 60 and after > before - loss

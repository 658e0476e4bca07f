"""`lisa compare TEACHER landmark`, against each library's own model under `lisa_models.linearize`."""

import copy
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import transformers
from matplotlib.figure import Figure
from PIL import Image
from torchvision.transforms.functional import to_tensor

import lisa_models
from lisa_models.compare import comparison
from lisa_models.loading.encoder import Encoder
from lisa_models.ops import record_landmarks
from tests.convert.outputs import COARSE, COARSE_FLAGS, compared
from tests.convert.teachers import SHAPE, randomise, save_timm, save_transformers, write_pictures
from tests.features.support import noise
from tests.training.commands import lisa, refusal

SIDE, PATCHES = 104, 676
VISION = SHAPE | {"intermediate_size": 64}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TWO_TOWERS = {"vision_config": VISION, "text_config": TEXT | {"vocab_size": 8}}
ANY_SIZE = {"interpolate_pos_encoding": True}


def sharpen(model):
    """Random weights attend to all tokens alike, and then every approximation is right."""
    for name, parameter in model.named_parameters():
        if re.search(r"(query|q_proj|qkv)\.weight", name):
            parameter.data *= 6
    return model


def class_token(output):
    return output.last_hidden_state[:, 0], output.last_hidden_state


def pooled(output):
    return output.pooler_output, output.last_hidden_state


def depth_anything():
    backbone = transformers.Dinov2Config(**SHAPE, out_indices=[1, 2], reshape_hidden_states=False)
    neck = {"neck_hidden_sizes": [4, 4], "reassemble_factors": [2, 1], "fusion_hidden_size": 4}
    return {"backbone_config": backbone, "patch_size": 4, "reassemble_hidden_size": 32, **neck}


# The class that is saved, its config, and how its own users get a summary and the tokens.
FROM_TRANSFORMERS = {
    "ViTForImageClassification": (lambda: VISION, lambda m, x: class_token(m.vit(x, **ANY_SIZE))),
    "ViTModel": (lambda: VISION, lambda m, x: class_token(m(x, **ANY_SIZE))),
    "Dinov2Model": (lambda: SHAPE | {"use_swiglu_ffn": True}, lambda m, x: pooled(m(x))),
    "DINOv3ViTModel": (lambda: VISION | {"num_register_tokens": 2}, lambda m, x: pooled(m(x))),
    "SiglipModel": (lambda: TWO_TOWERS, lambda m, x: pooled(m.vision_model(x, **ANY_SIZE))),
    "CLIPModel": (lambda: TWO_TOWERS, lambda m, x: pooled(m.vision_model(x, **ANY_SIZE))),
    "ViTMAEForPreTraining": (
        lambda: VISION | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1},
        lambda m, x: class_token(m.vit(x, noise=torch.arange(float(PATCHES))[None], **ANY_SIZE)),
    ),
    "DepthAnythingForDepthEstimation": (
        depth_anything,
        lambda m, x: ((tokens := m.backbone(x).feature_maps[-1])[:, 0], tokens),
    ),
}


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    """A folder with one picture, of the size that is compared."""
    folder = tmp_path_factory.mktemp("one")
    noise(SIDE, SIDE).save(folder / "a.png")
    return folder


@torch.no_grad()
def check_against(model, features, folder, picture, mean=0.5, std=0.5):
    (row,) = compared(
        folder, "landmark", picture, f"--img-size={SIDE}", "--own-scale", "--no-timing", *COARSE_FLAGS
    )["rows"]
    mean, std = (torch.tensor(value).view(-1, 1, 1) for value in (mean, std))
    image = ((to_tensor(Image.open(picture / "a.png")) - mean) / std)[None]
    student = lisa_models.linearize(copy.deepcopy(model), **COARSE)
    with record_landmarks() as record:
        (summary, tokens), (own_summary, own_tokens) = features(model, image), features(student, image)
    assert (row["error"], row["work"]) == pytest.approx((record.error, record.work), rel=1e-3)
    patches = F.cosine_similarity(tokens[:, -PATCHES:], own_tokens[:, -PATCHES:], dim=-1).mean().item()
    assert patches < 1 - 1e-5 and not row["likeness"]["exact"] and row["likeness"]["images"] == 1
    assert row["likeness"]["patches"] == pytest.approx(patches, abs=2e-6)
    alike = F.cosine_similarity(summary, own_summary).item()
    assert row["likeness"]["class_token"] == pytest.approx(alike, abs=2e-6)
    return row


@pytest.mark.parametrize("architecture", FROM_TRANSFORMERS)
def test_a_teacher_from_transformers(architecture, picture, tmp_path):
    settings, features = FROM_TRANSFORMERS[architecture]
    kind = getattr(transformers, architecture)
    model = sharpen(randomise(kind(kind.config_class(**settings()))))
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.4], "image_std": [0.3]}')
    model.config.mask_ratio = 0.0
    row = check_against(model, features, tmp_path, picture, 0.4, 0.3)
    assert (row["likeness"]["same_class"] is not None) == ("Classification" in architecture)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("eva02_tiny_patch14_224", {"global_pool": "avg"}),
        ("vit_giant_patch14_dinov2", {}),  # SwiGLU
        ("vit_base_patch16_siglip_224", {}),
    ],
)
def test_a_teacher_from_timm(architecture, changes, picture, tmp_path):
    safetensors.torch.save_model(
        sharpen(save_timm(tmp_path, architecture, **changes)), tmp_path / "model.safetensors"
    )
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, dynamic_img_size=True).eval()

    def features(model, image):
        tokens = model.forward_features(image)
        return model.forward_head(tokens, pre_logits=True), tokens

    check_against(
        model, features, tmp_path, picture, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    )


@pytest.mark.parametrize(
    ("settings", "answer", "same"),
    [
        ({}, [3.0, 2.0, -1.0], 1),
        ({"problem_type": "multi_label_classification"}, [3.0, 2.0, -1.0], 0),
        ({"id2label": {0: "crack"}}, [-1.0], 0),
    ],
)
def test_the_same_class_means_the_same_answer(settings, answer, same, picture, tmp_path, monkeypatch):
    """The teacher's logits are 3, 2 and 1, or a lone 3. `answer` is the student's."""

    def answering(model, logits):
        model.classifier = torch.nn.Linear(32, len(logits)).requires_grad_(False)
        model.classifier.weight.zero_(), model.classifier.bias.copy_(torch.tensor(logits))
        return model

    answering(save_transformers(tmp_path, **settings), [3.0, 2.0, 1.0][: len(answer)]).save_pretrained(
        tmp_path
    )
    monkeypatch.setattr(
        "lisa_models.compare.comparison.linearize", lambda twin, *_, **__: answering(twin, answer)
    )
    (row,) = compared(tmp_path, "landmark", picture, "--img-size=16")["rows"]
    assert row["likeness"]["same_class"] == same


def test_times_come_from_the_passes_that_are_scored(teacher, tmp_path, monkeypatch):
    """A clock on which the teacher takes a second for each pixel of the side, and the student half that."""
    passes, call = [], Encoder.__call__

    def logged(encoder, images):
        passes.append((encoder, images.shape[-1]))
        return call(encoder, images)

    def clock():
        return sum(side if encoder is passes[0][0] else side / 2 for encoder, side in passes)

    monkeypatch.setattr(Encoder, "__call__", logged)
    monkeypatch.setattr("lisa_models.runtime.hardware.time", type("time", (), {"perf_counter": clock}))
    monkeypatch.setattr(comparison, "WARM_UP_PATCHES_PER_SIDE", 4)
    arguments = teacher, "landmark", write_pictures(tmp_path / "two", 2), "--img-size=16,104", *COARSE_FLAGS
    report = compared(*arguments)
    assert [side for encoder, side in passes if encoder is passes[0][0]] == [16, 16, 16, 104, 104]
    rows = [
        (row["teacher_seconds"], row["student_seconds"], row["likeness"]["exact"]) for row in report["rows"]
    ]
    assert rows == [(16, 8, True), (104, 52, False)] and report["faster_from"] == 104
    passes.clear()
    text = lisa("compare", *arguments, "--no-timing").out
    assert len(passes) == 8 and "faster" not in text and "speed-up" not in text


def test_pictures_run_at_their_own_size_within_a_limit(teacher, tmp_path):
    for name, size in {"small.png": (30, 18), "strip.png": (400, 30), "large.png": (400, 100)}.items():
        Image.effect_mandelbrot(size, (-2, -1.2, 0.6, 1.2), 30).save(tmp_path / name)
    arguments = teacher, "landmark", tmp_path, "--img-size=own", "--max-patches=900", *COARSE_FLAGS
    (row,) = compared(*arguments)["rows"]
    found = {each["name"]: (each["size"], each["likeness"]["exact"]) for each in row["pictures"]}
    assert found == {
        "small.png": ([16, 28], True),
        "strip.png": ([28, 400], False),
        "large.png": ([60, 240], False),
    }
    worst = row["worst"]
    (line,) = (line for line in lisa("compare", *arguments).out.splitlines() if "worst" in line.split())
    numbers = worst["likeness"]["class_token"], worst["likeness"]["patches"], worst["error"]
    assert line.split()[1:6] == [*(f"{x:.3f}" for x in numbers), f"{worst['work']:.0%}", worst["name"]]


def test_the_drawing_shows_where_the_student_differs(teacher, tmp_path, monkeypatch):
    """Here the student is its teacher, with the patch in row 1 and column 5 turned round."""

    def flip(module, inputs, tokens):
        tokens[:, 1 + 6 + 5] *= -1

    def spoiled(twin, *_, **__):
        [module for module in twin.modules() if isinstance(module, torch.nn.LayerNorm)][
            -1
        ].register_forward_hook(flip)
        return twin

    figures, save = [], Figure.savefig
    monkeypatch.setattr(comparison, "linearize", spoiled)
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    compared(
        teacher,
        "landmark",
        write_pictures(tmp_path / "one", 1),
        "--img-size=own",
        "--picture",
        tmp_path / "a.png",
    )
    wanted = np.zeros((4, 6))
    wanted[1, 5] = 2
    np.testing.assert_allclose(figures[0].axes[3].images[0].get_array(), wanted, atol=1e-5)
    assert Image.open(tmp_path / "a.png").width > 500


def test_a_saved_student_scores_as_the_one_with_no_folder(picture, tmp_path):
    sharpen(save_transformers(teacher := tmp_path / "teacher")).save_pretrained(teacher)
    options = [*COARSE_FLAGS, "--blocks=1"]
    lisa("linearize", teacher, "--attention=landmark", "--minutes=0", *options, "--output", tmp_path / "half")
    lisa("linearize", teacher, "--attention=softmax", "--minutes=0", "--output", tmp_path / "ours")
    saved, *others = (
        compared(name, student, picture, f"--img-size={SIDE}", "--no-timing", *given)["rows"][0]["likeness"]
        for name, student, given in (
            (teacher, tmp_path / "half", []),
            (teacher, "landmark", options),
            (tmp_path / "ours", "landmark", options),
            (teacher, "landmark", COARSE_FLAGS),
        )
    )
    assert [other == pytest.approx(saved, abs=2e-6) for other in others] == [True, True, False]


def test_a_folder_called_landmark_is_still_a_folder(converted, teacher, picture, tmp_path, monkeypatch):
    shutil.copytree(converted[0], tmp_path / "landmark")
    monkeypatch.chdir(tmp_path)
    assert compared(teacher, "landmark", picture, "--img-size=16")["attention"] == "lisa"
    assert "Leave out --tolerance" in refusal("compare", teacher, "landmark", picture, *COARSE_FLAGS)


def test_what_cannot_be_compared_is_refused(teacher, picture, tmp_path):
    assert "truncation" in refusal("compare", teacher, "landmark", picture, "--model-kwargs=truncation=2")
    assert "tolerance must be" in refusal("compare", teacher, "landmark", picture, "--tolerance=-1")
    assert "are 0 to 1" in refusal("compare", teacher, "landmark", picture, "--blocks=2")
    assert "Use 16 or 20" in refusal("compare", teacher, "landmark", picture, "--img-size=18")
    assert "or `landmark`" in refusal("compare", teacher, "landmarks", picture)
    assert "ResNet" in refusal("compare", "resnet10t", "landmark", picture)
    save_transformers(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["vit.layernorm.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert "lack vit.layernorm.weight" in refusal("compare", tmp_path, "landmark", picture)

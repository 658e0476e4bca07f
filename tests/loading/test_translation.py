import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.data import create_transform

from lisa_models.errors import InputError
from lisa_models.models.folder import save_model_folder
from tests.convert.teachers import LABELS, edit_config, load_teacher, save_timm, save_transformers
from tests.models.small import create


@torch.no_grad()
def assert_equals_transformers(ours, original, sizes):
    is_dino = original.config.model_type.startswith("dinov2")
    for size in sizes:
        images, extra = torch.randn(2, 3, *size), {} if is_dino else {"interpolate_pos_encoding": True}
        wanted = original.base_model(images, **extra).last_hidden_state
        torch.testing.assert_close(ours.forward_features(images), wanted, rtol=0, atol=1e-4)
        if ours.num_classes:
            torch.testing.assert_close(ours(images), original(images, **extra).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("ViTForImageClassification", {}),
        ("ViTModel", {"qkv_bias": False}),
        ("DeiTForImageClassification", {}),
        ("Dinov2Model", {}),
        ("Dinov2ForImageClassification", {}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}),
        ("Dinov2WithRegistersForImageClassification", {}),
        ("ViTForImageClassification", {"hidden_size": 44, "intermediate_size": 120}),
        ("ViTForImageClassification", {"hidden_act": "gelu_new"}),
        ("ViTForImageClassification", {"saving": {"max_shard_size": "20KB"}}),
        ("ViTForImageClassification", {"saving": {"save_original_format": False}}),
        ("DeiTForImageClassification", {"saving": {"save_original_format": False}}),
        ("Dinov2WithRegistersModel", {"saving": {"save_original_format": False}}),
    ],
)
def test_a_transformers_teacher_equals_the_original(architecture, changes, tmp_path):
    original = save_transformers(tmp_path, architecture, **changes)
    teacher = load_teacher(str(tmp_path))
    assert_equals_transformers(teacher.model, original, [(16, 16), (28, 28), (8, 12)])
    assert teacher.class_names == (list(LABELS.values()) if "Classification" in architecture else None)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"init_values": 0.1, "reg_tokens": 2, "no_embed_class": True},
        {"class_token": False, "global_pool": "avg", "qkv_bias": False},
        {"proj_bias": False},
        {"embed_dim": 44, "mlp_ratio": 120.5 / 44},
        {"class_token": False, "global_pool": "map", "act_layer": "gelu_tanh"},
    ],
)
def test_a_timm_teacher_equals_the_original(changes, tmp_path):
    original = save_timm(tmp_path, dynamic_img_size=True, **changes)
    ours = load_teacher(str(tmp_path)).model
    for images in (torch.randn(2, 3, 16, 16), torch.randn(2, 3, 28, 12)):
        torch.testing.assert_close(ours(images), original(images), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "sizes"),
    [
        ("facebook/dinov2-small", "AutoModel", [224, 518, 140]),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", [224, 320]),
    ],
)
def test_a_published_teacher_equals_the_original(name, kind, sizes):
    teacher, original = load_teacher(name), getattr(transformers, kind).from_pretrained(name).eval()
    assert_equals_transformers(teacher.model, original, [(size, size) for size in sizes])


@pytest.mark.parametrize(
    ("architecture", "processor"),
    [
        (
            "ViTModel",
            transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1, 0.2, 0.3]),
        ),
        (
            "Dinov2Model",
            transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16}),
        ),
    ],
)
def test_the_preprocessing_carries_over(architecture, processor, tmp_path):
    save_transformers(tmp_path, architecture)
    processor.save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))
    ours = create_transform(**load_teacher(str(tmp_path)).preprocessing)(image)
    torch.testing.assert_close(ours, processor(image, return_tensors="pt").pixel_values[0], rtol=0, atol=0.04)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "swinv2"}, "'swinv2' model, not a plain ViT"),
        ({"model_type": "dinov3_vit", "rope_theta": 100}, "rotary positions"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"use_swiglu_ffn": True}, "SwiGLU"),
        ({"num_hidden_layers": 3}, "lack blocks.2"),
        ({"num_hidden_layers": 1}, "the tensor blocks.1"),
    ],
)
def test_what_cannot_carry_over_is_refused_by_name(changes, message, tmp_path):
    save_transformers(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        load_teacher(str(tmp_path))


def test_a_teachers_own_code_is_not_run(tmp_path):
    save_transformers(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    with pytest.raises(InputError, match="code of its own"):
        load_teacher(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "ResNet, not a plain ViT"),
        ("vit_small_patch16_dinov3", "rotary positions"),
        ("vit_base_patch32_clip_224", "a norm before the first block"),
        ("deit_tiny_distilled_patch16_224", "distillation"),
        ("lisa_deit_tiny", "no published weights"),
        ("vit_smal_patch16_224", "Did you mean vit_small_patch16_224"),
        ("no/such/folder", "no folder here"),
    ],
)
def test_a_name_is_refused_before_any_download(name, message):
    assert timm.is_model(name) == (message[0] != "D" and "/" not in name)
    with pytest.raises(InputError, match=message):
        load_teacher(name)


def test_a_failed_download_gets_one_message(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"cannot be downloaded.*your connection"):
        load_teacher("nobody/never-downloaded")
    with pytest.raises(InputError, match=r"cannot open.*your connection"):
        load_teacher("vit_tiny_patch16_384")


def test_damaged_weights_are_named(tmp_path):
    save_transformers(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_teacher(str(tmp_path))


def test_a_folder_with_a_linear_attention_is_no_teacher(tmp_path):
    save_model_folder(create("deit"), tmp_path)
    with pytest.raises(InputError, match="has lisa attention already"):
        load_teacher(tmp_path)

"""What timm and transformers really write, online or offline, is read as they mean it."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from timm.data import create_transform
from torch.testing import assert_close

from lisa_models.errors import InputError
from lisa_models.models.folder import save_model_folder
from tests.convert.teachers import LABELS, edit_config, load_teacher, randomise, save_timm, save_transformers
from tests.models.small import create


def assert_near(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=1e-4)


def load(folder):
    return load_teacher(str(folder))


@pytest.fixture
def x():
    return torch.randn(2, 3, 16, 16)


def test_a_partial_patch_is_padded_where_the_teacher_pads(tmp_path):
    original, x = save_timm(tmp_path, dynamic_img_size=True, dynamic_img_pad=True), torch.randn(2, 3, 18, 23)
    assert_near(load(tmp_path).model(x), original(x))


def test_a_teacher_whose_pooling_was_changed_keeps_its_norm(tmp_path, x):
    original = save_timm(tmp_path)
    original.reset_classifier(4, "avg")
    timm.models.save_for_hf(randomise(original), tmp_path, safe_serialization=True)
    assert_near(load(tmp_path).model(x), original(x))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"2": "yak", "0": "cat", "1": "dog"}, ["cat", "dog", "yak"]),
        ({"0": "cat", "2": "yak"}, ["cat", "1", "yak"]),
    ],
)
def test_timms_class_names_may_be_a_mapping(names, expected, tmp_path):
    save_timm(tmp_path)
    edit_config(tmp_path, label_names=names, label_descriptions={name: f"a {name}" for name in expected})
    assert load(tmp_path).class_names == expected


def test_a_timm_model_saved_by_transformers(tmp_path, x):
    config = transformers.TimmWrapperConfig(
        architecture="test_vit", id2label=LABELS, problem_type="multi_label_classification"
    )
    config.model_args = {"img_size": 16, "patch_size": 4, "depth": 1}
    original = randomise(transformers.TimmWrapperForImageClassification(config))
    config.pretrained_cfg = original.timm_model.pretrained_cfg
    original.save_pretrained(tmp_path, max_shard_size="50KB")
    teacher = load(tmp_path)
    assert_near(teacher.model(x), original(x).logits)
    assert teacher.class_names == list(LABELS.values()) and teacher.multi_label


@pytest.mark.parametrize("architecture", ["SiglipModel", "SiglipVisionModel", "SiglipForImageClassification"])
def test_siglip(architecture, tmp_path):
    original, x = save_transformers(tmp_path, architecture), torch.randn(2, 3, 16, 24)
    ours = load(tmp_path).model
    if ours.num_classes:
        assert_near(ours(x), original(x, interpolate_pos_encoding=True).logits)
    else:
        tower = getattr(original, "vision_model", original)
        assert_near(ours(x), tower(x, interpolate_pos_encoding=True).pooler_output)


def test_mae_without_its_masking_and_decoder(tmp_path, x):
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 8}
    original = save_transformers(tmp_path, "ViTMAEForPreTraining", mask_ratio=0.0, **decoder)
    wanted = original.vit(x, noise=torch.arange(16.0).expand(2, -1)).last_hidden_state
    assert_near(load(tmp_path).model.forward_features(x), wanted)


def test_what_the_head_means_is_kept(tmp_path):
    save_transformers(tmp_path)
    assert not load(tmp_path).multi_label
    edit_config(tmp_path, problem_type="multi_label_classification")
    assert load(tmp_path).multi_label
    edit_config(tmp_path, problem_type="regression")
    assert not load(tmp_path).multi_label and load(tmp_path).regression


def test_class_names_of_another_head_are_refused(tmp_path):
    save_transformers(tmp_path)
    edit_config(tmp_path, id2label={"0": "cat", "1": "dog"})
    with pytest.raises(InputError, match="names 2 classes, and its weights have 3"):
        load(tmp_path)


@pytest.mark.parametrize("lost", ["projection.bias", "0.attention.output.dense.bias", "classifier."])
def test_a_lost_tensor_is_not_taken_for_an_absent_one(lost, tmp_path):
    save_transformers(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in state.items() if lost not in name}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="lack"):
        load(tmp_path)


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    original = save_transformers(tmp_path)
    peft.get_peft_model(original, peft.LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"holds an adapter.*merge_and_unload"):
        load(tmp_path)


def test_a_lost_shard_is_named(tmp_path):
    save_transformers(tmp_path, saving={"max_shard_size": "20KB"})
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(InputError, match="lacks model-00002"):
        load(tmp_path)


def test_a_config_may_leave_out_its_defaults(tmp_path, x):
    original = save_transformers(tmp_path, hidden_size=24, num_attention_heads=12)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["num_attention_heads"]
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert_near(load(tmp_path).model(x), original(x).logits)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        (
            "preprocessor_config.json",
            {"image_processor_type": "BitImageProcessor", "size": 20, "crop_size": 16},
        ),
        ("preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 16}),
        ("processor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 16}),
    ],
)
def test_the_processor_decides_and_not_the_models_type(file, settings, tmp_path):
    save_transformers(tmp_path, "ViTModel" if "crop_size" in settings else "Dinov2Model")
    settings = settings | {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    (tmp_path / file).write_text(json.dumps(settings if "pre" in file else {"image_processor": settings}))
    processor = getattr(transformers, settings["image_processor_type"]).from_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))
    ours = create_transform(**load(tmp_path).preprocessing)(image)
    assert_close(ours, processor(image, return_tensors="pt").pixel_values[0], rtol=0, atol=0.04)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_cached_teacher_loads_offline_without_a_processor(weights, tmp_path, monkeypatch, x):
    entry, commit = tmp_path / "models--nobody--cached", "0" * 40
    snapshot = entry / "snapshots" / commit
    original = save_transformers(snapshot)
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(commit)
    if weights.endswith(".bin"):
        torch.save(safetensors.torch.load_file(snapshot / "model.safetensors"), snapshot / weights)
        (snapshot / "model.safetensors").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert_near(load("nobody/cached").model(x), original(x).logits)


def test_one_of_our_folders_is_a_teacher_without_a_warning(tmp_path, caplog, x):
    original = randomise(create("deit", attention="softmax"))
    save_model_folder(original, tmp_path, preprocessing={"pixel_range": (0, 4095)}, multi_label=True)
    teacher = load(tmp_path)
    assert not caplog.records
    assert_near(teacher.model(x), original(x))
    assert teacher.multi_label and teacher.preprocessing["pixel_range"] == (0, 4095)

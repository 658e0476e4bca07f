"""`pretrained=True`, against transformers running the same files."""

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image
from torch.testing import assert_close

from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.convert.teachers import LABELS, randomise
from tests.training.commands import lisa

DINO = {"image_size": 518, "patch_size": 14}
# The published configs, but for their width and depth.
COPIES = {
    "lisa_vit_small_patch14_dinov2": ("Dinov2Model", DINO),
    "lisa_vit_large_patch14_reg4_dinov2": ("Dinov2WithRegistersModel", DINO),
    "lisa_vit_base_patch16_224": ("ViTForImageClassification", {"id2label": LABELS}),
    "lisa_vit_base_patch16_siglip": ("SiglipVisionModel", {}),
}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a narrow copy where the Hub's cache would hold the real one. Gives it, and a way to open ours."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(name):
        architecture, settings = COPIES[name]
        kind = getattr(transformers, architecture)
        shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        original = randomise(kind(kind.config_class(**shape, **settings)))
        entry = tmp_path / f"models--{timm.get_pretrained_cfg(name).hf_hub_id.replace('/', '--')}"
        original.save_pretrained(entry / "snapshots" / ("0" * 40))
        (entry / "refs").mkdir()
        (entry / "refs/main").write_text("0" * 40)
        ours = {"embed_dim": 16, "depth": 2, "num_heads": 2, "cache_dir": tmp_path}
        return original, lambda **options: timm.create_model(name, pretrained=True, **ours, **options).eval()

    return publish


@torch.no_grad()
def assert_same_answers(ours, original, x, tolerance=1e-4):
    extra = {} if "dinov2" in original.config.model_type else {"interpolate_pos_encoding": True}
    answer = original(x, **extra, output_hidden_states=True)
    wanted = answer.logits if ours.num_classes else answer.pooler_output
    assert_close(ours(x), wanted, rtol=0, atol=tolerance)
    (patches,) = ours.get_intermediate_layers(x)
    wanted = answer.hidden_states[-1][:, ours.num_prefix_tokens :]
    assert_close(patches, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


@pytest.mark.parametrize("name", COPIES)
def test_each_layout_equals_transformers(name, publish, tmp_path, caplog):
    original, create = publish(name)
    model = create(num_classes=3 if name.endswith("224") else None)
    assert not [record for record in caplog.records if record.name.startswith("lisa_models")]
    assert model.resolved_options()["attention"] == "landmark"
    save_model_folder(model, tmp_path / "saved")
    saved = load_model_folder(tmp_path / "saved")
    for size in [(224, 224), (112, 336)]:
        assert_same_answers(model, original, torch.randn(1, 3, *size))
        assert_same_answers(saved, original, torch.randn(1, 3, *size))
    assert saved.pretrained_cfg["license"] == "apache-2.0"
    assert saved.pretrained_cfg.get("label_names") == (list(LABELS.values()) if model.num_classes else None)


@pytest.mark.parametrize("name", ["lisa_vit_small_patch14_dinov2", "lisa_vit_base_patch16_siglip"])
def test_other_heads_sizes_and_attentions_keep_the_weights(name, publish):
    create, x = publish(name)[1], torch.randn(1, 3, 112, 224)
    wanted = create().forward_intermediates(x, 1, intermediates_only=True)
    assert_close(create(features_only=True, out_indices=[-1])(x), wanted)
    for options in (
        {"num_classes": 5, "global_pool": "avg"},
        {"img_size": 448},
        {"attention": "lisa_landmark"},
    ):
        assert_close(create(**options).forward_intermediates(x, 1, intermediates_only=True), wanted)


def test_the_list_names_publishers_and_licences():
    rows = [line.split() for line in lisa("list", "small*reg4").out.splitlines()]
    name = "lisa_vit_small_patch14_reg4_dinov2"
    assert [name, "facebook/dinov2-with-registers-small", "apache-2.0"] in rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lisa_vit_small_patch14_dinov2", "AutoModel"),
        ("lisa_vit_small_patch14_reg4_dinov2", "AutoModel"),
        ("lisa_vit_base_patch16_224", "AutoModelForImageClassification"),
        ("lisa_vit_base_patch16_siglip", "SiglipVisionModel"),
    ],
)
def test_the_published_weights_preprocessing_and_licence(name, kind):
    model = timm.create_model(name, pretrained=True).eval()
    repository = model.pretrained_cfg["hf_hub_id"]
    original = getattr(transformers, kind).from_pretrained(repository).eval()
    blobs = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    image = Image.fromarray(blobs).resize((384, 256), Image.Resampling.BICUBIC)
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    assert_close(x, processor(image, return_tensors="pt").pixel_values, rtol=0, atol=0.04)
    assert_same_answers(model, original, x)
    assert_same_answers(model, original, torch.randn(1, 3, 112, 336))
    assert model.pretrained_cfg["license"] == ModelCard.load(repository).data.license

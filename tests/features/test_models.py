"""Every kind of model gives what its own library computes."""

import json
import shutil
import sys

import pytest
import timm
import torch
import transformers
from PIL import Image

from lisa_models import FeatureExtractor, extract_features, linearize
from lisa_models.errors import InputError
from lisa_models.models.folder import save_model_folder
from lisa_models.ops import record_landmarks
from lisa_models.swap.linearize import describe_attention
from tests.convert.teachers import TIMM_SHAPE, edit_config, randomise, save_timm, save_transformers
from tests.features.support import by_transformers, close, noise, pixels
from tests.models import small
from tests.swap.tiny import OPTIONS, by_hand

pytestmark = pytest.mark.filterwarnings("ignore:.*no preprocessor_config", "error:this attention stays exact")
PICTURE, GRID = noise(96, 112), (24, 28)
RESIZE = {"interpolate_pos_encoding": True}
MEAN, STD = [0.1, 0.5, 0.7], [0.2, 0.3, 0.4]


def both_attentions(folder, oracle):
    """`oracle()` gives the tensors. Its fused softmax is then replaced by hand, which must show."""
    with torch.no_grad():
        exact = oracle()
        with by_hand(), record_landmarks() as measured:
            linear = oracle()
    assert (exact["patches"] - linear["patches"]).abs().max() > 1e-3
    for wanted, options in ((exact, {"attention": "softmax"}), (linear, {"model_kwargs": OPTIONS})):
        found, record = extract_features(folder, PICTURE, layers=[0, -1], **options)
        close(found, wanted)
        assert record["settings"]["attention"] == options.get("attention", "landmark")
        assert record["settings"]["attention_options"] == options.get("model_kwargs", {})
        measures = pytest.approx((measured.error, measured.work), rel=1e-2)
        assert (record["error"], record["work"]) == (measures if wanted is linear else (None, None))


def as_map(tokens, prefix):
    return tokens[0, prefix:].unflatten(0, GRID)


@pytest.mark.parametrize(
    ("architecture", "changes", "prefix", "pooler", "inputs"),
    [
        ("Dinov2Model", {}, 1, True, {}),
        ("Dinov2Model", {"use_swiglu_ffn": True}, 1, True, {}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, 4, True, {}),
        ("DINOv3ViTModel", {"num_register_tokens": 2}, 3, True, {}),
        ("ViTForImageClassification", {}, 1, False, RESIZE),
        ("DeiTModel", {}, 2, False, RESIZE),
        ("ViTMAEModel", {"mask_ratio": 0.0}, 1, False, RESIZE | {"noise": torch.arange(672.0)[None]}),
        ("SiglipModel", {}, 0, True, RESIZE),
        ("CLIPModel", {}, 1, True, RESIZE),
    ],
)
def test_transformers_folders(architecture, changes, prefix, pooler, inputs, tmp_path):
    model = save_transformers(tmp_path, architecture, **changes)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    tower = getattr(model, "vision_model", getattr(model, "vit", model))

    def oracle():
        output = tower(pixels(PICTURE, MEAN, STD), output_hidden_states=True, **inputs)
        return {
            "patches": as_map(output.last_hidden_state, prefix),
            "patches.0": as_map(output.hidden_states[1], prefix),
            "pooled": output.pooler_output[0] if pooler else output.last_hidden_state[0, 0],
        }

    both_attentions(tmp_path, oracle)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "eva02_tiny_patch14_224", "lisa_vit_tiny"])
def test_timm_folders(name, tmp_path):
    changes = {"attention": "softmax"} if name.startswith("lisa_") else {"dynamic_img_size": True}
    model = save_timm(tmp_path, name, **changes)

    def oracle():
        x = pixels(PICTURE, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        tokens, (first,) = model.forward_intermediates(x, [0])
        pooled = model.forward_head(tokens, pre_logits=True)[0]
        return {"patches": as_map(tokens, 1), "patches.0": first[0].permute(1, 2, 0), "pooled": pooled}

    both_attentions(tmp_path, oracle)


@pytest.mark.parametrize(
    ("family", "options"),
    [("pvt", {}), ("pvt", {"attention": "softmax"}), ("swin", {}), ("biformer", {"global_pool": "max"})],
)
def test_pyramids_give_each_stage_at_its_own_stride(family, options, tmp_path):
    model, picture = small.perturbed(small.create(family, **options)), noise(64, 96)
    save_model_folder(model, tmp_path)
    with torch.no_grad():
        final, (first, last) = model.forward_intermediates(pixels(picture), [0, 3], norm=True)
        maps = {"patches.0": first[0].permute(1, 2, 0), "patches": last[0].permute(1, 2, 0)}
        close(
            extract_features(tmp_path, picture, layers=[0, 3], precision="fp32")[0],
            maps | {"pooled": model.forward_head(final, pre_logits=True)[0]},
        )
    found, record = extract_features(tmp_path, noise(33, 50), layers=[1, 0])
    assert found["patches.0"].shape[:2] == (9, 13) and found["patches"].shape[:2] == (5, 7)
    assert record["maps"]["patches"] == {"layer": 1, "stride": 8, "cell_size": [8, 8]}
    assert record["padding"] == [31, 14]


def test_a_folder_keeps_the_attention_that_it_was_trained_with(tmp_path):
    model, picture = small.perturbed(small.create("deit", in_chans=1)), noise(16, 24)
    save_model_folder(model, tmp_path, preprocessing={"mean": [0.3], "std": [0.2]})
    found, record = extract_features(tmp_path, picture)
    tokens = model.forward_features(pixels(picture.convert("L"), [0.3], [0.2]))[0]
    close(found, {"patches": tokens[1:].unflatten(0, (2, 3)), "pooled": tokens[0]})
    assert record["settings"]["attention"] == "lisa"
    for options in ({"attention": "softmax"}, {"attention": "landmark"}, {"tolerance": 0.1}):
        with pytest.raises(InputError, match="saved with, 'lisa'"):
            extract_features(tmp_path, picture, **options)


def test_a_landmark_folder_keeps_the_options_that_are_not_given(tmp_path):
    save_model_folder(small.create("deit", attention="landmark", blocks=[1], **OPTIONS), tmp_path)
    settings = extract_features(tmp_path, PICTURE, tolerance=6)[1]["settings"]
    assert settings["attention_options"] == OPTIONS | {"tolerance": 6, "blocks": [1]}


@pytest.mark.parametrize("kind", ["timm", "ours", "Dinov2Model", "ViTForImageClassification", "CLIPModel"])
def test_a_model_object_gives_what_its_folder_does_and_stays_as_it_is(kind, tmp_path):
    if kind in ("timm", "ours"):
        model = (
            save_timm(tmp_path)
            if kind == "timm"
            else save_timm(tmp_path, "lisa_vit_tiny", attention="softmax")
        )
    else:
        model = type(save_transformers(tmp_path, kind)).from_pretrained(tmp_path)
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    before = repr(model.train())
    extractor = FeatureExtractor(model, layers=[0, 1], model_kwargs=OPTIONS)
    assert model.training and repr(model) == before and "landmark" not in describe_attention(model)
    next(model.parameters()).data.zero_()
    found, record = extractor(PICTURE)
    close(found, extract_features(tmp_path, PICTURE, layers=[0, 1], model_kwargs=OPTIONS)[0])
    assert record["error"] > 0 and record["settings"]["model"] == type(model).__name__


@torch.no_grad()
def test_an_object_keeps_an_attention_that_it_was_given_to_train(tmp_path):
    model, picture = linearize(save_timm(tmp_path, dynamic_img_size=True), "lisa"), noise(16, 24)
    found, record = extract_features(model, picture)
    close(found["pooled"], model.forward_features(pixels(picture, [0.5], [0.5]))[0, 0])
    assert record["settings"]["attention"] == "lisa"


def test_objects_that_cannot_serve_are_refused(original, tmp_path):
    fixed = save_timm(tmp_path, "eva02_tiny_patch14_224")
    for model, cause in {
        original: "mean and std",
        fixed: "dynamic_img_size",
        torch.nn.ReLU(): "no ViT",
    }.items():
        with pytest.raises(InputError, match=cause):
            FeatureExtractor(model)


def test_a_plain_vit_needs_no_transformers(dino, original, monkeypatch):
    wanted = by_transformers(original, PICTURE)
    monkeypatch.setitem(sys.modules, "transformers", None)
    close(extract_features(dino, PICTURE)[0], wanted)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lisa_pvt_tiny", "features would be random"),
        ("lisa_vit_small", "features would be random"),
        ("vit_huge_patch14_xp_224", "features would be random"),
        ("lisa_vit_smal_patch14_dinov2", "unknown model .* Did you mean lisa_vit_small_patch14_dinov2"),
        ("resnet18", "ResNet holds no ViT"),
    ],
)
def test_names_that_cannot_serve_are_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        extract_features(name, PICTURE)


def test_missing_weights_are_not_made_up(dino, tmp_path):
    config = transformers.AutoConfig.from_pretrained(shutil.copytree(dino, tmp_path / "deeper"))
    config.num_hidden_layers += 1
    config.save_pretrained(tmp_path / "deeper")
    with pytest.raises(InputError, match="lack"):
        extract_features(tmp_path / "deeper", PICTURE)


def test_oblong_patches_are_refused(tmp_path):
    save_timm(tmp_path, patch_size=(4, 2))
    with pytest.raises(InputError, match="square patches"):
        extract_features(tmp_path, PICTURE)


@pytest.mark.parametrize(
    ("gain", "dtype", "cause"), [(1e6, "fp16", "overflows fp16"), (torch.nan, "fp32", "finite")]
)
def test_numbers_that_cannot_be_stored_are_refused(gain, dtype, cause, tmp_path):
    model = randomise(timm.create_model("lisa_vit_tiny", depth=1, embed_dim=12, patch_size=8, img_size=16))
    model.norm.weight.data *= gain
    save_model_folder(model, tmp_path)
    with pytest.raises(InputError, match=cause):
        extract_features(tmp_path, PICTURE, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "lisa_vit_small_patch14_dinov2"])
def test_published_weights(name):
    picture = noise(5, 8).resize((322, 196), Image.Resampling.BICUBIC)
    wanted = by_transformers(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), picture, 14)
    found = extract_features(name, picture, attention="softmax", precision="fp32")[0]
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_options_that_a_timm_folder_leaves_to_its_caller(tmp_path):
    """Layer scale shows in the weights. The activation does not."""
    save_timm(tmp_path / "whole", init_values=0.3, act_layer="relu")
    save_timm(tmp_path / "bare", init_values=0.3, act_layer="relu")
    edit_config(tmp_path / "bare", model_args=TIMM_SHAPE | {"num_classes": 3})
    wanted = extract_features(tmp_path / "whole", PICTURE)[0]
    found, record = extract_features(tmp_path / "bare", PICTURE, model_kwargs={"act_layer": "relu"})
    assert torch.equal(found["patches"], wanted["patches"]) and record["settings"]["model"] == "bare"
    assert not torch.equal(extract_features(tmp_path / "bare", PICTURE)[0]["patches"], wanted["patches"])
    with pytest.raises(InputError, match="unexpected keyword argument 'landmark'"):
        extract_features(tmp_path / "bare", PICTURE, model_kwargs={"landmark": 8})

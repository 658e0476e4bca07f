"""Which models `linearize` takes, which parts of them it changes, and what it refuses."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from timm.models.vision_transformer import ParallelScalingBlock, ParallelThingsBlock, ResPostBlock

from lisa_models import linearize
from lisa_models.errors import InputError
from lisa_models.pictures.reading import read_image
from tests.manual import run_snippets
from tests.swap import tiny
from tests.swap.tiny import GRID, OPTIONS, by_hand, close, expected, features, pictures

pytestmark = pytest.mark.filterwarnings("error:this attention stays exact")
RESIZE = {"interpolate_pos_encoding": True}


def check(model, prefix, **inputs):
    x = pictures()
    exact, wanted = features(model, x, **inputs), expected(model, x, prefix, **inputs)
    kind, state = type(model), copy.deepcopy(model.state_dict())
    assert linearize(model, **OPTIONS) is model and type(model) is kind
    close(features(model, x, **inputs), wanted)
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(features(linearize(model, "softmax"), x, **inputs), exact)


@pytest.mark.parametrize(
    ("name", "changes", "prefix"),
    [
        ("vit_tiny_patch16_224", {}, 1),
        ("vit_tiny_patch16_224", {"qk_norm": True, "block_fn": ResPostBlock}, 1),
        ("vit_tiny_patch16_224", {"block_fn": ParallelScalingBlock}, 1),
        ("vit_tiny_patch16_224", {"block_fn": ParallelThingsBlock}, 1),
        ("vit_tiny_patch16_224", {"dynamic_img_size": False, "img_size": (20, 36)}, 1),
        ("deit_tiny_distilled_patch16_224", {}, 2),
        ("vit_giant_patch14_reg4_dinov2", {"mlp_ratio": 2}, 5),  # SwiGLU
        ("vit_base_patch16_siglip_224", {}, 0),
        ("eva02_tiny_patch14_224", {}, 1),
        ("eva02_base_patch14_224", {}, 1),
        ("vit_small_patch16_dinov3", {}, 5),
        ("vit_pe_core_tiny_patch16_384", {}, 1),
        ("lisa_vit_tiny", {"attention": "softmax", "reg_tokens": 2}, 3),
    ],
)
def test_timm(name, changes, prefix):
    check(tiny.from_timm(name, **changes), prefix)


@pytest.mark.parametrize(
    ("name", "changes", "prefix", "inputs"),
    [
        ("Dinov2Model", {}, 1, {}),
        ("Dinov2Model", {"use_swiglu_ffn": True}, 1, {}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, 4, {}),
        ("DINOv3ViTModel", {"num_register_tokens": 4}, 5, {}),
        ("DINOv3ViTModel", {"num_register_tokens": 0, "use_gated_mlp": True}, 1, {}),
        ("ViTModel", {}, 1, RESIZE),
        ("DeiTModel", {}, 2, RESIZE),
        ("ViTMSNModel", {}, 1, RESIZE),
        ("IJepaModel", {}, 0, RESIZE),
        ("DPTModel", {}, 1, {}),
        ("CLIPVisionModel", {}, 1, RESIZE),
        ("SiglipVisionModel", {}, 0, RESIZE),
        ("OwlViTVisionModel", {}, 1, RESIZE),
        ("Owlv2VisionModel", {}, 1, RESIZE),
    ],
)
def test_transformers(name, changes, prefix, inputs):
    check(tiny.from_transformers(name, **changes), prefix, **inputs)


def test_depth_anything():
    backbone = transformers.Dinov2Config(**tiny.VISION, out_indices=[1, 2], reshape_hidden_states=False)
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        patch_size=tiny.PATCH,
        reassemble_hidden_size=16,
        reassemble_factors=[2, 1],
        neck_hidden_sizes=[4, 4],
        fusion_hidden_size=8,
    )
    model, x = tiny.sharpened(transformers.DepthAnythingForDepthEstimation(config)), pictures()
    model.head.activation2 = torch.nn.Identity()  # random weights may give no positive depth
    with by_hand():
        wanted = model(x).predicted_depth
    assert not torch.allclose(model(x).predicted_depth, wanted, atol=1e-2)
    close(linearize(model, **OPTIONS)(x).predicted_depth, wanted)


@pytest.mark.parametrize(("name", "prefix"), [("CLIPModel", 1), ("SiglipModel", 0)])
def test_text_towers_and_pooling_heads_stay_exact(name, prefix):
    model, x = tiny.with_text(name), pictures()
    words = torch.randint(2, 8, (2, prefix + GRID[0] * GRID[1]))  # as many tokens as the picture has
    words[:, -1] = 8
    exact, head = model(words, x, **RESIZE), copy.deepcopy(getattr(model.vision_model, "head", None))
    with by_hand(prefix=prefix):
        wanted = model.vision_model(x, **RESIZE).last_hidden_state
    result = linearize(model, **OPTIONS)(words, x, **RESIZE)
    assert torch.equal(result.text_embeds, exact.text_embeds)
    assert not torch.allclose(result.image_embeds, exact.image_embeds, atol=1e-4)
    close(result.vision_model_output.last_hidden_state, wanted)
    if name == "SiglipModel":
        close(result.vision_model_output.pooler_output, head(wanted))


def test_mae_is_served_through_its_shuffle():
    model, x = tiny.from_transformers("ViTMAEModel", mask_ratio=0.0), pictures()
    in_order = torch.arange(GRID[0] * GRID[1]).expand(2, -1).float()
    wanted = expected(model, x, noise=in_order, **RESIZE)
    result = linearize(model, **OPTIONS)(x, **RESIZE)
    assert not torch.equal(result.ids_restore[0], result.ids_restore[1])
    for picture, places in enumerate(result.ids_restore):
        close(result.last_hidden_state[picture, F.pad(places + 1, (1, 0))], wanted[picture])


def test_cross_attention_stays_exact():
    encoder = tiny.from_transformers("ViTModel")
    config = transformers.BertConfig(**tiny.TEXT, vocab_size=9, is_decoder=True, add_cross_attention=True)
    decoder = tiny.sharpened(transformers.BertLMHeadModel(config))
    model = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    x, words = pictures(), torch.randint(9, (2, 1 + GRID[0] * GRID[1]))
    wanted = decoder(words, encoder_hidden_states=expected(encoder, x, **RESIZE)).logits
    close(linearize(model, **OPTIONS)(x, decoder_input_ids=words, **RESIZE).logits, wanted)


def test_the_grid_includes_padded_patches():
    model, x = tiny.from_timm(dynamic_img_pad=True), pictures()[:, :, :-1, :-1]
    with by_hand():
        wanted = model(x)
    close(linearize(model, **OPTIONS)(x), wanted)


def test_a_vit_inside_another_model():
    maps = tiny.from_timm(features_only=True, out_indices=[1])
    model, x = torch.nn.ModuleDict({"maps": maps, "words": torch.nn.MultiheadAttention(8, 2)}), pictures()
    with by_hand():
        wanted = maps(x)
    close(linearize(model, **OPTIONS).maps(x), wanted)


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: timm.create_model("resnet10t"), "ResNet has no attention"),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(1, 2, 1, 1)), "shift mask"),
        (lambda: timm.create_model("beit_base_patch16_224", depth=1), "relative position bias"),
        (lambda: timm.create_model("naflexvit_base_patch16_gap", depth=1), "NaFlex"),
        (lambda: timm.create_model("vit_tiny_patch16_224", depth=1, attn_layer="diff"), "DiffAttention"),
        (lambda: timm.create_model("lisa_deit_tiny", depth=1), "linear already"),
        (lambda: timm.create_model("lisa_pvt_tiny"), "when it is created"),
        (lambda: tiny.from_transformers("Siglip2VisionModel"), "NaFlex"),
        (lambda: tiny.from_transformers("VideoMAEModel"), "video"),
        (lambda: tiny.from_transformers("YolosModel", image_size=[16, 16]), "YolosModel has no attention"),
        (lambda: tiny.from_transformers("ViTMAEModel"), r"drops 75%.*mask_ratio=0\.0"),
        (lambda: tiny.with_text("CLIPModel").text_model, "has no attention"),
    ],
)
def test_refused_by_name(build, cause):
    with pytest.raises(InputError, match=cause):
        linearize(on_meta(build))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "inputs"),
    [
        ("facebook/dinov2-small", {}, {}),
        ("google/vit-base-patch16-224", {}, RESIZE),
        ("google/siglip-base-patch16-224", {}, RESIZE),
        ("facebook/vit-mae-base", {"mask_ratio": 0.0}, RESIZE),
    ],
)
@torch.no_grad()
def test_published_models(name, changes, inputs, real_data):
    whole = transformers.AutoModel.from_pretrained(name, **changes)
    tower = getattr(whole, "vision_model", whole)
    photograph = read_image(min((real_data / "coco-mini").rglob("*.jpg")))

    def run(size):
        torch.manual_seed(0)  # MAE's shuffle
        x = torch.frombuffer(bytearray(photograph.resize(size).tobytes()), dtype=torch.uint8)
        return features(tower, x.view(1, size[1], size[0], 3).permute(0, 3, 1, 2) / 127.5 - 1, **inputs)

    small, large = run((224, 224)), run((448, 336))
    linearize(whole, exact_below=500)
    assert torch.equal(run((224, 224)), small)
    result = run((448, 336))
    assert not torch.allclose(result, large, atol=1e-3)
    assert F.cosine_similarity(result, large, dim=-1).mean() > 0.9
    if "mae" not in name:  # the oracle knows nothing of its shuffle
        linearize(whole, "softmax")
        grid = (336 // tower.config.patch_size, 448 // tower.config.patch_size)
        with by_hand(grid, prefix=result.shape[1] - grid[0] * grid[1], options={"exact_below": 0}):
            close(result, run((448, 336)))


@pytest.mark.parametrize("published", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_manual(published, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if published:
        read_image(min((request.getfixturevalue("real_data") / "coco-mini").rglob("*.jpg"))).save("photo.jpg")
    else:  # a folder of the same name spares the download
        config = transformers.Dinov2Config(hidden_size=384, num_hidden_layers=2, num_attention_heads=6)
        transformers.Dinov2Model(config).save_pretrained("facebook/dinov2-small")
        transformers.BitImageProcessor().save_pretrained("facebook/dinov2-small")
        Image.radial_gradient("L").convert("RGB").save("photo.jpg")
    names = run_snippets("docs/swap.md")
    assert names["tokens"].shape == (1, 1 + 48 * 64, 384)
    close(names["same_tokens"], names["tokens"])
    assert [type(block.attn).__name__ for block in names["hybrid"].blocks[7:9]] == [
        "LiSAAttention",
        "Attention",
    ]

"""Which models `linearize` takes, which parts of them it changes, and what it refuses."""

import copy
import json
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from timm.models.vision_transformer import ParallelScalingBlock, ParallelThingsBlock
from torch import nn
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as omni
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

from lisa_models import linearize
from lisa_models.errors import InputError
from lisa_models.ops import record_landmarks
from lisa_models.pictures.reading import read_image
from lisa_models.swap.linearize import describe_attention
from tests.manual import run_snippets
from tests.swap import tiny
from tests.swap.tiny import OPTIONS, TOKENS, by_hand, close, expected, features, pictures

pytestmark = pytest.mark.filterwarnings("error:this attention stays exact")
RESIZE = {"interpolate_pos_encoding": True}


def smooth(*shape):
    """Neighbours along the last two dimensions are alike, as in a photograph."""
    coarse = torch.randn(*shape[:-2], 4, 4).flatten(0, -3)[None]
    return F.interpolate(coarse, shape[-2:], mode="bicubic").view(shape)


def patches(rows, columns, width):
    return smooth(1, 3, rows, columns).flatten(2).mT @ torch.randn(3, width) / 3**0.5


def qwen2_vl():
    sizes = {"depth": 2, "embed_dim": 32, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    model = qwen.Qwen2VisionTransformerPretrainedModel._from_config(qwen.Qwen2VLVisionConfig(**sizes))
    x, grids = (
        torch.cat([patches(40, 40, 24)[0], patches(4, 6, 24)[0]]),
        torch.tensor([[1, 40, 40], [1, 4, 6]]),
    )
    return model, lambda: model(x, grids).last_hidden_state


def videomae():
    model, x = tiny.from_transformers("VideoMAEModel", image_size=40, num_frames=8), smooth(1, 8, 3, 40, 40)
    return model, lambda: model(x).last_hidden_state


def vjepa2():
    sizes = {
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "crop_size": 40,
        "patch_size": 2,
    }
    predictor = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    model, x = (
        transformers.VJEPA2Model(transformers.VJEPA2Config(**sizes, **predictor)),
        smooth(1, 8, 3, 40, 40),
    )
    return model, lambda: model(x, skip_predictor=True).last_hidden_state


def naflex_in_transformers():
    model, real = tiny.from_transformers("Siglip2VisionModel"), torch.arange(1600)[None] < 38 * 40
    x, grids = patches(40, 40, 12), torch.tensor([[38, 40]])
    return model, lambda: model(x, real.long(), grids).last_hidden_state


def naflex_in_timm():
    """Its mask hides the padded queries too."""
    sizes = {"patch_size": 2, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model, places = timm.create_model("naflexvit_base_patch16_gap", **sizes), torch.arange(1600)[None]
    real = places < 38 * 40
    x, coordinates = patches(40, 40, 12), torch.stack([places // 40, places % 40], -1) * real[..., None]
    return model, lambda: model.forward_features(x, coordinates, real)["patches"]


def sam():
    model, x = (
        tiny.from_transformers("SamVisionModel", image_size=80, mlp_dim=16, global_attn_indexes=[0, 1]),
        smooth(1, 3, 80, 80),
    )
    return model, lambda: model(x).last_hidden_state


def sam2():
    config = transformers.Sam2HieraDetConfig(
        hidden_size=16,
        num_query_pool_stages=1,
        blocks_per_stage=[3, 1],
        embed_dim_per_stage=[16, 32],
        num_attention_heads_per_stage=[2, 2],
        window_size_per_stage=[8, 4],
        global_attention_blocks=[1, 2],
    )
    model, x = transformers.Sam2HieraDetModel(config), smooth(1, 3, 160, 160)
    return model, lambda: model(x).intermediate_hidden_states[0]


def diffusion_transformer():
    """The speech decoder of Qwen2.5-Omni, with blocks so long that its mask hides nothing."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8, "emb_dim": 2}
    speaker = {"enc_emb_dim": 2, "enc_dim": 2, "enc_channels": (4, 4, 4, 4, 12), "enc_attention_channels": 2}
    config = omni.Qwen2_5OmniDiTConfig(**sizes, **speaker, mel_dim=8, num_embeds=2, block_size=1600)
    model, x = omni.Qwen2_5OmniToken2WavDiTModel._from_config(config), patches(40, 40, 8)
    conditions = torch.randn(1, 20, 8), torch.zeros(1, 1600, 2), torch.zeros(1, 800, dtype=torch.long)
    return model, lambda: model(x, *conditions, torch.tensor(0.5), apply_cfg=False)


def torchvisions_vit():
    model, x = torchvision.models.VisionTransformer(80, 2, 2, 2, 16, 16), patches(1601, 1, 16)
    return model, lambda: model.encoder(x)


def torchs_encoder():
    model, x = tiny.torch_encoder(), patches(40, 40, 16)
    return model, lambda: model(x)


@pytest.mark.parametrize(
    "build",
    [
        qwen2_vl,
        videomae,
        vjepa2,
        naflex_in_transformers,
        naflex_in_timm,
        sam,
        sam2,
        diffusion_transformer,
        torchvisions_vit,
        torchs_encoder,
    ],
    ids=lambda build: build.__name__,
)
@torch.no_grad()
def test_other_families_are_approximated_and_come_near_softmax(build):
    model, run = build()
    for name, tensor in model.eval().named_parameters():  # sharp enough to matter, and with little noise
        if tensor.ndim > 1:
            tensor.normal_(std=0.02 if "pos" in name else tensor[0].numel() ** -0.5)
    exact = run()
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():  # which has no fast path
        attend = F.scaled_dot_product_attention
        patch.setattr(
            F, "scaled_dot_product_attention", lambda q, *args, **named: attend(0 * q, *args, **named)
        )
        effect = (run() - exact).norm()  # of attending at all, against taking the mean
    linearize(model)
    with record_landmarks() as record:
        result = run()
    assert len(record.calls) == 2 and record.work < 0.7 and 0 < record.error <= 0.08
    assert 0 < (result - exact).norm() < 0.1 * effect
    linearize(model, "softmax")
    assert torch.equal(run(), exact)


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (partial(tiny.from_timm, block_fn=ParallelScalingBlock), {}),
        (partial(tiny.from_timm, "vit_small_patch16_dinov3"), {}),
        (partial(tiny.from_timm, "vit_pe_core_tiny_patch16_384"), {}),
        (partial(tiny.from_timm, "lisa_vit_tiny", attention="softmax", reg_tokens=2), {}),
        (partial(tiny.from_transformers, "DINOv3ViTModel"), {}),
        (partial(tiny.from_transformers, "SiglipVisionModel"), RESIZE),
        (
            partial(tiny.from_transformers, "ViTMAEModel", mask_ratio=0.05),
            RESIZE | {"noise": torch.rand(1, 672)},
        ),
    ],
)
def test_only_the_product_changes(build, inputs):
    model, x = build(), pictures()
    exact, wanted = features(model, x, **inputs), expected(model, x, **inputs)
    kind, state = type(model), copy.deepcopy(model.state_dict())
    assert linearize(model, **OPTIONS) is model and type(model) is kind
    close(features(model, x, **inputs), wanted)
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(features(linearize(model, "softmax"), x, **inputs), exact)


@pytest.mark.parametrize("name", ["SamVisionModel", "SamHQVisionModel"])
def test_sams_bias_is_folded_exactly(name):
    """On 900 tokens, a tolerance that no level meets leaves exact softmax on the wider queries and keys."""
    model = tiny.from_transformers(name, mlp_dim=16, num_hidden_layers=1, global_attn_indexes=[0])
    layer, x = model.vision_encoder.layers[0].attn, torch.randn(2, 25, 36, 16)
    exact = layer(hidden_states=x)
    linearize(model, tolerance=1e-12, exact_below=0)
    with record_landmarks() as record:
        close(layer(hidden_states=x), exact)
    assert [call.keys for call in record.calls] == [900]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_with_padding(batch_first):
    model, x = tiny.torch_encoder(batch_first=batch_first), torch.randn(2, 800, 16)
    padded = torch.arange(800) >= torch.tensor([[800], [700]])

    def run(tokens=800):
        given = x[:, -tokens:] if batch_first else x[:, -tokens:].transpose(0, 1)
        return model(given, src_key_padding_mask=padded[:, -tokens:])

    with by_hand():
        wanted = run()
    with torch.no_grad():  # which turns the fast paths on
        small = run(120)
        linearize(model, **OPTIONS | {"exact_below": 121})
        close(run(), wanted)
        assert torch.equal(run(120), small)


def test_multihead_attention_across_two_sequences():
    model = tiny.sharpened(nn.MultiheadAttention(16, 2, kdim=4, vdim=4, add_bias_kv=True))
    q, k = torch.randn(900, 16), torch.randn(700, 4)
    exact = model(q, k, k)
    with by_hand():
        wanted = model(q, k, k, need_weights=False)[0]
    assert not torch.allclose(wanted, exact[0], atol=1e-2)
    close(linearize(model, **OPTIONS)(q, k, k, need_weights=False)[0], wanted)
    with pytest.warns(UserWarning, match="need_weights=False"):
        torch.testing.assert_close(model(q, k, k), exact, rtol=0, atol=0)


def product(*args, **named):
    return F.scaled_dot_product_attention(*args, **named)


class Processor:
    def __call__(self, *args, **named):
        return product(*args, **named)


class Indirect(nn.Module):
    """It reaches torch's function by a method, an object and a helper, as diffusers' layers do."""

    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, inputs):
        return self.attend(**inputs)

    def attend(self, *args, **named):
        return self.processor(*args, **named)


REAL = torch.arange(TOKENS) < 650


@pytest.mark.parametrize(
    ("queries", "keys", "named"),
    [
        ((), (), {"attn_mask": REAL[None]}),
        ((2,), (2,), {"scale": 0.1}),
        ((1, 4), (1, 2), {"enable_gqa": True}),
        ((1, 2), (1, 1), {"attn_mask": REAL[:, None] & REAL}),
        ((2, 1, 2), (2, 1, 2), {"attn_mask": REAL.log().repeat(TOKENS, 1)}),
    ],
)
def test_every_form_of_the_call(queries, keys, named):
    tokens = patches(TOKENS, 1, 8)[0]
    q, k, v = (tokens @ torch.randn(*leading, 8, 8) / 8**0.5 for leading in (queries, keys, keys))
    exact = F.scaled_dot_product_attention(q, k, v, **named)
    with record_landmarks() as record:
        result = linearize(Indirect(), **OPTIONS)({"query": q, "key": k, "value": v} | named)
    assert record.error > 0
    torch.testing.assert_close(result, exact, rtol=0, atol=0.02)


def test_a_causal_decoder_is_left_and_a_short_text_keeps_every_bit():
    encoder = tiny.from_transformers("ViTModel")
    config = transformers.BertConfig(**tiny.TEXT, vocab_size=9, is_decoder=True, add_cross_attention=True)
    decoder = tiny.sharpened(transformers.BertLMHeadModel(config))
    model = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    x, words = pictures(), torch.randint(9, (1, 20))
    wanted = decoder(words, encoder_hidden_states=expected(encoder, x, **RESIZE)).logits
    assert torch.equal(linearize(model, **OPTIONS)(x, decoder_input_ids=words, **RESIZE).logits, wanted)
    assert "2 of decoder.bert.encoder.layer.*.attention.self: left exact, because it is causal" in (
        describe_attention(model)
    )


def test_it_says_what_it_changed_and_what_it_left(caplog):
    model = tiny.from_timm("vit_base_patch16_siglip_224", depth=4)
    model.blocks[3].attn = timm.models.cait.TalkingHeadAttn(32, 2)
    linearize(model, "lisa", blocks=[0])
    with caplog.at_level("INFO", "lisa_models"), pytest.warns(UserWarning, match="TalkingHeadAttn computes"):
        linearize(model, blocks=[1, 2, 3], tolerance=0.04)
    assert caplog.messages == [describe_attention(model)]
    assert describe_attention(model).splitlines() == [
        "1 of blocks.*.attn: lisa",
        "2 of blocks.*.attn: landmark, tolerance=0.04, exact_below=1400",
        "1 of blocks.*.attn: left exact, because TalkingHeadAttn computes its softmax by hand",
        "1 of attn_pool: softmax",
    ]


def test_each_list_of_blocks_is_counted_by_itself():
    vit = tiny.from_timm(block_fn=ParallelThingsBlock, depth=3)
    model = linearize(nn.ModuleList([vit, tiny.torch_encoder(1)]), blocks=[2, -2])
    changed = [name for name, module in model.named_modules() if "landmark_swap" in vars(module)]
    assert changed == [f"0.blocks.{block}.attns.{branch}.attn" for block in (1, 2) for branch in (0, 1)]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: timm.create_model("resnet10t"), "ResNet has no attention"),
        (lambda: timm.models.cait.TalkingHeadAttn(8, 2), "softmax by hand"),
        (lambda: timm.create_model("lisa_deit_tiny", depth=1), "linear already"),
        (lambda: timm.create_model("lisa_pvt_tiny", attention="softmax"), "when it is created"),
        (lambda: transformers.GPT2Model(transformers.GPT2Config(n_layer=1)), "causal"),
    ],
)
def test_refused_by_name(build, cause):
    with torch.device("meta"), pytest.raises(InputError, match=cause):
        linearize(build())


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

    small, large = run((224, 224)), run((560, 448))
    linearize(whole, exact_below=500, tolerance=0.2)
    assert torch.equal(run((224, 224)), small)
    result = run((560, 448))
    assert not torch.equal(result, large)
    assert F.cosine_similarity(result, large, dim=-1).mean() > 0.9


@pytest.mark.slow
@torch.no_grad()
def test_published_sam(real_data):
    """Prints the manual's figures: each object's mask, from its box, against the mask under softmax."""
    model = transformers.SamModel.from_pretrained("facebook/sam-vit-base")
    processor, overlaps = transformers.SamProcessor.from_pretrained("facebook/sam-vit-base"), []
    coco = json.loads((real_data / "coco-mini/annotations/instances_val2017.json").read_text())
    for entry in coco["images"][:3]:
        boxes = [one["bbox"] for one in coco["annotations"] if one["image_id"] == entry["id"]]
        inputs = processor(
            read_image(real_data / "coco-mini/val2017" / entry["file_name"]),
            input_boxes=[[[x, y, x + width, y + height] for x, y, width, height in boxes]],
            return_tensors="pt",
        )
        masks = []
        for attention in ("softmax", "landmark"):
            with record_landmarks() as record:
                embedded = linearize(model, attention).get_image_embeddings(inputs["pixel_values"])
            logits = model(
                image_embeddings=embedded, input_boxes=inputs["input_boxes"], multimask_output=False
            ).pred_masks
            sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
            masks.append(processor.post_process_masks(logits, *sizes)[0].flatten(1))
        assert len(record.calls) == 4 and record.work < 0.7
        overlaps += ((masks[0] & masks[1]).sum(1) / (masks[0] | masks[1]).sum(1)).tolist()
    mean = sum(overlaps) / len(overlaps)
    print(f"{len(overlaps)} masks: mean IoU {mean:.3f}, worst {min(overlaps):.3f}")
    assert mean > 0.95


@pytest.mark.parametrize("published", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_manual(published, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if published:
        read_image(min((request.getfixturevalue("real_data") / "coco-mini").rglob("*.jpg"))).save("photo.jpg")
    else:  # a folder of the same name spares the download
        config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
        transformers.Dinov2Model(config).save_pretrained("facebook/dinov2-small")
        transformers.BitImageProcessor().save_pretrained("facebook/dinov2-small")
        Image.radial_gradient("L").convert("RGB").save("photo.jpg")
    names = run_snippets("docs/swap.md")
    assert names["tokens"].shape == (1, 1 + 48 * 64, 384 if published else 16)
    assert len(names["record"].calls) == (12 if published else 2)
    close(names["same_tokens"], names["tokens"])
    assert [type(block.attn).__name__ for block in names["hybrid"].blocks[7:9]] == [
        "LiSAAttention",
        "Attention",
    ]

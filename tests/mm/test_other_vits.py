"""LiSABackbone on published ViTs, on timm's own, and with an attention from outside the package."""

import pytest
import timm
import torch
from timm.models import save_for_hf
from torch import nn

import lisa_models
from lisa_models.errors import InputError
from lisa_models.layers import registry
from lisa_models.mm import LiSABackbone
from tests.mm.starting import said
from tests.mm.support import VIT_TEMPLATE, copy_template, logged, run_tool_here, shrunk, write_masks

SHAPE = {"embed_dim": 32, "depth": 4, "num_heads": 2, "img_size": 56}
FEW = {"tolerance": 10.0, "exact_below": 0}  # so that the coarsest approximation is taken
PLAIN = "vit_tiny_patch16_224"
VITS = [
    PLAIN,
    "vit_small_patch14_reg4_dinov2",
    "vit_base_patch16_clip_224",
    "vit_base_patch16_siglip_224",
    "deit_tiny_distilled_patch16_224",
    "eva02_tiny_patch14_224",
    "vit_small_patch16_dinov3",
]


def original(name, **options):
    """timm's model, with no tensor left at its starting value."""
    model = timm.create_model(name, **SHAPE | options, dynamic_img_size=True, dynamic_img_pad=True)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def loaded(name, checkpoint, **options):
    backbone = LiSABackbone(name, linearize=True, init_cfg={"checkpoint": checkpoint}, **SHAPE | options)
    backbone.init_weights()
    return backbone.eval()


def maps(model, images, indices):
    return [model.forward_intermediates(images, [index], intermediates_only=True)[0] for index in indices]


@pytest.mark.parametrize("name", VITS)
def test_a_timm_vit_keeps_its_weights_and_is_linearized(name, tmp_path):
    source, images, path = original(name), torch.randn(1, 3, 570, 630), tmp_path / "vit.pth"
    torch.save(source.state_dict(), path)
    exact = maps(source, images, (2, 0))
    torch.testing.assert_close(list(loaded(name, path, out_indices=(2, 0))(images)), exact, atol=1e-4, rtol=0)
    backbone = loaded(name, path, out_indices=(2, 0), with_cp=True, **FEW).train()
    outputs = backbone(images)
    assert not torch.allclose(outputs[0], exact[0], atol=1e-4)
    torch.testing.assert_close(list(outputs), maps(lisa_models.linearize(source, **FEW), images, (2, 0)))
    assert backbone.out_channels == [32, 32]
    sum(output.square().mean() for output in outputs).backward()
    assert [key for key, p in backbone.named_parameters() if p.grad is None] == []


def test_a_frozen_stem_includes_the_first_norm():
    backbone = LiSABackbone("vit_base_patch16_clip_224", frozen_stages=3, linearize=True, **SHAPE)
    assert {name[:14] for name, p in backbone.named_parameters() if p.requires_grad} == {"model.blocks.3"}


@pytest.mark.parametrize("name", [PLAIN, "lisa_vit_small_patch14_dinov2"])
def test_pretrained_weights_are_there_at_once_and_stay(name, tmp_path, mm_log):
    source, path = original(name), tmp_path / "vit.pth"
    torch.save(source.state_dict(), path)
    overlay = {"file": str(path), "custom_load": False}
    options = {"linearize": name == PLAIN, "pretrained_cfg_overlay": overlay, **SHAPE}
    backbone = LiSABackbone(name, pretrained=True, **options)
    for _ in range(2):
        assert all(torch.equal(t, source.state_dict()[key]) for key, t in backbone.model.state_dict().items())
        backbone.init_weights()
    assert said(mm_log) == ""
    LiSABackbone(name, **options).init_weights()
    assert "pretrained=True" in said(mm_log)


def test_a_timm_folder_brings_its_options_and_weights(tmp_path):
    source, images = original(PLAIN), torch.randn(1, 3, 64, 80)
    save_for_hf(source, tmp_path, model_args=SHAPE, safe_serialization=True)
    backbone = LiSABackbone(f"local-dir:{tmp_path}", linearize=True).eval()
    backbone.init_weights()
    torch.testing.assert_close(list(backbone(images)), maps(source, images, range(4)), atol=1e-4, rtol=0)


def test_a_position_table_of_another_size_is_resized(tmp_path):
    source, images = original(PLAIN, img_size=64), torch.randn(1, 3, 96, 96)
    torch.save(source.state_dict(), tmp_path / "vit.pth")
    outputs = loaded(PLAIN, tmp_path / "vit.pth", img_size=96)(images)
    torch.testing.assert_close(list(outputs), maps(source, images, range(4)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        ({"depth": 3}, "lacks blocks.3"),
        ({"depth": 5}, "no place for blocks.4"),
        ({"init_values": 0.1}, "no place for blocks.0.ls1"),
        ({"mlp_ratio": 2}, "other shapes"),
    ],
)
def test_another_vits_weights_are_refused(other, fault, tmp_path):
    torch.save(original(PLAIN, **other).state_dict(), tmp_path / "vit.pth")
    with pytest.raises(InputError, match=fault):
        loaded(PLAIN, tmp_path / "vit.pth")


def test_a_trainable_attention_starts_fresh_once_and_is_then_loaded(tmp_path, mm_log):
    source, path = original(PLAIN), tmp_path / "vit.pth"
    torch.save(source.state_dict(), path)
    first = loaded(PLAIN, path, attention="lisa", blocks=[1], truncation=5)
    assert " fresh (attn." in said(mm_log)
    layer = first.model.blocks[1].attn
    assert layer.gate.fc2.out_features == 5 and not hasattr(first.model.blocks[0].attn, "key_pos")
    assert torch.equal(layer.qkv.weight, source.blocks[1].attn.qkv.weight)
    torch.save({"state_dict": first.state_dict(prefix="backbone.")}, path)
    second = loaded(PLAIN, path, attention="lisa", blocks=[1], truncation=5)
    torch.testing.assert_close(second.state_dict(), first.state_dict())


class MeanAttention(nn.Module):
    def __init__(self, dim, num_heads, grid, num_prefix_tokens, mean_gain=1.0):
        super().__init__()
        self.qkv, self.proj, self.gain = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim), mean_gain

    def forward(self, x, grid):
        return self.gain * self.proj(self.qkv(x).chunk(3, -1)[2].mean(1, keepdim=True)).expand_as(x)


@pytest.fixture
def mean_attention():
    lisa_models.register_attention("mean", MeanAttention)
    yield
    del registry._LAYERS["mean"], registry._OPTIONS["mean_gain"]


@pytest.mark.usefixtures("mean_attention")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lisa_pvt_tiny", {"depths": (1, 1, 1, 1)}),
        ("lisa_deit_tiny", SHAPE),
        (PLAIN, {**SHAPE, "linearize": True}),
    ],
)
def test_a_registered_attention_runs_in_every_block(name, options):
    backbone, gains = LiSABackbone(name, attention="mean", mean_gain=3.0, **options), []
    for layer in backbone.modules():
        if isinstance(layer, MeanAttention):
            layer.register_forward_hook(lambda layer, *_: gains.append(layer.gain))
    assert len(backbone(torch.randn(1, 3, 64, 96))) == 4 and gains == [3.0] * 4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (PLAIN, {}, "set linearize=True"),
        ("resnet10t", {"linearize": True}, "not one of timm's plain ViTs"),
        (
            "swin_tiny_patch4_window7_224",
            {"linearize": True, "embed_dim": 24},
            "not one of timm's plain ViTs",
        ),
        ("lisa_pvt_tiny", {"pretrained": True}, r"no published weights.*init_cfg\.checkpoint"),
    ],
)
def test_what_cannot_be_built_is_named(name, options, message):
    with pytest.raises(InputError, match=message):
        LiSABackbone(name, **options)


def test_the_template_trains_a_timm_vit_and_tests_its_checkpoint(tmp_path):
    source = timm.create_model(PLAIN, **SHAPE)
    save_for_hf(source, tmp_path / "vit", model_args=SHAPE, safe_serialization=True)
    data = write_masks(tmp_path / "data")
    mine = copy_template(VIT_TEMPLATE, tmp_path, data_root=data, model_name=tmp_path / "vit")
    config = shrunk(mine, tmp_path, {"train_cfg": {"max_iters": 1}, "model.backbone": FEW})
    score = logged(run_tool_here("mmseg", "train.py", config, cwd=tmp_path), "mIoU")
    again = run_tool_here("mmseg", "test.py", config, tmp_path / "run/iter_1.pth", cwd=tmp_path)
    assert len(score) == 1 and logged(again, "mIoU") == score
    name = "blocks.3.attn.qkv.weight"  # it is fine-tuned, and gently
    trained = torch.load(tmp_path / "run/iter_1.pth")["state_dict"][f"backbone.model.{name}"]
    assert 0 < (trained - source.state_dict()[name]).abs().max() < 1e-3


@pytest.mark.slow
def test_dinov2_by_name_gives_the_publishers_features():
    from transformers import AutoModel

    backbone = LiSABackbone("lisa_vit_small_patch14_dinov2", out_indices=(3, 11), pretrained=True).eval()
    backbone.init_weights()
    images = torch.randn(1, 3, 112, 154)
    states = AutoModel.from_pretrained("facebook/dinov2-small")(
        images, output_hidden_states=True
    ).hidden_states
    for output, index in zip(backbone(images), (4, 12), strict=True):
        torch.testing.assert_close(output.flatten(2).mT, states[index][:, 1:], atol=2e-3, rtol=1e-3)

"""`optimize` against the model that it was given."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN

import lisa_models
from lisa_models import optimize
from lisa_models.errors import InputError
from lisa_models.inference import fusion
from lisa_models.inference.linear import PackedLinear
from lisa_models.inference.optimize import optimize_for
from lisa_models.ops import record_landmarks
from lisa_models.runtime.hardware import choose_hardware

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")

VIT = {"depth": 2, "embed_dim": 128, "num_heads": 2, "img_size": 64, "num_classes": 5}
PYRAMID = {"depths": (1, 1, 1, 1), "img_size": 64, "num_classes": 5}
TOWER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64}
MODELS = {
    "deit": lambda: timm.create_model("lisa_deit_tiny", **VIT),
    "scaled": lambda: timm.create_model(
        "lisa_vit_tiny", **VIT, init_values=0.5, act_layer="gelu_tanh", attention="softmax"
    ),
    "pvt": lambda: timm.create_model("lisa_pvt_tiny", **PYRAMID, linear_stages=(0, 1)),
    "swin": lambda: timm.create_model(
        "lisa_swin_tiny", **PYRAMID, embed_dim=32, num_heads=(1, 2, 4, 8), window_size=4
    ),
    "biformer": lambda: timm.create_model("lisa_biformer_tiny", **PYRAMID),
    "timm": lambda: timm.create_model("vit_tiny_patch16_224", **VIT, dynamic_img_size=True),
    "eva": lambda: timm.create_model("eva02_tiny_patch14_224", **VIT, patch_size=16, dynamic_img_size=True),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**TOWER, patch_size=16)),
}


def built(name):
    """Away from its start, at which many tensors are zero."""
    model = MODELS[name]().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    return model


def fragile():
    """The last norm removes what all channels share, but bf16 has spent its digits on that."""
    model = built("scaled")
    model.blocks[1].ls2.gamma.data.fill_(1)
    model.blocks[1].mlp.fc2.bias.data += 300
    return model


@torch.no_grad()
def tokens(model, x):
    return model.forward_features(x) if hasattr(model, "forward_features") else model(x).last_hidden_state


def error(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(fusion, "HIDDEN_PER_THREAD", 1)
    monkeypatch.setattr(fusion, "FEWEST_ROWS", 13)


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("fp32", 0, 1e-5), ("bf16", 1e-4, 0.02), ("int8", 1e-4, 0.08)]
)
@pytest.mark.parametrize("name", MODELS)
def test_it_gives_the_same_tensors_at_any_size(name, precision, least, most, small_pieces):
    model = built(name)
    fast = optimize(model, precision)
    assert any(isinstance(module, PackedLinear) for module in fast.modules())
    for x in (torch.randn(1, 3, 64, 64), torch.randn(2, 3, 96, 64)):
        assert least <= error(tokens(fast, x), tokens(model, x)) < most
    assert fast.optimization.precision == precision
    assert name != "scaled" or fast(x[:0]).shape == (0, 5)
    assert fast.optimization.cosine is None if precision == "fp32" else fast.optimization.cosine > 0.99


def test_under_autocast_it_answers_in_the_originals_dtype():
    model, x = built("swin"), torch.randn(1, 3, 64, 64)
    fast = optimize(model, "fp32")
    with torch.autocast("cpu", torch.bfloat16):
        assert error(tokens(fast, x), tokens(model, x)) < 0.05


def test_the_original_stays_as_it_is_and_shares_nothing():
    model, x = built("deit").train(), torch.randn(1, 3, 64, 64)
    before = copy.deepcopy(model.state_dict())
    fast = optimize(model, "fp32")
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    answer = fast(x)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(fast(x), answer)


@pytest.mark.parametrize("name", ["deit", "timm", "dinov2"])
def test_gelu_is_part_of_the_product_and_lisa_keeps_its_kernel(name):
    fast = optimize(built(name), "fp32")
    with torch.profiler.profile() as profile:
        tokens(fast, torch.randn(1, 3, 64, 64))
    called = {event.name for event in profile.events()}
    assert "mkldnn::_linear_pointwise" in called
    assert not called & {"aten::gelu", "aten::linear", "aten::relu"}


@pytest.mark.parametrize("activation", [nn.ReLU, timm.layers.QuickGELU, lambda: ACT2FN["gelu_10"]])
def test_another_activation_is_kept(activation):
    model = timm.create_model("vit_tiny_patch16_224", **VIT, act_layer=activation).eval()
    model.blocks[0].mlp.fc1.weight.data *= 40
    x = torch.randn(1, 3, 64, 64)
    assert error(tokens(optimize(model, "fp32"), x), tokens(model, x)) < 1e-5


def test_torchs_own_encoder_reads_the_packed_weights():
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 128)
    for precision, most in (("fp32", 1e-5), ("int8", 0.02)):
        with torch.no_grad():
            assert error(optimize(model, precision)(x), model(x)) < most


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["scaled", "timm", "dinov2"])
def test_a_linearized_model_keeps_its_landmarks(name, precision):
    model = lisa_models.linearize(built(name), tolerance=10.0, exact_below=0)
    x = torch.randn(1, 3, 512, 512)
    with record_landmarks() as record:
        found = tokens(optimize(model, precision), x)
    assert 0 < record.work < 1
    assert error(found, tokens(model, x)) < 0.05


def test_hooks_see_whole_tensors(small_pieces):
    model, x, seen = built("deit"), torch.randn(2, 3, 64, 64), []
    model.blocks[0].mlp.fc1.register_forward_hook(lambda _, inputs, output: seen.append(output.shape))
    fast = optimize(model, "fp32")
    for module in (fast.blocks[1].mlp.act, fast.blocks[1]):
        module.register_forward_hook(lambda _, inputs, output: seen.append(output.shape))
    seen.clear()
    fast(x)
    assert seen == [(2, 17, 512), (2, 17, 512), (2, 17, 128)]


def test_an_int8_result_does_not_depend_on_its_batch():
    fast, x = optimize(built("scaled"), "int8"), torch.randn(2, 3, 64, 64)
    x[1] *= 50
    assert error(tokens(fast, x)[:1], tokens(fast, x[:1])) < 2e-3


def test_the_cosine_is_that_of_the_given_pictures():
    model, x = built("scaled"), torch.randn(3, 3, 64, 64)
    fast = optimize(model, "int8", pictures=x)
    each = F.cosine_similarity(tokens(fast, x), tokens(model, x), dim=-1)
    assert fast.optimization.cosine == pytest.approx(min(*each[:, 0], *each[:, 1:].mean(1)).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("has_bf16", "is_fragile", "chosen"), [(0, 0, "fp32"), (1, 0, "bf16"), (1, 1, "fp32")]
)
def test_bf16_is_taken_where_the_cpu_has_it_and_the_model_bears_it(monkeypatch, has_bf16, is_fragile, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bool(has_bf16)})
    assert optimize(fragile() if is_fragile else built("scaled")).optimization.precision == chosen


def test_a_swin_takes_bf16_only_on_the_evidence_of_given_pictures(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    model = built("swin")
    assert optimize(model, "bf16").optimization.cosine > 0.99975
    assert optimize(model).optimization.precision == "fp32"
    assert optimize(model, pictures=torch.randn(1, 3, 64, 64)).optimization.precision == "bf16"


def test_a_model_that_cannot_be_checked_stays_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    text = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=TOWER))
    assert optimize(clip).optimization.precision == "fp32"
    assert optimize(clip, "bf16").optimization.cosine is None
    with pytest.raises(InputError, match="Leave out pictures="):
        optimize(clip, pictures=torch.randn(1, 3, 64, 64))


def test_two_models_of_a_command_share_the_precision_that_both_bear(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    models, precision = optimize_for(choose_hardware("cpu"), built("scaled"), fragile())
    assert [precision, *(model.optimization.precision for model in models)] == ["fp32"] * 3


def test_where_nothing_would_gain_the_model_itself_comes_back():
    narrow = timm.create_model("lisa_deit_tiny", **VIT | {"embed_dim": 16})
    for model in (timm.create_model("resnet10t"), narrow, built("deit").double(), built("deit").to("meta")):
        assert optimize(model) is model


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_copies_answer_alike(precision):
    fast, x = optimize(built("deit"), precision), torch.randn(1, 3, 64, 64)
    answer, copies = fast(x), [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    for parameter in fast.parameters():
        parameter.zero_()
    assert all(torch.equal(other(x), answer) for other in copies)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: model.state_dict(),
        lambda model: model.load_state_dict(built("deit").state_dict(), strict=False),
        lambda model: model.train(),
        lambda model: model.half(),
        lambda model: model.to("meta"),
        lambda model: model(torch.randn(1, 3, 64, 64, requires_grad=True)),
    ],
)
def test_what_needs_the_plain_weights_is_refused(misuse):
    fast, x = optimize(built("deit")), torch.randn(1, 3, 64, 64)
    before = fast(x)
    with pytest.raises(RuntimeError, match=r"Use the model that was given to optimize"):
        misuse(fast)
    assert torch.equal(fast(x), before) and not any(module.training for module in fast.modules())


def test_bad_arguments():
    with pytest.raises(InputError, match="auto, fp32, bf16, int8"):
        optimize(built("deit"), "fp16")
    with pytest.raises(InputError, match="optimized already"):
        optimize(optimize(built("deit")))
    with pytest.raises(TypeError, match="Module"):
        optimize("lisa_deit_tiny")

import itertools
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from torchvision.models.swin_transformer import ShiftedWindowAttention

from lisa_models import use_backend
from lisa_models.errors import InputError
from lisa_models.layers.factory import ATTENTIONS
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.lisa_biformer import RoutedAttention
from lisa_models.models.lisa_swin import WindowAttention
from lisa_models.ops.lisa.attention import describe_backends
from tests.models.small import FAMILIES, LAYOUTS, PYRAMIDS, create, perturbed, without_gradient
from tests.ops.agreement import assert_agree

# Softmax, FLatten as released, and LiSA.
PARAMETERS = {
    "lisa_deit_tiny": (5_717_416, 6_193_576, 6_295_000),
    "lisa_deit_tiny_384": (5_790_376, 7_142_056, 7_243_480),
    "lisa_deit_small": (22_050_664, 22_983_016, 23_084_440),
    "lisa_deit_base": (86_567_656, 88_412_392, 88_513_816),
    "lisa_pvt_tiny": (13_229_288, 12_150_504, 12_161_288),
    "lisa_pvt_small": (24_485_864, 21_670_248, 21_691_816),
    "lisa_pvt_medium": (44_208_104, 37_242_216, 37_279_960),
    "lisa_pvt_large": (61_369_320, 50_649_192, 50_704_460),
    "lisa_swin_tiny": (28_288_354, 29_192_384, 29_735_608),
    "lisa_swin_small": (49_606_258, 50_510_288, 51_973_096),
    "lisa_swin_base": (87_768_224, 88_972_488, 90_899_912),
}
RELEASED_FLATTEN = {"deit": {}, "pvt": {"num_heads": (1, 2, 5, 8)}, "swin": {"linear_stages": (0, 1)}}


def parameters(name, **options):
    return sum(p.numel() for p in timm.create_model(name, device="meta", **options).parameters())


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name):
    flatten = parameters(name, attention="flatten", **RELEASED_FLATTEN[name.split("_")[1]])
    assert (parameters(name, attention="softmax"), flatten, parameters(name)) == PARAMETERS[name]


@pytest.mark.parametrize(
    ("size", "softmax", "lisa"),
    [("tiny", 13_142_760, 13.18), ("small", 25_536_232, 25.62), ("base", 56_804_968, 56.89)],
)
def test_biformer_parameter_counts(size, softmax, lisa):
    assert parameters(f"lisa_biformer_{size}", attention="softmax") == softmax
    assert round(parameters(f"lisa_biformer_{size}") / 1e6, 2) == lisa


def test_windowed_swin_has_a_key_table_per_window():
    assert round(parameters("lisa_swin_tiny", window_size=7) / 1e6, 2) == 28.52


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("lisa_deit_tiny", "deit_tiny_patch16_224"), ("lisa_swin_tiny", "swin_tiny_patch4_window7_224")],
)
@torch.no_grad()
def test_softmax_equals_timm(ours, theirs):
    reference, model = timm.create_model(theirs).eval(), timm.create_model(ours, attention="softmax").eval()
    for parameter in reference.parameters():
        parameter.add_(0.01 * torch.randn_like(parameter))
    model.load_state_dict(reference.state_dict())
    x = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(model(x), reference(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"init_values": 0.5, "reg_tokens": 4, "no_embed_class": True},
        {"reg_tokens": 2, "global_pool": "avg"},
        {"class_token": False, "global_pool": "avg", "fc_norm": False},
    ],
)
@torch.no_grad()
def test_vit_takes_timms_options_and_equals_it_at_any_size(options):
    options |= {"img_size": 56, "patch_size": 14, "depth": 2}
    reference = perturbed(timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **options)).eval()
    model = timm.create_model(
        "lisa_vit_tiny", attention="softmax", pos_embed_resize="bicubic_antialias", **options
    )
    assert not load_weights(model, reference.state_dict()).fresh
    for size in [(56, 56), (42, 98)]:
        x = torch.randn(2, 3, *size)
        torch.testing.assert_close(model.eval()(x), reference(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("traced", [False, True])  # a trace resizes bicubically as a GPU does, by products
@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
def test_vit_position_table_is_resized_as_by_interpolate(mode, traced):
    model = create("deit", pos_embed_resize=mode)
    image = model.pos_embed[:, 1:].unflatten(1, (8, 8)).permute(0, 3, 1, 2)
    expected = F.interpolate(image, size=(5, 13), mode=mode).flatten(2).transpose(1, 2)

    def resize(table):
        return model.resized_positions(table, (8, 8), (5, 13))

    resized = (torch.jit.trace(resize, model.pos_embed) if traced else resize)(model.pos_embed)
    torch.testing.assert_close(resized, torch.cat([model.pos_embed[:, :1], expected], dim=1))


@pytest.mark.parametrize("grid", [(9, 12), (14, 8), (7, 20)])
@pytest.mark.parametrize("shift", [0, 3])
def test_swin_softmax_pads_and_shifts_as_torchvision(grid, shift):
    reference = perturbed(ShiftedWindowAttention(8, [7, 7], [shift, shift], num_heads=2))
    layer = WindowAttention(8, 2, 7, shift)
    layer.load_state_dict({k: v for k, v in reference.state_dict().items() if "index" not in k})
    x = torch.randn(2, *grid, 8)
    torch.testing.assert_close(layer(x.flatten(1, 2), grid), reference(x).flatten(1, 2))


@pytest.mark.parametrize(
    ("index", "row_cuts", "column_cuts"), [(0, [0, 7, 14, 19], [0, 7, 9]), (1, [0, 3, 10, 17, 19], [0, 3, 9])]
)
def test_windowed_lisa_sees_only_each_windows_real_tokens(index, row_cuts, column_cuts):
    block = perturbed(create("swin_windowed")).layers[0].blocks[index]
    x = torch.randn(2, 19, 9, 8)
    y = block._attend(x.flatten(1, 2), (19, 9)).unflatten(1, (19, 9))
    for top, bottom in itertools.pairwise(row_cuts):
        for left, right in itertools.pairwise(column_cuts):
            alone = block.attn(x[:, top:bottom, left:right].flatten(1, 2), (bottom - top, right - left))
            torch.testing.assert_close(y[:, top:bottom, left:right].flatten(1, 2), alone)


def test_routing_is_dense_attention_masked_to_the_chosen_regions():
    layer = perturbed(RoutedAttention(8, num_heads=2, n_win=3, routes=4))
    x = torch.randn(2, 6 * 9, 8)
    q, k, v = layer.qkv(x).chunk(3, dim=-1)
    region = (torch.arange(6)[:, None] // 2 * 3 + torch.arange(9) // 3).flatten()
    means = F.one_hot(region).T / 6
    affinity = (means @ q) @ (means @ k).mT
    allowed = (affinity >= affinity.topk(4).values[..., -1:])[:, region][:, :, region]
    heads = [
        (qh @ kh.mT / math.sqrt(8)).masked_fill(~allowed, -math.inf).softmax(-1) @ vh
        for qh, kh, vh in zip(q.chunk(2, -1), k.chunk(2, -1), v.chunk(2, -1), strict=True)
    ]
    lepe = layer.lepe(v.mT.unflatten(2, (6, 9))).flatten(2).mT
    torch.testing.assert_close(layer(x, (6, 9)), layer.proj(torch.cat(heads, dim=-1) + lepe))


ABLATIONS = [
    *(
        {"attention": a, **o}
        for a in ("lisa", "lisa_agent", "lisa_angular")
        for o in ({"truncation": 1}, {"alpha": 0}, {"alpha": 1})
    ),
    {"truncation": 1, "alpha": 0},
    {"truncation": "inf", "hop_weighting": "geometric"},
    {"focus_power": 1, "dwc_kernel_size": 0, "feature_map": "elu", "local_window": 5, "truncation": 5},
]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *((layout, {"attention": attention}) for layout in LAYOUTS for attention in ATTENTIONS),
        *itertools.product(["deit", "biformer"], ABLATIONS),  # BiFormer has a convolution of its own
    ],
    ids=str,
)
def test_every_attention_trains_every_parameter(layout, options):
    model = create(layout, **options).train()
    x, labels = torch.randn(2, 3, 40, 56), torch.tensor([0, 1])
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    assert not without_gradient(model)
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert F.cross_entropy(model(x), labels) < loss


@pytest.mark.parametrize("attention", ["lisa", "softmax"])
@pytest.mark.parametrize(
    ("layout", "training"), [*((layout, True) for layout in LAYOUTS), ("biformer", False)]
)
def test_one_images_gradient_equals_finite_differences(layout, attention, training):
    """A batch of one has ambiguous strides, which PyTorch's BatchNorm can misread in its backward pass."""
    model = perturbed(create(layout, attention=attention)).double().train(training)
    x, step = torch.randn(2, 1, 3, 64, 72, dtype=torch.float64)
    weights = torch.randn_like(model.forward_features(x))

    def loss(images):
        return (model.forward_features(images) * weights).sum() + model(images).sum()

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    expected = (loss(x + 1e-7 * step) - loss(x - 1e-7 * step)) / 2e-7
    torch.testing.assert_close((gradient * step).sum(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("family", ["deit", "swin"])
def test_mixed_precision_stays_close(family, attention):
    model, x = perturbed(create(family, attention=attention)), torch.randn(2, 3, 40, 56)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    torch.testing.assert_close(y.float(), model(x), rtol=0, atol=0.1)


@pytest.mark.skipif(not describe_backends()["native"].startswith("available"), reason="no native kernel")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_native_equals_the_dense_reference(layout):
    model, x = perturbed(create(layout)), torch.randn(2, 3, 40, 72)
    results = []
    for backend, dtype in (("native", torch.float32), ("reference", torch.float64)):
        with use_backend(backend):
            y = model.to(dtype)(x.to(dtype))
        results.append(dict(enumerate([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))])))
    assert_agree(*results, 1e-3)


@pytest.mark.parametrize("attention", ["lisa", "softmax", "lisa_agent"])
@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_any_input_size_leaves_the_model_unchanged(layout, attention):
    model = perturbed(create(layout, attention=attention, img_size=224))
    x = torch.randn(1, 3, 224, 224)
    before, shapes = model(x), [p.shape for p in model.parameters()]
    whole = math.floor if layout in ("deit", "pvt") else math.ceil  # Swin and BiFormer pad, as published
    for size in [(256, 341), (64, 320), (112, 112), (97, 131), (33, 47), (32, 32)]:
        maps = model.forward_intermediates(torch.randn(1, 3, *size), intermediates_only=True)
        for output, level in zip(maps, model.feature_info, strict=True):
            assert output.shape[1:] == (
                level["num_chs"],
                *(whole(side / level["reduction"]) for side in size),
            )
            assert output.isfinite().all()
    assert torch.equal(model(x), before)
    assert [p.shape for p in model.parameters()] == shapes


@pytest.mark.parametrize("attention", ["lisa", "softmax"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_in_a_batch_do_not_mix(layout, attention):
    model, x = perturbed(create(layout, attention=attention)), torch.randn(3, 3, 64, 72)
    torch.testing.assert_close(model(x), torch.cat([model(image[None]) for image in x]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", PYRAMIDS)
def test_other_stages_keep_the_hosts_softmax(family):
    mixed, softmax = create(family, linear_stages=(0, 1)), create(family, attention="softmax")
    kinds = [[type(stage.blocks[0].attn).__name__ for stage in m.levels()] for m in (mixed, softmax)]
    assert kinds[0] == ["LiSAAttention"] * 2 + kinds[1][2:]
    assert mixed.has_cls_token == (family == "pvt")
    assert mixed(torch.randn(2, 3, 64, 64)).shape == (2, 7)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("deit", {"attention": "flash"}, "attention must be one of lisa"),
        ("deit", {"attention": "flatten", "truncation": 5}, "truncation=5 does not apply.*'flatten' takes"),
        ("deit", {"attention": "linear", "focus_power": 3}, "focus_power=3 does not apply"),
        ("deit", {"attention": "agent", "num_agents": 10}, "must be a square"),
        ("deit", {"num_heads": 3}, "num_heads must divide"),
        ("deit", {"class_token": False, "global_pool": "token"}, "global_pool must be one of"),
        ("deit", {"class_token": "false"}, "class_token must be True or False"),
        ("deit", {"no_embed_class": "false"}, "no_embed_class must be True or False"),
        ("deit", {"fc_norm": "false"}, "fc_norm must be True or False"),
        ("deit", {"norm_eps": "1e-6"}, "norm_eps must be a number"),
        ("deit", {"init_values": "none"}, "init_values must be a number"),
        ("pvt", {"final_norm": "false"}, "final_norm must be True or False"),
        ("pvt", {"attention": "softmax", "alpha": 0.5}, "takes no options"),
        ("pvt", {"attention": "softmax", "linear_stages": (0,)}, "has no linear stages"),
        ("pvt", {"linear_stages": (1, 4)}, "stages 0 to 3"),
        ("pvt", {"class_token": True}, "only when its last stage is softmax"),
        ("pvt", {"img_size": 16}, "img_size must be a whole number of at least 32"),
        ("pvt", {"depths": (1, 1)}, "one entry for each of the 2 stages"),
        ("swin", {"attention": "agent", "num_agents": (9, 16)}, "no entry for stage 2"),
        ("swin", {"window_size": 0}, "window_size"),
        ("swin", {"drop_path_rate": 1.5}, "drop_path_rate"),
        ("biformer", {"n_win": 8}, "no stage routes"),
        ("biformer", {"features_only": True, "output_stride": 16}, "no dilated form"),
    ],
)
def test_senseless_options_are_refused_with_a_reason(family, options, reason):
    with pytest.raises(InputError, match=reason):
        create(family, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_unknown_option_is_a_type_error(family):
    with pytest.raises(TypeError, match="'truncaton'"):
        create(family, truncaton=5)

"""timm's contract, on small models. test_timm_suite.py runs timm's own tests on the full ones."""

import copy

import pytest
import timm
import torch
from timm.models import create_feature_extractor, get_graph_node_names, group_parameters
from timm.optim import create_optimizer_v2

from lisa_models.layers.factory import ATTENTIONS
from tests.models.small import FAMILIES, LAYOUTS, PYRAMIDS, create, perturbed, two_levels, without_gradient

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

HOSTS = [(layout, "lisa") for layout in LAYOUTS] + [(family, "softmax") for family in FAMILIES]
EVERY_LAYER = HOSTS + [
    ("deit", attention) for attention in ATTENTIONS if attention not in ("lisa", "softmax")
]


@pytest.fixture
def x():
    return torch.randn(2, 3, 64, 72)


def shallow(layout, **options):
    """A ViT's blocks all run the same code, so two are needed only for the default attention."""
    is_one_enough = layout == "deit" and options["attention"] != "lisa"
    return create(layout, depth=1, **options) if is_one_enough else two_levels(layout, **options)


def with_gradients(model, x):
    y = model(x)
    return [y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))]


@pytest.mark.parametrize(("layout", "attention"), HOSTS)
def test_pruning_keeps_each_level_and_nothing_unused(layout, attention, x):
    model = perturbed(create(layout, attention=attention))
    final, maps = model.forward_intermediates(x)
    assert torch.equal(final, model.forward_features(x))
    for index, expected in enumerate(maps):
        pruned = copy.deepcopy(model)
        assert pruned.prune_intermediate_layers([index - len(maps)], prune_norm=True) == [index]
        (output,) = pruned.forward_intermediates(x, 1, intermediates_only=True)
        assert torch.equal(output, expected)
        output.sum().backward()
        assert not without_gradient(pruned)
        pruned.reset_classifier(3)
        assert pruned(x).shape == (2, 3)


def test_vit_gives_tokens_and_prefix_tokens(x):
    model = perturbed(create("deit", reg_tokens=2))
    final, pairs = model.forward_intermediates(x, 2, norm=True, output_fmt="NLC", return_prefix_tokens=True)
    assert [(tokens.shape, prefix.shape) for tokens, prefix in pairs] == [((2, 72, 16), (2, 3, 16))] * 2
    assert torch.equal(torch.cat(pairs[-1][::-1], dim=1), final)


@pytest.mark.parametrize("family", FAMILIES)
def test_features_only_describes_its_maps(family, x):
    features = create(family, features_only=True)
    info = features.feature_info
    assert info.reduction() == ([8] * 3 if family == "deit" else [4, 8, 16, 32])
    assert [tuple(y.shape[1:3]) for y in features(x)] == [
        (c, 64 // r) for c, r in zip(info.channels(), info.reduction(), strict=True)
    ]
    features.set_grad_checkpointing()
    sum(y.sum() for y in features(x)).backward()
    assert not without_gradient(features)
    assert features.no_weight_decay() <= dict(features.named_parameters()).keys()
    assert len(group_parameters(features, features.group_matcher())) > 3


@pytest.mark.parametrize("wrapper", ["list", "hook", "fx"])
@pytest.mark.parametrize("family", PYRAMIDS)
def test_timms_other_feature_wrappers_agree(family, wrapper, x):
    model = perturbed(create(family))
    source = {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": model.state_dict()}}
    features = create(family, features_only=True, feature_cls=wrapper, out_indices=(1, 3), **source)
    torch.testing.assert_close(features(x), model.forward_intermediates(x, [1, 3], intermediates_only=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpointing_recomputes_and_changes_no_gradient(layout, x):
    model = perturbed(create(layout, drop_path_rate=0.3)).train()
    calls, gradients = [], []
    first_attention = next(module for name, module in model.named_modules() if name.endswith(".norm1"))
    first_attention.register_forward_hook(lambda *_: calls.append(enabled))
    for enabled in (True, False):
        torch.manual_seed(1)
        model.set_grad_checkpointing(enabled)
        gradients.append(torch.autograd.grad(model(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert calls == [True, True, False]


@pytest.mark.parametrize("family", FAMILIES)
def test_layer_decay_rises_from_stem_to_head_and_spares_tables(family):
    model = create(family)
    optimizer = create_optimizer_v2(model, "adamw", weight_decay=0.05, layer_decay=0.5)
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    scales = [groups[id(p)]["lr_scale"] for _, p in model.named_parameters()]
    assert scales == sorted(scales) and len(set(scales)) > len(model.feature_info)
    for name, parameter in model.named_parameters():
        assert (groups[id(parameter)]["weight_decay"] > 0) == (name.endswith("weight") and parameter.ndim > 1)


@pytest.mark.parametrize(("layout", "attention"), EVERY_LAYER)
def test_init_weights_fills_a_model_built_on_meta(layout, attention, x):
    options = {"init_values": 0.1} if layout == "deit" else {}
    model = shallow(layout, attention=attention, device="meta", **options)
    assert model(x.to("meta")).shape == (2, 7)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    model.init_weights()
    model.init_non_persistent_buffers()
    fresh = shallow(layout, attention=attention, **options).state_dict()
    for name, tensor in model.state_dict().items():
        assert tensor.isfinite().all() and bool(tensor.any()) == bool(fresh[name].any()), name


@pytest.mark.parametrize(("layout", "attention"), [*HOSTS, ("deit", "lisa_agent")])
def test_set_input_size_only_spares_the_resize(layout, attention):
    model, x = perturbed(create(layout, attention=attention)).requires_grad_(False), torch.randn(1, 3, 96, 40)
    before = model(x)
    with pytest.raises(ValueError, match="img_size"):
        model.set_input_size((96, 0))
    model.set_input_size((96, 40))
    torch.testing.assert_close(model(x), before)
    assert not any(p.requires_grad for p in model.parameters())
    create(layout, **model.resolved_options()).load_state_dict(model.state_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_heads(family, x):
    model = create(family, global_pool="max").double()
    features = model.forward_features(x.double())
    expected = model.fc_norm(features[:, 1:].amax(1)) if family == "deit" else features.amax((2, 3))
    model.reset_classifier(0)
    torch.testing.assert_close(model(x.double()), expected)
    with pytest.raises(ValueError, match="global_pool"):
        model.reset_classifier(5, "catavgmax")
    model.reset_classifier(5)
    assert model.get_classifier().weight.dtype == torch.float64 and model(x.double()).shape == (2, 5)


@pytest.mark.parametrize(("layout", "attention"), EVERY_LAYER)
def test_torchscript_and_fx_match_eager(layout, attention, x):
    model = perturbed(shallow(layout, attention=attention))
    torch.testing.assert_close(torch.jit.script(model)(x), model(x), rtol=1e-4, atol=1e-4)
    traced = create_feature_extractor(model, {get_graph_node_names(model)[1][-1]: "logits"}).eval()
    assert torch.equal(traced(x)["logits"], model(x))


@pytest.mark.parametrize("family", ["deit", "pvt"])
def test_pruned_features_script(family, x):
    features = perturbed(create(family, features_only=True, out_indices=(0,)))
    torch.testing.assert_close(torch.jit.script(features)(x), features(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "attention"),
    [pytest.param(*case, marks=() if case in HOSTS[:2] else pytest.mark.slow) for case in EVERY_LAYER],
)
def test_compiles_as_one_graph(layout, attention, x):
    torch.compiler.reset()
    model = perturbed(shallow(layout, attention=attention))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(run, x) for run in (compiled, model)), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_inductor_gives_the_same_outputs_and_gradients(x):
    torch.compiler.reset()
    model = perturbed(two_levels("pvt"))
    compiled = torch.compile(model, fullgraph=True, backend="inductor")
    torch.testing.assert_close(*(with_gradients(run, x) for run in (compiled, model)), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_sizes_stay_under_the_recompile_limit(family):
    torch.compiler.reset()
    model = perturbed(two_levels(family))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")  # raises at the limit
    for step in range(10):
        x = torch.randn(2, 3, 64 + 8 * step, 128 - 8 * step)
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "attention"), [(family, "lisa") for family in FAMILIES])
def test_exports_with_a_dynamic_batch_and_size(layout, attention):
    model = perturbed(two_levels(layout, attention=attention))
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(model, (torch.randn(2, 3, 64, 64),), dynamic_shapes=(free,)).module()
    x = torch.randn(3, 3, 96, 128)
    torch.testing.assert_close(exported(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_dtype_reaches_every_weight(family):
    model = two_levels(family, dtype=torch.float64)
    assert {t.dtype for t in model.state_dict().values() if t.is_floating_point()} == {torch.float64}


def test_registered_names():
    assert len(timm.list_models("lisa_*")) == 26 and len(timm.list_pretrained("lisa_*")) == 8
    assert not [name for name in timm.list_models(module="deit") if name.startswith("lisa")]

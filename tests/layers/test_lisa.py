import pytest
import timm
import torch

from lisa_models import LiSAAttention
from tests.ops.agreement import CASES


def shapes(**options):
    return {
        name: tuple(value.shape)
        for name, value in LiSAAttention(12, 3, (5, 7), 2, **options).state_dict().items()
    }


def test_the_state_of_a_default_layer():
    weights = {"qkv": (36, 12), "proj": (12, 12), "gate.fc1": (4, 8), "gate.fc2": (3, 4), "dwc": (4, 1, 5, 5)}
    own = {"scale": (12,), "key_pos": (5, 7, 12), "key_pos_prefix": (2, 12), "alpha_logit": (1,)}
    expected = {f"{name}.weight": shape for name, shape in weights.items()}
    assert shapes() == expected | {f"{name}.bias": shape[:1] for name, shape in weights.items()} | own
    layer = LiSAAttention(12, 3, 5, 2)
    assert not any(parameter.any() for parameter in (layer.scale, layer.key_pos, layer.key_pos_prefix))


@pytest.mark.parametrize(
    "host", [None, "lisa_deit_tiny", "lisa_pvt_tiny", "lisa_swin_tiny", "lisa_biformer_tiny"]
)
def test_a_fresh_layer_gives_most_of_its_weight_to_the_first_hop(host):
    model = timm.create_model(host) if host else LiSAAttention(96, 3, 5)
    layer = next(module for module in model.modules() if isinstance(module, LiSAAttention))
    for _ in range(2):
        walk = layer.factors(torch.randn(2, layer.num_prefix_tokens + 25, layer.dim), (5, 5)).walk
        assert (1 - walk.alpha) * walk.hop_weights[..., 1].mean() > 0.6
        model.init_weights() if host else layer.reset_parameters()


def test_a_layer_that_stands_in_for_softmax_blends_evenly():
    layer = LiSAAttention(12, 3, 5)
    layer.start_from_softmax()
    assert layer.factors(torch.randn(1, 25, 12), (5, 5)).walk.alpha == 0.5


@pytest.mark.parametrize(
    ("options", "dropped"),
    [
        ({"truncation": 1}, {"gate"}),
        ({"hop_weighting": "geometric"}, {"gate"}),
        ({"alpha": 0.3}, {"alpha_logit"}),
        ({"alpha": 1}, {"alpha_logit", "gate"}),
        ({"alpha": 0, "truncation": 1}, {"alpha_logit", "gate", "scale", "key_pos", "key_pos_prefix"}),
        ({"dwc_kernel_size": 0}, {"dwc"}),
        ({"qkv_bias": False}, {"qkv"}),
        ({"use_key_pos": False}, {"key_pos", "key_pos_prefix"}),
    ],
)
def test_an_option_that_is_off_owns_no_parameter(options, dropped):
    assert {name.split(".")[0] for name in shapes().keys() - shapes(**options).keys()} == dropped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncation": 0}, "truncation must be"),
        ({"truncation": 2.5}, "truncation must be"),
        ({"truncation": "inf"}, "geometric"),
        ({"beta": 0.3}, "beta=0.3 does not apply"),
        ({"beta": 1, "hop_weighting": "geometric"}, "strictly between"),
        ({"alpha": 1, "truncation": 5}, "truncation=5 does not apply"),
        ({"alpha": 0, "local_window": 5}, "local_window=5 does not apply"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"local_window": 4}, "odd"),
        ({"dwc_kernel_size": -1}, "dwc_kernel_size must be"),
        ({"feature_map": "gelu"}, "'relu' or 'elu'"),
        ({"use_key_pos": "no"}, "True or False"),
        ({"num_heads": 5}, "must divide"),
        ({"grid_size": None}, "use_key_pos=False"),
        ({"grid_size": (2, 2, 2, 2)}, "one, two or three sides"),
        ({"proj_drop": 1.5}, "proj_drop must be"),
        ({"qk_norm": "false"}, "True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        LiSAAttention(**{"dim": 12, "num_heads": 3, "grid_size": (5, 7)} | options)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 35, 12), "5x7 grid after 1 prefix"), ((36, 12), "batch, tokens, 12")]
)
def test_a_bad_input_is_named(shape, message):
    with pytest.raises(ValueError, match=message):
        LiSAAttention(12, 3, (5, 7), 1)(torch.zeros(shape), (5, 7))


@pytest.mark.parametrize("case", CASES[5:], ids=str)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_resolved_options_rebuild_the_layer_and_it_scripts(case):
    layer, x = case.build()
    twin = LiSAAttention(16, 2, case.grid, case.prefix, lepe=layer.lepe is not None, **layer.options)
    twin.load_state_dict(layer.state_dict())
    torch.testing.assert_close(torch.jit.script(twin)(x, case.grid), layer(x, case.grid))


def test_setting_the_grid_size_changes_no_output():
    layer, x = CASES[1].build()
    before = layer(x, (11, 19))
    layer.set_grid_size((11, 19))
    assert layer.key_pos.shape[:2] == (11, 19)
    torch.testing.assert_close(layer(x, (11, 19)), before)

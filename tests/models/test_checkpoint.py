import argparse
import logging
import re

import pytest
import safetensors.torch
import timm
import torch

from lisa_models.errors import InputError
from lisa_models.models.checkpoint import load_weights
from tests.models.published import (
    as_published_biformer,
    as_published_pvt,
    as_published_swin,
)
from tests.models.small import FAMILIES, create, perturbed


@pytest.fixture
def x():
    return torch.randn(2, 3, 64, 64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pth.tar"


def from_file(path):
    return {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path)}}


ROUTES = {
    "load_weights": lambda family, path: load_weights(create(family), path),
    "other classes": lambda family, path: create(family, num_classes=5, **from_file(path)),
    "features_only": lambda family, path: create(family, features_only=True, **from_file(path)),
    "checkpoint_path": lambda family, path: create(family, features_only=True, checkpoint_path=str(path)),
    "state_dict": lambda family, path: create(
        family, num_classes=5, pretrained=True, pretrained_cfg_overlay={"state_dict": torch.load(path)}
    ),
}


@pytest.mark.parametrize(("family", "route"), [*zip(FAMILIES * 2, [*ROUTES, *ROUTES], strict=False)])
def test_every_route_reports_a_match_and_refuses_a_mismatch(family, route, path, caplog):
    state = create(family).state_dict()
    torch.save(state, path)
    with caplog.at_level(logging.INFO, "lisa_models"):
        ROUTES[route](family, path)
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("lisa_models")]
    assert re.match(r"Loaded \d+ of \d+ tensors", line) and "\n" not in line

    torch.save({name: tensor for name, tensor in state.items() if "blocks.1." not in name}, path)
    with pytest.raises(InputError, match=r"it lacks \S*blocks\.1\."):
        ROUTES[route](family, path)
    for other in set(FAMILIES) - {family}:
        torch.save(create(other).state_dict(), path)
        with pytest.raises(InputError, match="same family"):
            ROUTES[route](family, path)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"depths": (2, 1, 2, 1)}, r"no place for stages\.2\.blocks\.1\."),
        ({"embed_dims": (8, 16, 24, 48)}, r"other shapes for stages\.3\."),
        ({"patch_size": 2}, r"other shapes for stages\.0\.downsample"),
    ],
)
def test_another_size_is_refused_and_changes_nothing(options, fault):
    model = create("pvt")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(InputError, match=fault):
        load_weights(model, create("pvt", **options).state_dict())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["stages.0.blocks.1.attn.key_pos", "norm.weight", "head.bias"])
def test_a_single_lost_tensor_is_no_warm_start(lost):
    state = create("pvt").state_dict()
    del state[lost]
    with pytest.raises(InputError, match=f"it lacks {lost}"):
        load_weights(create("pvt"), state)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_checkpoint_loads_into_features(family, path, x):
    plain, averaged = perturbed(create(family)), perturbed(create(family))
    wrapped = {f"module.{name}": tensor for name, tensor in sorted(plain.state_dict().items())}
    checkpoint = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "state_dict": wrapped}
    for content, source in (
        (checkpoint, plain),
        (checkpoint | {"state_dict_ema": averaged.state_dict()}, averaged),
    ):
        torch.save(content, path)
        expected = source.forward_intermediates(x, [0, 1], intermediates_only=True)
        for route in (from_file(path), {"checkpoint_path": str(path)}):
            features = create(family, features_only=True, out_indices=(0, 1), **route)
            torch.testing.assert_close(features(x), expected, rtol=0, atol=0)
    model = create(family)
    assert "(EMA)" in str(load_weights(model, path))
    load_weights(model, path, use_ema=False)
    assert torch.equal(model(x), plain(x))


def test_a_backbone_is_taken_from_a_larger_model(tmp_path, x):
    source, target = (perturbed(create("swin", features_only=True, out_indices=(1,))) for _ in range(2))
    state = {f"backbone.{name}": tensor for name, tensor in source.state_dict().items()}
    safetensors.torch.save_file(state | {"neck.weight": torch.ones(1)}, tmp_path / "detector.SafeTensors")
    load_weights(target, tmp_path / "detector.SafeTensors", prefix="backbone.")
    torch.testing.assert_close(target(x), source(x), rtol=0, atol=0)


@pytest.mark.parametrize("attention", ["lisa", "softmax", "agent"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tables_are_resized_as_the_forward_pass_would(family, attention):
    source = perturbed(create(family, attention=attention))
    target = create(family, attention=attention, img_size=(96, 160))
    assert not load_weights(target, source.state_dict()).fresh
    x = torch.randn(1, 3, 96, 160)
    torch.testing.assert_close(target(x), source(x), rtol=1e-4, atol=1e-4)


def test_a_flat_table_keeps_its_grid_when_the_count_of_tokens_is_equal():
    source, target = perturbed(create("deit", img_size=(32, 128))), create("deit", img_size=(64, 64))
    assert "pos_embed" in load_weights(target, source.state_dict()).resized
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(target(x), source(x))


def test_swins_relative_bias_follows_the_window():
    target = create("swin", attention="softmax", window_size=12)
    report = load_weights(target, create("swin", attention="softmax").state_dict())
    assert len(report.resized) == 5 and not report.fresh


@pytest.mark.parametrize(("saved", "wanted"), [(3, 1), (1, 3)])
def test_grey_and_colour_stems_agree_on_grey_pictures(saved, wanted):
    source, target = perturbed(create("biformer", in_chans=saved)), create("biformer", in_chans=wanted)
    load_weights(target, source.state_dict())
    grey = torch.randn(1, 1, 64, 64)
    torch.testing.assert_close(
        target(grey.expand(-1, wanted, -1, -1)), source(grey.expand(-1, saved, -1, -1))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_softmax_is_a_warm_start_that_names_what_is_fresh(family, caplog):
    source, target = perturbed(create(family, attention="softmax")), create(family)
    report = load_weights(target, source.state_dict())
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert all(part in str(report) for part in ("fresh", "attn.gate", "attn.alpha_logit", "attn.scale"))
    assert all(".attn." in name for name in report.fresh)
    first = [
        next(m for name, m in model.named_modules() if name.endswith(".attn")) for model in (source, target)
    ]
    projections = [first[0].q, first[0].kv] if family == "pvt" else [first[0].qkv]
    assert torch.equal(first[1].qkv.weight, torch.cat([layer.weight for layer in projections]))
    assert not any(".attn.q" in name for name in load_weights(source, target.state_dict()).fresh)


@pytest.mark.parametrize(
    ("family", "options", "publish"),
    [
        ("pvt", {"attention": "softmax"}, as_published_pvt),
        ("pvt", {"attention": "flatten", "final_norm": False}, as_published_pvt),
        ("swin", {"attention": "softmax"}, as_published_swin),
        ("swin", {"attention": "flatten", "linear_stages": (0, 1)}, as_published_swin),
        ("biformer", {"attention": "softmax"}, as_published_biformer),
    ],
)
def test_published_layouts(family, options, publish):
    source, target = perturbed(create(family, **options)), create(family, **options)
    published = publish(source.state_dict())
    assert published.keys() != source.state_dict().keys()
    assert not load_weights(target, {"model": published}).unused
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_flatten_pvts_idle_final_norm_is_not_passed_off_as_trained(caplog):
    published = as_published_pvt(create("pvt", attention="flatten").state_dict())
    assert not load_weights(create("pvt", attention="flatten", final_norm=False), published).unused
    assert not caplog.records
    assert load_weights(create("pvt", attention="flatten"), published).fresh == ("norm.weight", "norm.bias")
    assert "2 fresh (norm)" in caplog.text


def test_flatten_with_other_heads_starts_its_convolution_afresh():
    report = load_weights(create("pvt"), create("pvt", attention="flatten", num_heads=1).state_dict())
    assert "stages.0.blocks.0.attn.dwc.weight" in report.fresh
    assert "stages.0.blocks.0.attn.key_pos" in report.loaded


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_pickled_code_is_refused_and_never_run(path, tmp_path):
    torch.save({"state_dict": create("deit").state_dict(), "hook": RunsCode(tmp_path / "ran")}, path)
    for route in ("load_weights", "other classes"):
        with pytest.raises(InputError, match="cannot be loaded safely"):
            ROUTES[route]("deit", path)
    assert not (tmp_path / "ran").exists()


def test_unusable_files_are_named(path):
    model = create("deit")
    with pytest.raises(InputError, match=f"no weights at .*{path.name}"):
        load_weights(model, path)
    torch.save(model.state_dict(), path)
    for content in (path.read_bytes()[:5000], b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=path.name):
            load_weights(model, path)
    torch.save([1, 2], path)
    with pytest.raises(InputError, match="found no weights"):
        load_weights(model, path)


def test_pretrained_without_weights_names_the_ways_to_get_some():
    with pytest.raises(
        InputError, match=r"no pretrained.*lisa linearize.*local-dir:.*pretrained_cfg_overlay"
    ):
        timm.create_model("lisa_pvt_tiny", pretrained=True)

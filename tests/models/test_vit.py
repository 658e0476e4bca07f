"""What code written for timm's ViTs expects of ours, and the choice of blocks."""

import pytest
import timm
import torch
from torch.testing import assert_close

from lisa_models.errors import InputError
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.models.small import LAYOUTS, create, perturbed

SHAPE = LAYOUTS["deit"][1] | {"img_size": 64, "num_classes": 7}


def ours_and_timms(**options):
    theirs = perturbed(timm.create_model("vit_tiny_patch16_224", **SHAPE | options)).eval()
    ours = create("deit", attention="softmax", pos_embed_resize="bicubic_antialias", **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def kinds(model):
    return [type(block.attn).__name__.removesuffix("Attention") for block in model.blocks]


@pytest.mark.parametrize(
    "options",
    [
        {"img_size": (43, 70)},
        {"reg_tokens": 2, "no_embed_class": True},
        {"class_token": False, "global_pool": "map", "act_layer": "gelu_tanh"},
    ],
)
def test_a_partial_patch_is_padded_as_in_timm(options):
    ours, theirs = ours_and_timms(dynamic_img_size=True, dynamic_img_pad=True, **options)
    x = torch.randn(2, 3, 43, 70)
    assert_close(ours(x), theirs(x))
    maps = ours.forward_intermediates(x, intermediates_only=True)
    assert maps[0].shape[2:] == (6, 9)
    assert_close(maps, theirs.forward_intermediates(x, intermediates_only=True))
    assert_close(torch.jit.script(ours)(x), theirs(x))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"n": 2, "reshape": True}, {"n": [0, 2], "norm": True}, {"return_prefix_tokens": True}],
)
def test_intermediate_layers_equal_timms(arguments):
    ours, theirs = ours_and_timms(dynamic_img_size=True, reg_tokens=2)
    x = torch.randn(2, 3, 32, 48)
    assert_close(ours.get_intermediate_layers(x, **arguments), theirs.get_intermediate_layers(x, **arguments))


def test_the_patch_embedding_describes_itself_as_timms_does():
    def described(model):
        names = ("grid_size", "img_size", "patch_size", "num_patches")
        return [getattr(model.patch_embed, name) for name in names]

    ours, theirs = ours_and_timms()
    assert described(ours) == described(theirs) == [(8, 8), (64, 64), (8, 8), 64]
    ours.set_input_size((32, 48))
    theirs.set_input_size((32, 48))
    assert described(ours) == described(theirs)


@torch.no_grad()
def test_a_remembered_position_table_follows_the_weights():
    (ours, theirs), x = ours_and_timms(dynamic_img_size=True), torch.randn(1, 3, 160, 160)
    for _ in range(2):
        assert_close([ours(x), ours(x)], [theirs(x)] * 2)
        ours.pos_embed.data.mul_(3)
        theirs.pos_embed.data.mul_(3)


def test_a_hybrid_is_saved_and_starts_from_either_parent(tmp_path):
    model, x = perturbed(create("deit", blocks=[-1, 0])), torch.randn(1, 3, 64, 64)
    assert kinds(model) == ["LiSA", "Softmax", "LiSA"]
    save_model_folder(model, tmp_path)
    assert torch.equal(load_model_folder(tmp_path)(x), model(x))
    assert {name[:13] for name in load_weights(create("deit"), tmp_path).fresh} == {"blocks.1.attn"}
    assert not load_weights(model, create("deit").state_dict()).fresh


@pytest.mark.parametrize("blocks", [[], [3], [-4], [0.5], [True], 2, "0"])
def test_bad_blocks_are_named(blocks):
    with pytest.raises(InputError, match="blocks must list some of the blocks 0 to 2"):
        create("deit", blocks=blocks)


def test_the_attention_is_changed_in_place_and_back(tmp_path):
    model, x = perturbed(create("deit", attention="softmax")).double(), torch.randn(1, 3, 64, 64).double()
    before, options = model(x), model.resolved_options()
    model.set_attention("lisa", [1], truncation=2)
    assert kinds(model) == ["Softmax", "LiSA", "Softmax"] and not model.blocks[1].attn.training
    save_model_folder(model, tmp_path)
    assert_close(load_model_folder(tmp_path).double()(x), model(x), rtol=0, atol=1e-5)
    model.set_attention("softmax")
    assert torch.equal(model(x), before) and model.resolved_options() == options

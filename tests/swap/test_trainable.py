"""Trainable attentions in timm's ViT."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import accelerate
import peft
import pytest
import timm
import torch
from timm.models.vision_transformer import ParallelScalingBlock
from timm.optim import create_optimizer_v2
from torch import nn

from lisa_models import LiSAAttention, linearize, register_attention
from lisa_models.errors import InputError
from lisa_models.layers import registry
from lisa_models.layers.factory import ATTENTIONS
from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.swap import tiny
from tests.swap.tiny import OPTIONS, checkpointed, close, expected, features, gradients

GRID, TURNED = (4, 6), (6, 4)  # as many tokens, so that a stale grid raises no error


def pictures(grid=GRID):
    return tiny.pictures(grid, batch=2)


def run_by_hand(model, x):
    """timm's blocks written out, with each layer's `forward` told the grid."""
    grid = (x.shape[2] // tiny.PATCH, x.shape[3] // tiny.PATCH)
    x = model.norm_pre(model._pos_embed(model.patch_embed(x)))
    for block in model.blocks:
        x = x + block.attn.forward(block.norm1(x), grid)
        x = x + block.mlp(block.norm2(x))
    return model.norm(x)


@pytest.mark.parametrize("attention", [name for name in ATTENTIONS if name not in ("softmax", "landmark")])
def test_every_attention_keeps_qkv_and_proj_and_trains(attention):
    model, x = tiny.from_timm(reg_tokens=2), pictures()
    exact, before = features(model, x), copy.deepcopy(model.state_dict())
    linearize(model, attention)
    torch.testing.assert_close({name: model.state_dict()[name] for name in before}, before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    for batch in (x, pictures(TURNED), pictures((3, 5))):
        close(features(model, batch), run_by_hand(model, batch))
    assert set(gradients(model, model(x).sum())) == set(dict(model.named_parameters()))
    assert torch.equal(features(linearize(model, "softmax"), x), exact)
    assert set(model.state_dict()) == set(before)


def test_it_becomes_the_model_that_we_would_have_built():
    ours = tiny.from_timm("lisa_vit_tiny", truncation=2, reg_tokens=2, pos_embed_resize="bicubic_antialias")
    model, x = linearize(tiny.from_timm(reg_tokens=2), "lisa", truncation=2), pictures()
    model.load_state_dict(ours.state_dict())
    close(model(x), ours(x))


def test_lisa_landmark_starts_as_landmark():
    model, x = tiny.from_timm(), tiny.pictures()
    wanted = expected(model, x)
    close(features(linearize(model, "lisa_landmark", **OPTIONS), x), wanted)


def test_a_hybrid():
    model, x = tiny.from_timm(depth=3), tiny.pictures()
    linearize(model, "lisa", blocks=[0, -1])
    assert [isinstance(block.attn, LiSAAttention) for block in model.blocks] == [True, False, True]
    wanted = expected(model, x)
    close(features(linearize(model, blocks=[1], **OPTIONS), x), wanted)


def test_the_same_request_keeps_what_was_learned_and_another_replaces_it():
    model, x = tiny.sharpened(linearize(tiny.from_timm(), "lisa")), tiny.pictures()
    learned, qkv = model(x), model.blocks[0].attn.qkv
    assert torch.equal(linearize(model, "lisa", truncation=3)(x), learned)
    layer = linearize(model, "lisa", truncation=2).blocks[0].attn
    assert layer.options["truncation"] == 2 and layer.qkv is qkv
    wanted = expected(linearize(copy.deepcopy(model), "softmax"), x)
    close(features(linearize(model, **OPTIONS), x), wanted)


@pytest.fixture
def lisa():
    return tiny.sharpened(linearize(tiny.from_timm(pre_norm=True), "lisa"))


def test_a_model_of_one_size():
    model = linearize(tiny.from_timm(dynamic_img_size=False, img_size=(8, 12)), "lisa")
    x = pictures()
    close(features(tiny.sharpened(model), x), run_by_hand(model, x))


def test_a_pickled_copy_with_a_new_embedding_reads_its_own_grid(lisa):
    lisa(pictures(TURNED))
    model, x = pickle.loads(pickle.dumps(lisa)), pictures()
    with pytest.raises(InputError, match="grid is unknown"):
        model.blocks(torch.randn(1, 25, 32))
    model(pictures(TURNED))
    model.patch_embed = copy.deepcopy(lisa.patch_embed)
    close(features(model, x), run_by_hand(lisa, x))
    assert type(linearize(model, "softmax")) is timm.models.VisionTransformer
    assert not any(module._forward_hooks for module in model.modules())


def test_two_threads_with_different_grids(lisa):
    inputs, both_embedded = [pictures(), pictures(TURNED)], threading.Barrier(2, timeout=60)
    wanted = [run_by_hand(lisa, x) for x in inputs]

    def wait(*_):
        both_embedded.wait()

    lisa.blocks[0].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        close(list(pool.map(lambda x: features(lisa, x), inputs)), wanted)


def test_pictures_that_are_embedded_first_and_then_take_turns(lisa):
    inputs = [pictures(), pictures(TURNED)]
    tokens = [lisa.patch_embed(x) for x in inputs]
    for step in (lisa._pos_embed, lisa.norm_pre, *lisa.blocks, lisa.norm):
        tokens = [step(x) for x in tokens]
    close(tokens, [run_by_hand(lisa, x) for x in inputs])


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (False, True)])
def test_checkpointing_with_several_grids_before_one_backward_pass(lisa, reentrant, compiled, monkeypatch):
    inputs = [pictures(), pictures(TURNED)]
    wanted = gradients(lisa, sum(run_by_hand(lisa, x).sin().mean() for x in inputs))
    if compiled:
        torch.compiler.reset()
        lisa.blocks[0].compile(fullgraph=True, backend="eager", dynamic=False)
    checkpointed(lisa, reentrant, monkeypatch)
    loss = sum(features(lisa, x).sin().mean() for x in inputs)
    with ThreadPoolExecutor(1) as pool:  # a GPU's backward pass has its own thread
        close(pool.submit(gradients, lisa, loss).result(), wanted)


def test_checkpointing_that_copies_its_inputs_is_refused(lisa, monkeypatch):
    checkpointed(lisa, False, monkeypatch)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        loss = features(lisa, pictures()).sum()
    with pytest.raises(InputError, match="offload"):
        loss.backward()


def test_compile_as_one_graph():
    model, x = tiny.sharpened(linearize(tiny.from_timm(depth=1), "lisa")), pictures()
    model(pictures(TURNED))
    torch.compiler.reset()
    close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_adapters_precision_and_dropout_are_kept():
    config = peft.LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.from_timm(qkv_bias=False, proj_drop_rate=0.5).double(), config)
    linearize(model.train(), "lisa")
    assert {tensor.dtype for name, tensor in model.named_parameters() if "lora" not in name} == {
        torch.float64
    }
    seen = []
    model.blocks[0].attn.register_forward_hook(lambda module, inputs, y: seen.append((y == 0).float().mean()))
    found = gradients(model, model(pictures().double()).sum())
    assert sum("lora" in name and bool(gradient.any()) for name, gradient in found.items()) == 4
    model.eval()(pictures().double())
    assert 0.45 < seen[0] < 0.55 and seen[1] == 0


def test_qk_norm_is_kept():
    model = tiny.from_timm(qk_norm=True)
    norm = model.blocks[0].attn.q_norm
    linearize(model, "lisa")
    assert model.blocks[0].attn.q_norm is norm
    assert gradients(model, model(pictures()).sum())["blocks.0.attn.q_norm.weight"].any()


@pytest.mark.parametrize(
    ("build", "attention", "lost"),
    [
        (lambda: tiny.from_timm("eva02_tiny_patch14_224"), "lisa", "rotary positions"),
        (lambda: tiny.from_timm("eva_giant_patch14_224"), "lisa", "EvaAttention"),
        (lambda: tiny.from_timm(block_fn=ParallelScalingBlock), "lisa", "ParallelScalingBlock"),
        (lambda: tiny.from_timm(qk_norm=True), "agent", "qk_norm"),
        (lambda: tiny.from_timm(scale_attn_norm=True), "lisa", "scale_attn_norm"),
        (lambda: tiny.from_timm(attn_drop_rate=0.1), "lisa", "attn_drop_rate=0"),
        (lambda: tiny.from_timm(patch_drop_rate=0.1), "lisa", "patch_drop_rate=0"),
        (tiny.from_transformers, "lisa", "needs a ViT from timm"),
    ],
)
def test_what_would_be_lost_is_refused(build, attention, lost):
    with pytest.raises(InputError, match=lost):
        linearize(build(), attention)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "lisa_vit_tiny"])
def test_qkv_bias_cannot_contradict_the_qkv_that_is_kept(name):
    with pytest.raises(InputError, match="qkv_bias=True"):
        linearize(tiny.from_timm(name), "lisa", qkv_bias=False)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "lisa_vit_tiny"])
def test_an_offloaded_model_is_refused(name):
    with pytest.raises(InputError, match="then offload"):
        linearize(accelerate.cpu_offload(tiny.from_timm(name), torch.device("cpu")), "flatten")


def test_a_mask_is_refused():
    with pytest.raises(InputError, match="attn_mask"):
        linearize(tiny.from_timm(), "lisa")(pictures(), attn_mask=torch.zeros(25, 25))


class Mean(nn.Module):
    """An attention from outside the package."""

    def __init__(self, dim, num_heads, grid, num_prefix_tokens, fused=True):
        super().__init__()
        self.qkv, self.proj = nn.Linear(dim, 3 * dim if fused else dim), nn.Linear(dim, dim)

    def forward(self, x, grid):
        v = self.qkv(x).chunk(3, -1)[2]
        return self.proj(v - v.mean(1, keepdim=True) / grid[0])


def test_a_registered_attention():
    with mock.patch.dict(registry._LAYERS), mock.patch.dict(registry._OPTIONS):
        register_attention("mean", Mean)
        model, x = linearize(tiny.from_timm(), "mean"), pictures()
        close(features(model, x), run_by_hand(model, x))
        with pytest.raises(InputError, match="lose the model's `qkv`"):
            linearize(model, "mean", fused=False)


def test_our_own_vit_changes_only_the_blocks_named(tmp_path):
    model, x = tiny.from_timm("lisa_vit_tiny", attention="softmax", depth=3), pictures()
    qkv = model.blocks[0].attn.qkv
    first = linearize(model, "lisa", blocks=[0], truncation=2).blocks[0].attn
    linearize(model, "lisa", blocks=[1, 2], truncation=2)
    linearize(model, "softmax", blocks=[1])
    assert [isinstance(block.attn, LiSAAttention) for block in model.blocks] == [True, False, True]
    assert model.blocks[0].attn is first and first.qkv is qkv
    with pytest.raises(InputError, match="one attention beside softmax"):
        linearize(model, blocks=[1])
    save_model_folder(model, tmp_path)
    close(load_model_folder(tmp_path)(x), model(x))


def test_timms_optimiser_spares_the_key_tables_of_a_copy_too():
    original = timm.create_model("vit_tiny_patch16_224", depth=2, embed_dim=12)
    before = original.no_weight_decay()
    model = copy.deepcopy(linearize(original, "lisa", blocks=[1]))
    assert linearize(original, "softmax").no_weight_decay() == before
    groups = create_optimizer_v2(model, "adamw", weight_decay=0.05).param_groups
    decays = {id(tensor): group["weight_decay"] for group in groups for tensor in group["params"]}
    layer = model.blocks[1].attn
    tensors = (model.pos_embed, layer.key_pos, layer.key_pos_prefix, layer.gate.fc1.weight)
    assert [decays[id(tensor)] for tensor in tensors] == [0, 0, 0, 0.05]

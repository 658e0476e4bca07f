"""Each picture's grid reaches its own attention, across threads, new embeddings and recomputation."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from lisa_models import linearize, use_backend
from lisa_models.errors import InputError
from tests.swap import tiny
from tests.swap.tiny import (
    GRID,
    OPTIONS,
    TURNED,
    blocks_of,
    by_hand,
    close,
    expected,
    features,
    gradients,
    pictures,
)

pytestmark = pytest.mark.filterwarnings("error:this attention stays exact")


def checkpointed(model, reentrant, monkeypatch):
    if hasattr(model, "blocks"):
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
        model.set_grad_checkpointing()
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def test_two_threads_with_different_grids(model):
    inputs = [pictures(), pictures(TURNED)]
    wanted = [expected(model, x) for x in inputs]
    both_embedded = threading.Barrier(2, timeout=60)

    def wait(*_):
        both_embedded.wait()

    blocks_of(linearize(model, **OPTIONS))[0].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        close(list(pool.map(lambda x: features(model, x), inputs)), wanted)


def test_blocks_without_a_picture_are_refused():
    model = linearize(tiny.from_timm(), **OPTIONS)
    with pytest.raises(InputError, match="grid is unknown"):
        model.blocks(torch.randn(1, 197, 32))


def test_pictures_that_are_embedded_first_and_then_take_turns(model):
    inputs = [pictures(), pictures(TURNED)]
    wanted = [expected(model, x) for x in inputs]
    linearize(model, **OPTIONS)
    if hasattr(model, "blocks"):
        tokens, norm = [model._pos_embed(model.patch_embed(x)) for x in inputs], model.norm
    else:
        tokens, norm = [model.embeddings(x) for x in inputs], model.layernorm
    for block in blocks_of(model):
        tokens = [block(x) for x in tokens]
    close([norm(x) for x in tokens], wanted)


def test_patches_that_get_their_positions_twice_are_told_the_remedy():
    model = linearize(tiny.from_timm(), **OPTIONS)
    patches = model.patch_embed(pictures())
    model.blocks(model._pos_embed(patches))
    with pytest.raises(InputError, match="patch_embed before each _pos_embed"):
        model.blocks(model._pos_embed(patches))


def test_a_new_patch_layer_does_not_inherit_the_last_grid():
    model, x = linearize(tiny.from_timm(), **OPTIONS), pictures()
    wanted = model(x)
    model(pictures(TURNED))
    new = torch.nn.Conv2d(3, 32, tiny.PATCH, tiny.PATCH)
    new.load_state_dict(model.patch_embed.proj.state_dict())
    model.patch_embed.proj = new
    with pytest.raises(InputError, match="call linearize again"):
        model(x)
    assert torch.equal(linearize(model, **OPTIONS)(x), wanted)


def test_a_new_embedding_does_not_inherit_the_last_grid(model):
    name, x = "patch_embed" if hasattr(model, "blocks") else "embeddings", pictures()
    wanted, new = expected(model, x), copy.deepcopy(getattr(model, name))
    features(linearize(model, **OPTIONS), pictures(TURNED))
    setattr(model, name, new)
    with pytest.raises(InputError, match="call linearize again"):
        features(model, x)
    close(features(linearize(model, **OPTIONS), x), wanted)


def test_a_new_embedding_is_noticed_without_a_position_table():
    model, x = tiny.from_timm(pos_embed="none"), pictures()
    wanted, new = expected(model, x), copy.deepcopy(model.patch_embed)
    close(features(linearize(model, **OPTIONS), x), wanted)
    model(pictures(TURNED))
    model.patch_embed = new
    with pytest.raises(InputError, match="call linearize again"):
        model(x)
    close(features(linearize(model, **OPTIONS), x), wanted)


def test_an_embedding_that_peft_has_copied_does_not_inherit_the_last_grid():
    model = linearize(tiny.from_timm(), **OPTIONS)
    model(pictures(TURNED))
    config = peft.LoraConfig(target_modules=["qkv"], modules_to_save=["patch_embed"])
    with pytest.raises(InputError, match="the grid is unknown"):
        peft.get_peft_model(model, config)(pictures())


def test_checkpointing_recomputes_on_the_backend_that_has_ended(model, monkeypatch):
    x = pictures()
    with use_backend("reference"):
        wanted = gradients(model, features(linearize(model, **OPTIONS), x).sin().mean())
        loss = features(checkpointed(model, False, monkeypatch), x).sin().mean()
    close(gradients(model, loss), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_several_grids_before_one_backward_pass(model, reentrant, monkeypatch):
    inputs = {grid: pictures(grid) for grid in (GRID, TURNED, (9, 9))}
    loss = 0
    for grid, x in inputs.items():
        with by_hand(grid):
            loss = loss + features(model, x).sin().mean()
    wanted = gradients(model, loss)
    checkpointed(linearize(model, **OPTIONS), reentrant, monkeypatch)
    loss = sum(features(model, x).sin().mean() for x in inputs.values())
    with ThreadPoolExecutor(1) as pool:  # a GPU's backward pass has its own thread
        close(pool.submit(gradients, model, loss).result(), wanted)


def test_checkpointing_that_copies_its_inputs_is_refused(model, monkeypatch):
    checkpointed(linearize(model, **OPTIONS), False, monkeypatch)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        loss = features(model, pictures()).sum()
    with pytest.raises(InputError, match="offload"):
        loss.backward()


@pytest.mark.parametrize("grids", [[TURNED], pytest.param([GRID, TURNED], marks=pytest.mark.slow)])
def test_compile_as_one_graph_with_checkpointing_inside(build, grids, monkeypatch):
    torch.compiler.reset()
    model = build(**{"depth" if build is tiny.from_timm else "num_hidden_layers": 1})
    checkpointed(linearize(model, **OPTIONS), False, monkeypatch)
    compiled = torch.compile(lambda x: features(model, x), fullgraph=True, backend="eager", dynamic=False)
    features(model, pictures())
    for x in map(pictures, grids):
        result = compiled(x)
        close(result, features(model, x))


def test_the_grid_outlives_a_break_in_the_graph():
    torch.compiler.reset()
    model, x = tiny.from_timm(depth=1), pictures()
    wanted = expected(model, x)
    linearize(model, **OPTIONS)(pictures(TURNED))
    patches = torch.compile(lambda x: model.patch_embed(x), backend="eager")(x)
    close(model.norm(model.blocks(model._pos_embed(patches))), wanted)


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpointing_around_a_compiled_block(wrapped, monkeypatch):
    torch.compiler.reset()
    model, inputs = linearize(tiny.from_timm(depth=1), **OPTIONS), [pictures(), pictures(TURNED)]
    wanted = gradients(model, sum(features(model, x).sin().mean() for x in inputs))
    settings = {"fullgraph": True, "backend": "eager", "dynamic": False}
    if wrapped:
        model.blocks[0] = torch.compile(model.blocks[0], **settings)
    else:
        model.blocks[0].compile(**settings)
    checkpointed(model, False, monkeypatch)
    loss = sum(features(model, x).sin().mean() for x in inputs)
    with ThreadPoolExecutor(1) as pool:
        close(list(pool.submit(gradients, model, loss).result().values()), list(wanted.values()))

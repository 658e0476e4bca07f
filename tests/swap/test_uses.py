"""A linearized model works wherever it did."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.utils.checkpoint import checkpoint

from lisa_models import linearize, use_backend
from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder, save_model_folder
from lisa_models.ops import landmark_attention, record_landmarks
from lisa_models.swap.linearize import describe_attention
from tests.swap import tiny
from tests.swap.tiny import (
    OPTIONS,
    TOKENS,
    blocks_of,
    by_hand,
    checkpointed,
    close,
    expected,
    features,
    gradients,
    pictures,
)

pytestmark = pytest.mark.filterwarnings("error:this attention stays exact")


def unfuse(model):
    if hasattr(model, "blocks"):
        for block in model.blocks:
            block.attn.fused_attn = False
    else:
        model.set_attn_implementation("eager")


@pytest.mark.parametrize("fused", [True, False])
def test_small_pictures_keep_every_bit(model, fused):
    if not fused:
        unfuse(model)
    x, tokens = pictures(), TOKENS
    exact = features(model, x)
    assert torch.equal(features(linearize(model), x), exact)
    assert torch.equal(features(linearize(model, **OPTIONS | {"exact_below": tokens + 1}), x), exact)
    assert not torch.allclose(
        features(linearize(model, **OPTIONS | {"exact_below": tokens}), x), exact, atol=1e-2
    )


@pytest.mark.parametrize("unfused_first", [True, False])
def test_unfused_attention_is_replaced_too(model, unfused_first):
    x = pictures()
    wanted = expected(model, x)
    if unfused_first:
        unfuse(model)
    linearize(model, **OPTIONS)
    if not unfused_first:
        unfuse(model)
    close(features(model, x), wanted)


def test_an_unfused_attention_keeps_its_scale():
    model, x = tiny.from_timm(), pictures()
    rescaled = copy.deepcopy(model)
    unfuse(model)
    for block, other in zip(model.blocks, rescaled.blocks, strict=True):
        block.attn.scale *= 0.5
        other.attn.q_norm.register_forward_hook(lambda module, inputs, q: 0.5 * q)
    close(features(linearize(model, **OPTIONS), x), expected(rescaled, x))


def test_a_hook_that_reads_timms_attention_matrix_still_gets_it():
    model, x, seen = tiny.from_timm(depth=1), pictures(), []
    unfuse(model)
    model.blocks[0].attn.attn_drop.register_forward_hook(lambda module, inputs, matrix: seen.append(matrix))
    model(x)
    with pytest.warns(UserWarning, match="stays exact.*attn_drop"):
        linearize(model, **OPTIONS)(x)
    assert len(seen) == 2 and torch.equal(*seen)


def test_a_replaced_function_is_noticed(model, monkeypatch):
    x, fused = pictures(), F.scaled_dot_product_attention
    exact, wanted = features(model, x), expected(model, x)
    linearize(model, **OPTIONS)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **named: fused(*args, **named))
    close(features(model, x), wanted)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: written_out(q, k, v))
    with pytest.warns(UserWarning, match="replaced that function"):
        close(features(model, x), exact)


def written_out(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


class Fused(timm.layers.Attention):
    def forward(self, x, **named):
        return super().forward(x, **named)


class Unfused(timm.layers.Attention):
    def forward(self, x, **_):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(written_out(q, k, v).transpose(1, 2).flatten(2))


def test_a_replaced_class_is_served_or_noticed():
    model, x = tiny.from_timm(depth=1), pictures()
    exact, wanted = features(model, x), expected(model, x)
    layer = linearize(model, **OPTIONS).blocks[0].attn
    layer.__class__ = Fused
    close(features(model, x), wanted)
    layer.__class__ = Unfused
    with pytest.warns(UserWarning, match="Unfused did not call"):
        close(features(model, x), exact)
    assert "replaced its class with Unfused" in describe_attention(model)
    linearize(model, "softmax")
    assert type(layer) is Unfused


def test_other_models_are_left_alone_in_other_threads_and_after_an_interrupt():
    model, x = tiny.from_timm(), pictures()
    other, exact, wanted = copy.deepcopy(model), features(model, x), expected(model, x)
    layer, both_inside = linearize(model, **OPTIONS).blocks[0].attn, threading.Barrier(3, timeout=60)

    def wait(*_):
        both_inside.wait()

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        layer.qkv.register_forward_hook(wait),
        layer.proj.register_forward_hook(wait),
        ThreadPoolExecutor(2) as pool,
    ):
        results = [pool.submit(features, model, x) for _ in range(2)]
        wait()
        meanwhile = features(other, x)
        wait()
    close([result.result() for result in results], [wanted, wanted])
    with layer.qkv.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert torch.equal(meanwhile, exact) and torch.equal(features(other, x), exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_alike_in_another_thread(model, reentrant, monkeypatch):
    x = pictures()
    with use_backend("portable"):
        wanted = gradients(model, expected(model, x).sin().mean())
        loss = features(checkpointed(linearize(model, **OPTIONS), reentrant, monkeypatch), x).sin().mean()
    monkeypatch.setenv("LISA_BACKEND", "triton")  # which would raise
    with ThreadPoolExecutor(1) as pool:  # a GPU's backward pass has its own thread
        close(pool.submit(gradients, model, loss).result(), wanted)


class Recomputing(torch.nn.Module):
    def forward(self, x):
        return checkpoint(F.scaled_dot_product_attention, x, x, x, use_reentrant=False)


def test_a_module_that_checkpoints_its_own_attention_is_served_only_without_gradients():
    model, x = linearize(Recomputing(), **OPTIONS), torch.randn(1, 1, TOKENS, 8, requires_grad=True)
    with pytest.warns(UserWarning, match="checkpoints its own"):
        model(x).sum().backward()
    with torch.no_grad():
        close(model(x), landmark_attention(x, x, x, **OPTIONS))


@pytest.mark.parametrize("library", ["timm", "transformers", "torch"])
def test_compile_as_one_graph(library, monkeypatch):
    torch.compiler.reset()
    if library == "torch":
        model, x = tiny.torch_encoder(1).requires_grad_(False), torch.randn(1, TOKENS, 16)
    else:
        model = tiny.from_timm(depth=1) if library == "timm" else tiny.from_transformers(num_hidden_layers=1)
        model, x = checkpointed(model, False, monkeypatch), pictures()
    run = model if library == "torch" else lambda x: features(model, x)
    exact = run(x)
    linearize(model, **OPTIONS)
    result = torch.compile(run, fullgraph=True, backend="eager")(x)
    close(result, run(x))
    assert not torch.allclose(result, exact, atol=1e-2)


def test_blocks_and_a_second_call(model):
    x = pictures()
    first, last, both = (expected(model, x, calls=calls) for calls in ([0], [1], [0, 1]))
    close(features(linearize(model, blocks=[-1], **OPTIONS), x), last)
    close(features(linearize(model, blocks=range(1), **OPTIONS), x), both)
    close(features(linearize(model, **OPTIONS), x), both)
    close(features(linearize(model, "softmax", blocks=[1]), x), first)


def test_undoing_leaves_no_trace(model):
    def anatomy():
        return [
            (type(module), type(getattr(module, "config", None)), set(vars(module)), hooks)
            for module in model.modules()
            for hooks in [len(module._forward_hooks) + len(module._forward_pre_hooks)]
        ]

    before = anatomy()
    linearize(linearize(model), tolerance=0.04)
    assert anatomy() != before
    linearize(linearize(model, "softmax"), "softmax")
    assert anatomy() == before


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"blocks": [0, 2]}, InputError, "block 2.*0 to 1"),
        ({"blocks": []}, InputError, "one or more"),
        ({"blocks": 1}, InputError, "blocks must list"),
        ({"blocks": "01"}, InputError, "blocks must list"),
        ({"attention": "landmarks"}, ValueError, "landmark"),
        ({"tolerance": -1}, ValueError, "tolerance must"),
        ({"windows": 8}, TypeError, "windows"),
        ({"truncation": 2}, ValueError, "truncation"),
        ({"attention": "softmax", "tolerance": 1}, ValueError, "tolerance"),
    ],
)
def test_a_bad_request_changes_nothing(arguments, error, words):
    model = linearize(tiny.from_timm(), tolerance=0.04)
    before = describe_attention(model)
    with pytest.raises(error, match=words):
        linearize(model, **arguments)
    assert describe_attention(model) == before


def test_one_refused_tower_leaves_the_others_alone():
    model, x = tiny.from_timm(), pictures()
    exact = model(x)
    with pytest.raises(InputError, match="linear already"):
        linearize(torch.nn.ModuleList([model, tiny.from_timm("lisa_vit_tiny")]), **OPTIONS)
    assert torch.equal(model(x), exact)


def test_a_shared_config_is_left_alone():
    model, x = tiny.from_transformers(attn_implementation="eager"), pictures()
    other = tiny.sharpened(type(model)(model.config))
    exact, settings = features(other, x), model.config.to_dict()
    linearize(model, **OPTIONS)(x)
    assert torch.equal(features(other, x), exact) and model.config.to_dict() == settings


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_are_independent(model, duplicate):
    x = pictures()
    exact, wanted = features(model, x), expected(model, x)
    linearize(model, **OPTIONS)
    kept, undone = duplicate(model), linearize(duplicate(model), "softmax")
    close(features(model, x), wanted)
    tiny.sharpened(linearize(model, "softmax"))
    close(features(kept, x), wanted)
    assert torch.equal(features(undone, x), exact)


def test_an_export_is_exact():
    model, x = tiny.torch_encoder(1), torch.randn(1, TOKENS, 16)
    exact, sizes = model(x), ({1: torch.export.Dim("tokens")},)
    close(
        torch.export.export(
            linearize(model, tolerance=100, exact_below=9), (x,), dynamic_shapes=sizes
        ).module()(x),
        exact,
    )


def test_autocast(build):
    model = tiny.from_timm("eva02_tiny_patch14_224") if build is tiny.from_timm else build("DINOv3ViTModel")
    x = pictures()
    with torch.autocast("cpu", torch.bfloat16):
        wanted = expected(model, x)
        close(features(linearize(model, **OPTIONS), x), wanted)


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora(model, lora_first):
    targets = ["qkv", "proj"] if hasattr(model, "blocks") else ["q_proj", "v_proj", "projection"]
    config, x = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), pictures()

    def adapted(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, config).eval()

    plain = adapted(copy.deepcopy(model))
    wanted = expected(plain, x)
    model = linearize(adapted(model), **OPTIONS) if lora_first else adapted(linearize(model, **OPTIONS))
    close(gradients(model, features(model, x).sin().mean()), gradients(plain, wanted.sin().mean()))
    close(features(model.merge_and_unload(), x), expected(plain.merge_and_unload(), x))


@pytest.mark.parametrize("offloaded_first", [True, False])
@torch.no_grad()
def test_accelerates_hooks(model, offloaded_first):
    x, cpu = pictures(), torch.device("cpu")
    wanted = expected(model, x)
    if offloaded_first:
        linearize(accelerate.cpu_offload(model, cpu), **OPTIONS)
    else:
        accelerate.cpu_offload(linearize(model, **OPTIONS), cpu)
    for block in blocks_of(model):
        assert all(tensor.is_meta for tensor in block.parameters())
    accelerate.hooks.remove_hook_from_module(model)  # the root's own tensors load only in `forward`
    close(features(model, x), wanted)


def test_a_replaced_forward_is_left():
    model = tiny.from_timm()
    model.blocks[1].attn.forward = lambda x, **_: x
    with pytest.warns(UserWarning, match="replaced the forward"), record_landmarks() as record:
        linearize(model, **OPTIONS)(pictures())
    assert len(record.calls) == 1


def test_save_pretrained_writes_the_publishers_model(tmp_path):
    model, x = tiny.from_transformers(), pictures()
    exact, wanted = features(model, x), expected(model, x)
    linearize(model, **OPTIONS).save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    close(features(loaded, x), exact)
    close(features(linearize(loaded, **OPTIONS), x), wanted)


@pytest.mark.parametrize("blocks", [None, [1]])
def test_our_own_model_is_saved_as_it_now_is(tmp_path, blocks):
    model, x = tiny.from_timm("lisa_vit_tiny", attention="softmax"), pictures()
    wanted = expected(model, x, calls=blocks)
    save_model_folder(linearize(model, blocks=blocks, **OPTIONS), tmp_path)
    close(features(load_model_folder(tmp_path), x), wanted)


def test_a_pipeline():
    processor = transformers.ViTImageProcessor(do_resize=False)
    model = tiny.from_transformers("Dinov2ForImageClassification")
    classify = transformers.pipeline("image-classification", model, image_processor=processor, device="cpu")
    picture = Image.fromarray(torch.randint(256, (48, 56, 3), dtype=torch.uint8).numpy())
    with by_hand():
        wanted = classify(picture)
    assert classify(picture) != wanted
    with pytest.raises(TypeError, match="pipeline's"):
        linearize(classify)
    linearize(classify.model, **OPTIONS)
    assert classify(picture) == wanted


def test_timms_feature_extraction_by_tracing():
    model = tiny.from_timm(dynamic_img_size=False, img_size=(48, 56))
    x = pictures()
    wanted = expected(model, x)
    extractor = timm.models.create_feature_extractor(linearize(model, **OPTIONS), ["norm"])
    close(extractor(x)["norm"], wanted)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_transformers_mask_of_padding(implementation):
    model, x, mask = (
        tiny.from_transformers(),
        pictures(batch=2),
        torch.arange(TOKENS) < torch.tensor([[650], [90]]),
    )
    wanted = expected(model, x, attention_mask=mask)
    model.set_attn_implementation(implementation)
    close(features(linearize(model, **OPTIONS), x, attention_mask=mask), wanted)


BAND = (torch.arange(TOKENS)[:, None] + torch.arange(TOKENS)) < TOKENS  # its first row hides nothing
BY_HEAD = (torch.arange(TOKENS) < torch.tensor([[650], [660]]))[None, :, None]


@pytest.mark.parametrize(
    ("build", "changes", "inputs", "cause"),
    [
        (tiny.from_timm, {}, {"attn_mask": BAND}, "mask"),
        (tiny.from_timm, {}, {"attn_mask": BY_HEAD}, "mask"),
        (tiny.from_timm, {}, {"attn_mask": 1.0 * ~BAND}, "bias"),
        (tiny.from_timm, {}, {"attn_mask": torch.zeros(TOKENS, TOKENS, requires_grad=True)}, "bias"),
        (tiny.from_timm, {}, {"is_causal": True}, "causal"),
        (tiny.from_timm, {"attn_drop_rate": 0.5}, {}, "attention dropout"),
        (tiny.from_transformers, {"attention_probs_dropout_prob": 0.5}, {}, "attention dropout"),
    ],
)
def test_what_cannot_be_served_stays_exact_and_says_so(build, changes, inputs, cause):
    model, x = build(**changes), pictures()
    served = None if inputs else expected(model, x)
    torch.manual_seed(1)
    exact = features(model.train(), x, **inputs)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match=f"stays exact.*{cause}"):
        assert torch.equal(features(linearize(model, **OPTIONS), x, **inputs), exact)
    if served is not None:
        close(features(model.eval(), x), served)


@pytest.mark.parametrize("in_config", [False, True])
def test_output_attentions(in_config):
    asked = {"output_attentions": True}
    model, x = tiny.from_transformers(attn_implementation="eager", **asked if in_config else {}), pictures()
    exact = model(x, **asked).attentions
    with pytest.warns(UserWarning, match="output_attentions"):
        close(linearize(model, **OPTIONS)(x, **{} if in_config else asked).attentions, exact)
    assert len(exact) == 2

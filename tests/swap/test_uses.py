"""A linearized model works wherever it did."""

import copy
import io

import accelerate
import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lisa_models import linearize
from lisa_models.errors import InputError
from lisa_models.models.folder import load_model_folder, save_model_folder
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
    x, tokens = pictures(), GRID[0] * GRID[1]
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


def test_another_implementation_serves_small_pictures_under_its_own_name():
    names = []

    def attend(module, *args, **kwargs):
        names.append(module.config._attn_implementation)
        return sdpa_attention_forward(module, *args, **kwargs)

    transformers.AttentionInterface.register("named", attend)
    linearize(tiny.from_transformers(attn_implementation="named"))(pictures())
    assert names == ["named", "named"]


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
    linearize(linearize(model), window=8)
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
        ({"landmarks": 0}, ValueError, "landmarks must"),
        ({"windows": 8}, TypeError, "windows"),
        ({"truncation": 2}, ValueError, "truncation"),
        ({"attention": "softmax", "window": 8}, ValueError, "window"),
    ],
)
def test_a_bad_request_changes_nothing(model, arguments, error, words):
    x = pictures()
    before = features(linearize(model, **OPTIONS), x)
    with pytest.raises(error, match=words):
        linearize(model, **arguments)
    assert torch.equal(features(model, x), before)


def test_one_refused_tower_leaves_the_others_alone():
    model, x = tiny.from_timm(), pictures()
    exact = model(x)
    with pytest.raises(InputError, match="mask_ratio"):
        linearize(torch.nn.ModuleList([model, tiny.from_transformers("ViTMAEModel")]), **OPTIONS)
    assert torch.equal(model(x), exact)


def test_a_shared_config_is_left_alone():
    model, x = tiny.from_transformers(), pictures()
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
    features(linearize(model, **OPTIONS), pictures(TURNED))
    kept, undone = duplicate(model), linearize(duplicate(model), "softmax")
    close(features(model, x), wanted)
    tiny.sharpened(linearize(model, "softmax"))
    close(features(kept, x), wanted)
    assert torch.equal(features(undone, x), exact)
    assert not any(module._forward_hooks for module in undone.modules())


@pytest.mark.slow
def test_export(build):
    model, x = build(**{"depth" if build is tiny.from_timm else "num_hidden_layers": 1}), pictures()
    model.forward = getattr(model, "forward_features", model.forward)
    wanted = expected(model, x)
    result = torch.export.export(linearize(model, **OPTIONS), (x,)).module()(x)
    close(getattr(result, "last_hidden_state", result), wanted)


@pytest.mark.slow
def test_export_keeps_a_real_mask():
    model, x, inputs = tiny.from_transformers(num_hidden_layers=1), pictures(), {"attention_mask": MASK}
    exact = features(model, x, **inputs)
    with pytest.warns(UserWarning, match="stays exact.*mask"):
        exported = torch.export.export(linearize(model, **OPTIONS), (x,), inputs).module()
    close(features(exported, x, **inputs), exact)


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
    turned = pictures(TURNED)
    close(features(model.merge_and_unload(), turned), expected(plain.merge_and_unload(), turned))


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


def test_a_replaced_forward_is_refused():
    model = tiny.from_timm()
    model.blocks[1].attn.forward = lambda x, **_: x
    with pytest.raises(InputError, match="replaced the forward of block 1"):
        linearize(model)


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
    picture = Image.fromarray(torch.randint(256, (20, 36, 3), dtype=torch.uint8).numpy())
    with by_hand():
        wanted = classify(picture)
    assert classify(picture) != wanted
    with pytest.raises(TypeError, match="pipeline's"):
        linearize(classify)
    linearize(classify.model, **OPTIONS)
    assert classify(picture) == wanted


def test_timms_feature_extraction_by_tracing():
    model = tiny.from_timm(dynamic_img_size=False, img_size=(20, 36))
    x = pictures()
    wanted = expected(model, x)
    extractor = timm.models.create_feature_extractor(linearize(model, **OPTIONS), ["norm"])
    close(extractor(x)["norm"], wanted)


TOKENS = 1 + GRID[0] * GRID[1]
MASK = (torch.arange(TOKENS) < 100).expand(2, -1)


@pytest.mark.parametrize(
    ("build", "changes", "inputs", "cause"),
    [
        (tiny.from_timm, {}, {"attn_mask": MASK[:, None, None]}, "mask"),
        (tiny.from_timm, {}, {"attn_mask": torch.eye(TOKENS)}, "bias"),
        (tiny.from_timm, {}, {"is_causal": True}, "mask"),
        (tiny.from_timm, {"attn_drop_rate": 0.5}, {}, "attention dropout"),
        (tiny.from_timm, {"patch_drop_rate": 0.5}, {}, "dropped"),
        (tiny.from_transformers, {}, {"attention_mask": MASK}, "mask"),
        (tiny.from_transformers, {"attn_implementation": "eager"}, {"attention_mask": MASK}, "mask"),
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

"""Tiny random copies of other libraries' models, and what each should answer once it is linearized."""

from contextlib import contextmanager
from unittest import mock

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from lisa_models.ops import landmark_attention

OPTIONS = {"tolerance": 100.0, "exact_below": 0}  # every head takes the coarsest level
GRID, PATCH = (24, 28), 2  # on fewer tokens not even that level pays
TOKENS = 1 + GRID[0] * GRID[1]
TEXT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = TEXT | {"image_size": 16, "patch_size": PATCH}


def pictures(grid=GRID, batch=1):
    return torch.randn(batch, 3, grid[0] * PATCH, grid[1] * PATCH)


def sharpened(model):
    """Fresh weights attend to all tokens alike, and then every approximation is right."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.3)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def from_timm(name="vit_tiny_patch16_224", **changes):
    sizes = {
        "img_size": 16,
        "patch_size": PATCH,
        "embed_dim": 32,
        "depth": 2,
        "num_heads": 2,
        "num_classes": 3,
    }
    if not name.startswith("lisa_"):
        sizes["dynamic_img_size"] = True
    return sharpened(timm.create_model(name, **sizes | changes))


def from_transformers(name="Dinov2Model", **changes):
    kind = getattr(transformers, name)
    return sharpened(kind(kind.config_class(**VISION | changes)))


def features(model, x, **inputs):
    if hasattr(model, "forward_features"):
        return model.forward_features(x, **inputs)
    return model(x, **inputs).last_hidden_state


@contextmanager
def by_hand(calls=None, options=OPTIONS):
    """The oracle: an untouched model, whose fused attention is replaced outright. Masks must mark padding."""
    exact, count = F.scaled_dot_product_attention, 0

    def attend(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        nonlocal count
        count += 1
        if calls is not None and count - 1 not in calls:
            return exact(q, k, v, attn_mask, scale=scale)
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        mask = None if attn_mask is None else attn_mask[:, :1, :1]
        with mock.patch.object(F, "scaled_dot_product_attention", exact):
            return landmark_attention(q, k, v, mask, scale=scale, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", attend):
        yield


def expected(model, x, calls=None, **inputs):
    """Call this before `linearize`. It also makes sure that doing nothing would be noticed."""
    with by_hand(calls):
        result = features(model, x, **inputs)
    assert (result - features(model, x, **inputs)).abs().max() > 1e-2
    return result


def checkpointed(model, reentrant, monkeypatch):
    if hasattr(model, "blocks"):
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
        model.set_grad_checkpointing()
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def torch_encoder(layers=2, **changes):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, **{"batch_first": True} | changes)
    return sharpened(nn.TransformerEncoder(layer, layers, enable_nested_tensor=layer.self_attn.batch_first))


def close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: tensor.grad.clone() for name, tensor in model.named_parameters() if tensor.grad is not None}


def blocks_of(model):
    return model.blocks if hasattr(model, "blocks") else model.encoder.layer

"""Tiny random copies of other libraries' models, and what each should answer once it is linearized."""

from contextlib import contextmanager
from unittest import mock

import timm
import torch
import torch.nn.functional as F
import transformers

from lisa_models.ops import landmark_attention

OPTIONS = {"landmarks": 4, "window": 8, "exact_below": 0}
GRID, PATCH = (10, 18), 2  # neither square nor a multiple of the tile
TEXT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = TEXT | {"image_size": 16, "patch_size": PATCH}
TURNED = GRID[::-1]  # as many tokens, so that a stale grid raises no error


def pictures(grid=GRID, batch=2):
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


def with_text(name):
    kind = getattr(transformers, name)
    text = TEXT | {"vocab_size": 9, "max_position_embeddings": 200, "bos_token_id": 1, "eos_token_id": 8}
    return sharpened(kind(kind.config_class(text_config=text, vision_config=VISION)))


def features(model, x, **inputs):
    if hasattr(model, "forward_features"):
        return model.forward_features(x, **inputs)
    return model(x, **inputs).last_hidden_state


@contextmanager
def by_hand(grid=GRID, prefix=1, calls=None, options=OPTIONS):
    """The oracle: an untouched model, whose fused attention is replaced outright and is told the grid."""
    exact, count = F.scaled_dot_product_attention, 0

    def attend(q, k, v, scale=None, **others):
        nonlocal count
        count += 1
        if q.shape[2] != prefix + grid[0] * grid[1] or (calls is not None and count - 1 not in calls):
            return exact(q, k, v, scale=scale, **others)
        with mock.patch.object(F, "scaled_dot_product_attention", exact):
            return landmark_attention(q, k, v, grid, prefix, scale=scale, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", attend):
        yield


def expected(model, x, prefix=1, calls=None, **inputs):
    """Call this before `linearize`. It also makes sure that doing nothing would be noticed."""
    with by_hand((x.shape[2] // PATCH, x.shape[3] // PATCH), prefix, calls):
        result = features(model, x, **inputs)
    assert (result - features(model, x, **inputs)).abs().max() > 1e-2
    return result


def close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: tensor.grad.clone() for name, tensor in model.named_parameters() if tensor.grad is not None}


def blocks_of(model):
    return model.blocks if hasattr(model, "blocks") else model.encoder.layer

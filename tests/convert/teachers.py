"""Tiny random ViTs, saved by the libraries that real teachers come from."""

import json

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

from lisa_models.loading.opening import open_model

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
TIMM_SHAPE = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 16, "patch_size": 4}
LABELS = {0: "[red]cat", 1: "dog", 2: "yak"}


@torch.no_grad()
def randomise(model):
    """Fresh biases, norms and layer scales are all alike, which would hide a swap."""
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and not name.endswith("bias")
        parameter.normal_(float(is_gain), 0.2)
    return model.eval()


def save_transformers(folder, architecture="ViTForImageClassification", saving=(), **changes):
    kind, shape = getattr(transformers, architecture), SHAPE | {"intermediate_size": 64}
    if "vision_config" in kind.config_class.sub_configs:
        text = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        shape = {"vision_config": shape, "text_config": text | {"vocab_size": 8}}
    model = randomise(kind(kind.config_class(**shape | {"id2label": LABELS} | changes)))
    model.save_pretrained(folder, **dict(saving))
    return model


def save_timm(folder, architecture="vit_tiny_patch16_224", **changes):
    options = TIMM_SHAPE | {"num_classes": 3} | changes
    overlay = {"input_size": (3, 16, 16)}
    model = randomise(timm.create_model(architecture, pretrained_cfg_overlay=overlay, **options))
    save_for_hf(model, folder, model_args=options, safe_serialization=True)
    return model


def load_teacher(name, say=print):
    return open_model(name, "teacher", say)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_pictures(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for number in range(count):
        blobs = Image.fromarray(generator.integers(256, size=(3, 4, 3), dtype=np.uint8))
        blobs.resize((24, 18), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    return folder

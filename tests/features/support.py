import json

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize, to_tensor


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def write_noise(folder, *names, size=(12, 20)):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(*size, seed).save(folder / name)
    return folder


def pixels(picture, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD):
    return normalize(to_tensor(picture), mean, std)[None]


@torch.no_grad()
def by_transformers(model, picture, patch=4):
    """A DINOv2's map and class token."""
    tokens = model(pixels(picture)).last_hidden_state[0]
    return {"patches": tokens[1:].unflatten(0, (picture.height // patch, -1)), "pooled": tokens[0]}


def read(path):
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["lisa_features"])


def files_in(folder):
    """Each file's identity, which changes if it is written again."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_mtime_ns, path.read_bytes()) for path in paths
    }


def close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)

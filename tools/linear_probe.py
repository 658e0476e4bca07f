"""Score ways to run a frozen ViT on large pictures, by a linear head: python -m tools.linear_probe DATA

DATA is laid out as ADE20K is: images/ and annotations/, each with training/ and validation/, and label 0 for
unlabelled. Landmark attention uses the head that was fitted on exact softmax. Tiles and shrinking each get
a head of their own.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

from lisa_models import linearize
from lisa_models.pictures.finding import find_images
from lisa_models.pictures.opening import open_image, upright
from lisa_models.pictures.reading import read_image
from lisa_models.runtime.hardware import timed

EXACT, LANDMARKS = "exact softmax", "landmark attention"
WEIGHT_DECAY = 1e-3
Way = Callable[[Image.Image], Tensor]  # to a map of features, (C, rows, columns)


def ways_to_run(exact: nn.Module, height: int, width: int) -> dict[str, Way]:
    linear, statistics_of = linearize(copy.deepcopy(exact)), timm.data.resolve_model_data_config(exact)

    @torch.no_grad()
    def run(model: nn.Module, picture: Image.Image, shrink: int = 1, cuts: int = 1) -> Tensor:
        resized = picture.resize((width // shrink, height // shrink), Image.Resampling.BICUBIC)
        pixels = normalize(to_tensor(resized), statistics_of["mean"], statistics_of["std"])
        tiles = torch.stack([tile for band in pixels.chunk(cuts, 1) for tile in band.chunk(cuts, 2)])
        [maps] = model.forward_intermediates(tiles, indices=1, norm=True, intermediates_only=True)
        return torch.cat([torch.cat(list(band), 2) for band in maps.chunk(cuts)], 1)

    return {
        EXACT: lambda picture: run(exact, picture),
        LANDMARKS: lambda picture: run(linear, picture),
        "four tiles": lambda picture: run(exact, picture, cuts=2),
        "half the size": lambda picture: run(exact, picture, shrink=2),
    }


def read_frames(data: Path, split: str, count: int) -> list[tuple[Image.Image, Tensor]]:
    """Evenly spaced pictures, each with its labels. An unlabelled pixel becomes −1."""
    paths, frames = find_images(data / "images" / split), []
    for place in np.linspace(0, len(paths) - 1, min(count, len(paths))).round().astype(int):
        with open_image(data / "annotations" / split / f"{paths[place].stem}.png") as mask:
            frames.append((read_image(paths[place]), torch.tensor(np.array(upright(mask))).long() - 1))
    return frames


def fit_head(maps: list[Tensor], masks: list[Tensor], classes: int) -> nn.Linear:
    """Logistic regression, from each patch to the shares of the classes among its pixels."""
    x = torch.cat([features.flatten(1).T for features in maps])
    pixels = (F.one_hot(mask + 1, classes + 1)[..., 1:].permute(2, 0, 1).float() for mask in masks)
    shares = torch.cat([F.adaptive_avg_pool2d(p, maps[0].shape[1:]).flatten(1).T for p in pixels])
    head = nn.Linear(x.shape[1], classes)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(head(x), shares) + WEIGHT_DECAY / 2 * head.weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return head.requires_grad_(False)


def mean_iou(head: nn.Linear, maps: list[Tensor], masks: list[Tensor]) -> float:
    """In percent, at the masks' own size, over the classes that are present or predicted."""
    classes = head.out_features
    counts = torch.zeros(classes * classes)
    for features, mask in zip(maps, masks, strict=True):
        logits = head(features.permute(1, 2, 0)).permute(2, 0, 1)
        guess = F.interpolate(logits[None], mask.shape, mode="bilinear")[0].argmax(0)
        counts += torch.bincount((mask * classes + guess)[mask >= 0], minlength=classes * classes)
    counts = counts.view(classes, classes)
    return 100 * (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).nanmean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="lisa_vit_small_patch14_dinov2")
    parser.add_argument("--size", type=int, nargs=2, default=(672, 896), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--frames", type=int, nargs=2, default=(20, 30), metavar=("TRAINING", "VALIDATION"))
    given = parser.parse_args()
    training, validation = map(read_frames, [given.data] * 2, ("training", "validation"), given.frames)
    classes = 1 + max(int(mask.max()) for _, mask in training + validation)
    model = timm.create_model(given.model, pretrained=True, attention="softmax", num_classes=0).eval()
    heads = {}
    print("| | mIoU | Seconds a frame |\n|---|---|---|")
    for name, way in ways_to_run(model, *given.size).items():
        if name != LANDMARKS:
            heads[name] = fit_head([way(x) for x, _ in training], [mask for _, mask in training], classes)
        results = [timed(partial(way, picture), torch.device("cpu")) for picture, _ in validation]
        maps, seconds = zip(*results, strict=True)
        score = mean_iou(heads.get(name, heads[EXACT]), maps, [mask for _, mask in validation])
        print(f"| {name} | {score:.1f} | {statistics.median(seconds):.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Colours for classes that come without any. mmseg draws them at random, and COCO's has near twins."""

import cv2
import numpy as np

Colour = tuple[int, int, int]


def distinct_colours(count: int) -> list[Colour]:
    """Each is the farthest, in CIELAB, from those before it, so a longer list starts with a shorter one."""
    levels = np.linspace(0, 255, 9).round()
    candidates = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    lab = cv2.cvtColor(candidates[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    is_visible = (lab[:, 0] > 25) & (lab[:, 0] < 92)  # near black or white, a tint shows as none
    candidates, lab = candidates[is_visible], lab[is_visible]
    chosen = [int(np.abs(candidates - 128).sum(1).argmin())]  # grey, as the first is often the background
    distances = np.full(len(lab), np.inf)
    while len(chosen) < min(count, len(lab)):
        distances = np.minimum(distances, np.linalg.norm(lab - lab[chosen[-1]], axis=1))
        chosen.append(int(distances.argmax()))
    return [
        (red, green, blue) for red, green, blue in candidates[np.resize(chosen, count)].astype(int).tolist()
    ]

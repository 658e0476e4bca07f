"""Models small enough to test in milliseconds."""

import timm
import torch

import lisa_models  # noqa: F401

LAYOUTS = {
    "deit": ("lisa_deit_tiny", {"depth": 3, "embed_dim": 16, "num_heads": 2, "patch_size": 8}),
    "pvt": ("lisa_pvt_tiny", {"depths": (2, 1, 1, 1), "embed_dims": (8, 16, 24, 32), "num_heads": 2}),
    "swin": ("lisa_swin_tiny", {"depths": (2, 1, 1, 1), "embed_dim": 8, "num_heads": 2}),
    "swin_windowed": (
        "lisa_swin_tiny",
        {"depths": (2, 1, 1, 1), "embed_dim": 8, "num_heads": 2, "window_size": 7},
    ),
    "biformer": (
        "lisa_biformer_tiny",
        {"depths": (2, 1, 1, 1), "embed_dims": (8, 16, 24, 32), "num_heads": 2},
    ),
}
FAMILIES = ("deit", "pvt", "swin", "biformer")
PYRAMIDS = FAMILIES[1:]


def create(layout, **options):
    name, small = LAYOUTS[layout]
    return timm.create_model(name, **{"num_classes": 7, "img_size": 64, **small, **options}).eval()


def two_levels(layout, **options):
    """For the tests whose cost grows with each block: scripting, compiling and exporting."""
    if layout == "deit":
        return create(layout, depth=2, **options)
    widths = {} if "swin" in layout else {"embed_dims": (8, 16)}
    return create(layout, depths=(2, 1) if "swin" in layout else (1, 1), **widths, **options)


@torch.no_grad()
def perturbed(model):
    """Biases and key tables start at zero, which would hide a wrong use of them."""
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def without_gradient(model):
    return [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]

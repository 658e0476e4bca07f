"""The figures in Tables 1 to 5 of the LiSA paper. They are the authors', not measured here."""

from typing import Any, NamedTuple

import timm

from lisa_models.models.backbone import Backbone


class PaperRow(NamedTuple):
    millions_of_parameters: float
    gmacs: float | None
    top1: float


# By model and attention, at the model's own input size and with its default options.
PAPER_ROWS = {
    ("lisa_deit_tiny", "softmax"): PaperRow(5.72, 1.26, 72.2),
    ("lisa_deit_tiny", "flatten"): PaperRow(6.19, 1.15, 74.1),
    ("lisa_deit_tiny", "lisa"): PaperRow(6.3, 1.29, 74.54),
    ("lisa_deit_tiny_384", "softmax"): PaperRow(5.79, 4.7, 74.9),
    ("lisa_deit_tiny_384", "flatten"): PaperRow(7.14, 3.37, 76.53),
    ("lisa_deit_tiny_384", "lisa"): PaperRow(7.24, 3.75, 77.54),
    ("lisa_deit_small", "softmax"): PaperRow(22.05, 4.61, 79.8),
    ("lisa_deit_small", "flatten"): PaperRow(22.98, 4.39, 80.1),
    ("lisa_deit_small", "lisa"): PaperRow(23.08, 4.66, 80.78),
    ("lisa_pvt_tiny", "softmax"): PaperRow(13.23, 1.94, 75.1),
    ("lisa_pvt_tiny", "flatten"): PaperRow(12.14, 2.0, 77.8),
    ("lisa_pvt_tiny", "lisa"): PaperRow(12.16, 2.12, 78.53),
    ("lisa_pvt_small", "softmax"): PaperRow(24.48, 3.82, 79.8),
    ("lisa_pvt_small", "flatten"): PaperRow(21.66, 3.95, 81.7),
    ("lisa_pvt_small", "lisa"): PaperRow(21.69, 4.18, 81.96),
    ("lisa_swin_tiny", "softmax"): PaperRow(28.29, 4.49, 81.3),
    ("lisa_swin_tiny", "flatten"): PaperRow(29.71, 4.49, 82.1),
    ("lisa_swin_tiny", "lisa"): PaperRow(29.74, 4.72, 82.25),
    ("lisa_biformer_tiny", "softmax"): PaperRow(13.1, None, 81.4),
    ("lisa_biformer_tiny", "lisa"): PaperRow(13.2, None, 82.4),
    ("lisa_biformer_small", "softmax"): PaperRow(25.5, None, 83.8),
    ("lisa_biformer_small", "lisa"): PaperRow(25.6, None, 84.1),
    ("lisa_biformer_base", "softmax"): PaperRow(56.8, None, 84.3),
    ("lisa_biformer_base", "lisa"): PaperRow(56.8, None, 85.0),
}

# Table 5's other attentions on DeiT-S, by top-1. Hydra, efficient and enhanced attention are not built in.
DEIT_SMALL_RIVALS = {"hydra": 75.38, "linear": 76.47, "efficient": 76.81, "angular": 79.21, "enhanced": 77.17}

# Tables 2 and 3, by method, model and attention: mIoU and mAcc on ADE20K.
SEGMENTATION = {
    ("fpn", "lisa_pvt_tiny", "softmax"): (36.57, 46.72),
    ("fpn", "lisa_pvt_tiny", "flatten"): (37.21, 48.95),
    ("fpn", "lisa_pvt_tiny", "lisa"): (40.85, 51.75),
    ("fpn", "lisa_biformer_small", "softmax"): (48.9, None),
    ("fpn", "lisa_biformer_small", "lisa"): (49.5, 61.5),
    ("upernet", "lisa_swin_tiny", "softmax"): (44.51, 55.61),
    ("upernet", "lisa_swin_tiny", "flatten"): (44.82, 57.01),
    ("upernet", "lisa_swin_tiny", "lisa"): (45.03, 56.4),
}

# Table 4, on COCO: AP, AP50 and AP75 of the boxes, and then of the masks.
DETECTION = {
    ("mask-rcnn", "lisa_pvt_tiny", "softmax"): (36.7, 59.2, 39.3, 35.1, 56.7, 37.3),
    ("mask-rcnn", "lisa_pvt_tiny", "flatten"): (38.2, 61.6, 41.9, 37.0, 57.6, 39.0),
    ("mask-rcnn", "lisa_pvt_tiny", "lisa"): (40.5, 62.9, 44.1, 37.6, 59.7, 40.2),
    ("mask-rcnn", "lisa_swin_tiny", "softmax"): (43.7, 66.6, 47.7, 39.8, 63.3, 42.7),
    ("mask-rcnn", "lisa_swin_tiny", "flatten"): (44.2, 67.3, 48.5, 40.2, 63.8, 43.0),
    ("mask-rcnn", "lisa_swin_tiny", "lisa"): (44.5, 67.4, 48.7, 40.3, 63.9, 43.1),
}


def paper_row(model: Backbone) -> PaperRow | None:
    """The row whose network is exactly `model`, if there is one."""
    options = model.resolved_options()
    for (name, attention), row in PAPER_ROWS.items():
        is_candidate = attention == options["attention"] and model.pretrained_cfg["architecture"] in name
        if is_candidate:
            papers: Any = timm.create_model(name, attention=attention, device="meta")
            if papers.resolved_options() == options | {"drop_rate": 0, "drop_path_rate": 0}:
                return row
    return None

"""The ImageNet-1K figures in Tables 1 and 2 of the LiSA paper. They are the authors', not measured here."""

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

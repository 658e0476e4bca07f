"""Repairs for mmseg's losses, which fail on masks with few labelled pixels, or none."""

import functools
from typing import Any

from mmseg.models.losses import cross_entropy_loss, lovasz_loss
from torch import Tensor


def repair() -> None:
    lovasz, cross_entropy = lovasz_loss.lovasz_softmax_flat, cross_entropy_loss.cross_entropy

    @functools.wraps(lovasz)
    def lovasz_of_any_count(probs: Tensor, labels: Tensor, **options: Any) -> Tensor:
        """mmseg returns an empty tensor for no pixel, whose mean is NaN, and loses an axis for one."""
        if not len(labels):
            return probs.sum()  # zero, and still in the graph, as DDP needs
        return lovasz(probs.reshape(len(labels), -1), labels, **options)

    @functools.wraps(cross_entropy)
    def weighted_cross_entropy(pred: Tensor, label: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """For its weighted mean, mmseg looks up a class weight for the ignored pixels too, and fails."""
        weights = options.get("class_weight")
        if weights is not None and options.get("reduction") == "mean" and options.get("avg_factor") is None:
            options["avg_factor"] = weights[label[label != options["ignore_index"]]].sum()
        return cross_entropy(pred, label, *arguments, **options)

    lovasz_loss.lovasz_softmax_flat = lovasz_of_any_count
    cross_entropy_loss.cross_entropy = weighted_cross_entropy

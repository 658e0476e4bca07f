"""The numbers by which a fit differs between a ViT and a pyramid. Each set was chosen on one teacher."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    blockwise_share: float  # of the budget
    through_mlp: bool  # whether the first stage judges a block by its output, or already after its attention
    passes_per_step: float  # what a step of the first stage costs, in forward passes through the block
    rotates: bool  # SOAP, or else plain Adam
    usual_width: int | None  # for which the rates are given: a block that is twice as wide takes half
    query_key_gain: float  # how much faster queries and keys learn in the first stage than values do
    smallest_crop: float  # of the area of the largest one with the input's shape
    patches_per_step: int  # on a CPU
    checked_batches: int  # at each size


# On DINOv2-S.
FOR_VITS = Method(
    blockwise_share=0.45,
    through_mlp=True,
    passes_per_step=3,
    rotates=True,
    usual_width=None,
    query_key_gain=1,
    smallest_crop=0.35,
    patches_per_step=1600,
    checked_batches=4,
)
# On Swin-T, where leaving out the MLP fits a block more closely, in under half the time.
FOR_PYRAMIDS = Method(
    blockwise_share=0.55,
    through_mlp=False,
    passes_per_step=1.2,
    rotates=False,
    usual_width=384,
    query_key_gain=3,
    smallest_crop=0.1,
    patches_per_step=400,
    checked_batches=8,
)

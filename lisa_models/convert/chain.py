"""Any of our hosts as one row of blocks, which is all that fitting needs to know of it, and the losses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lisa_models.loading.encoder import Features, cosines, is_pyramid, patches_of, summary
from lisa_models.models.blocks import to_map

SUMMARY_WEIGHT, SUMMARY_WEIGHT_IN_STREAMS = 0.5, 0.2


class Stream(NamedTuple):
    """What passes from block to block."""

    tokens: Tensor  # (batch, n, C): any prefix tokens, then the grid's
    grid: tuple[int, int]

    @property
    def num_prefix_tokens(self) -> int:
        return self.tokens.shape[1] - self.grid[0] * self.grid[1]

    def bfloat16(self) -> "Stream":
        return Stream(self.tokens.bfloat16(), self.grid)

    def float(self) -> "Stream":
        return Stream(self.tokens.float(), self.grid)


class Chain:
    """Blocks are counted through all stages. A ViT has one stage."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._stages = list(model.levels()) if is_pyramid(model) else [model]
        self.blocks: Any = nn.ModuleList(block for stage in self._stages for block in stage.blocks)
        self.stage_of = [index for index, stage in enumerate(self._stages) for _ in stage.blocks]

    def embed(self, images: Tensor) -> Stream:
        """The first block's input."""
        first = self._stages[0]
        has_stem = first is not self.model and hasattr(self.model, "patch_embed")  # as Swin does
        return Stream(*first.embed(self.model.patch_embed(images) if has_stem else images))

    def run(self, index: int, stream: Stream) -> Stream:
        """A block's output, from that of the one before."""
        tokens, grid = self.enter(index, stream)
        return Stream(self.blocks[index](tokens, grid), grid)

    def enter(self, index: int, stream: Stream) -> Stream:
        """A block's input, from the output of the one before. A new stage downsamples it."""
        if not self.begins_stage(index):
            return stream
        return Stream(*self._stages[self.stage_of[index]].embed(to_map(*stream)))

    def begins_stage(self, index: int) -> bool:
        """Other than the first."""
        return index > 0 and self.stage_of[index] != self.stage_of[index - 1]

    def features(self, stream: Stream) -> Features:
        """From the last block's output."""
        model = self.model
        final = model.norm(to_map(*stream) if model.output_fmt == "NCHW" else stream.tokens)
        return Features(summary(model, final), patches_of(model, final), None)

    def changed_blocks(self) -> list[int]:
        """Those that do not have the host's own softmax attention."""
        options = self.model.resolved_options()
        if stages := options.get("linear_stages"):
            return [index for index, stage in enumerate(self.stage_of) if stage in stages]
        return list(options.get("blocks") or range(len(self.blocks)))


def feature_error(got: Features, wanted: Features, full_batch: int) -> Tensor:
    """The cosine distance of the final features."""
    summaries, patches = cosines(wanted, got)
    # A sum, so that the lone image of a large step weighs no more than any other.
    return torch.lerp((1 - patches).mean(), (1 - summaries).sum() / full_batch, SUMMARY_WEIGHT)


def stream_error(got: Stream, wanted: Stream) -> Tensor:
    """Each token's squared error over its target's squared length, so that no huge token dominates."""
    num_prefix_tokens = got.num_prefix_tokens
    # A linear PVT has no class token.
    targets = wanted.tokens[:, wanted.num_prefix_tokens - num_prefix_tokens :]
    errors = (got.tokens - targets).square().sum(-1) / targets.square().sum(-1).clamp_min(1e-12)
    if num_prefix_tokens == 0:
        return errors.mean()
    prefix, patches = errors[:, :num_prefix_tokens].mean(), errors[:, num_prefix_tokens:].mean()
    return torch.lerp(patches, prefix, SUMMARY_WEIGHT_IN_STREAMS)

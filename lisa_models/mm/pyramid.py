"""The neck that gives a detector or a segmentor five scales from a plain ViT's one."""

from collections.abc import Sequence

import mmdet.registry
import mmseg.registry
import torch.nn.functional as F
from mmengine.model import BaseModule
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from lisa_models.errors import InputError

CELL_SIDES = (0.25, 0.5, 1, 2, 4)  # of each level, in patches


@mmseg.registry.MODELS.register_module()
@mmdet.registry.MODELS.register_module()
class SimpleFeaturePyramid(BaseModule):
    """ViTDet's pyramid (Li et al., 2022): each level is resized from the last block's map, on its own.

    The strides are 1/4, 1/2, 1, 2 and 4 patches. On any grid, cell `i` of a level stands for the pixels
    from `i * stride` to `(i + 1) * stride`, so anchors take `center_offset=0.5`.

    Args:
        in_channels: the ViT's width.
        out_channels: the width of every level.
    """

    def __init__(self, in_channels: int, out_channels: int = 256) -> None:
        super().__init__()
        half, quarter = in_channels // 2, in_channels // 4
        twice_doubled = _doubling(in_channels, half), LayerNorm2d(half), nn.GELU(), _doubling(half, quarter)
        self.levels = nn.ModuleList(
            [
                nn.Sequential(*twice_doubled, *_projection(quarter, out_channels)),
                nn.Sequential(_doubling(in_channels, half), *_projection(half, out_channels)),
                nn.Sequential(*_projection(in_channels, out_channels)),
                nn.Sequential(_Halving(), *_projection(in_channels, out_channels)),
            ]
        )
        # ViTDet takes every second cell here, whose centres lie a quarter of a stride off the new cells'.
        self.coarsest = _Halving()

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(maps) != 1:
            raise InputError(
                f"SimpleFeaturePyramid takes one map, and got {len(maps)}. Set model.backbone.out_indices=-1"
            )
        levels = [level(maps[0]) for level in self.levels]
        levels.append(self.coarsest(levels[-1]))
        # The norms leave their channels last, which mmcv's RoIAlign misreads without an error.
        return tuple(level.contiguous() for level in levels)


class _Halving(nn.Module):
    """The maximum of each 2x2 cells. An odd last row or column makes cells of its own."""

    def forward(self, x: Tensor) -> Tensor:
        # Padding whatever the size leaves an exported graph no case to choose.
        return F.max_pool2d(F.pad(x, (0, 1, 0, 1), mode="replicate"), 2)


def _doubling(in_channels: int, out_channels: int) -> nn.Module:
    return nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2)


def _projection(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        LayerNorm2d(out_channels),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        LayerNorm2d(out_channels),
    ]

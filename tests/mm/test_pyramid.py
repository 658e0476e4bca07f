"""Where the pretrained detector's anchors and regions lie, against the pixels that their cells come from."""

import functools

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from mmdet.structures import DetDataSample
from mmengine.registry import MODELS, DefaultScope

from lisa_models.errors import InputError
from lisa_models.mm.pyramid import SimpleFeaturePyramid
from lisa_models.models.folder import save_model_folder
from tests.mm.starting import edited
from tests.mm.support import VIT_DET_TEMPLATE

PATCHES = pytest.mark.parametrize("patch", [14, 16])


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """The template's detector, on a ViT whose blocks add nothing, so that a token sees its own patch."""

    @functools.cache
    def build(patch):
        folder = tmp_path_factory.mktemp("detector")
        torch.manual_seed(patch)
        vit = timm.create_model("lisa_vit_tiny", embed_dim=24, depth=1, patch_size=patch)
        save_model_folder(vit, folder / "vit")
        config = edited(VIT_DET_TEMPLATE, folder, model_name=f"local-dir:{folder / 'vit'}")
        config.model.neck.out_channels = 8
        for extractor in (config.model.roi_head.bbox_roi_extractor, config.model.roi_head.mask_roi_extractor):
            extractor.out_channels = 2
        with DefaultScope.overwrite_default_scope("mmdet"):
            model = MODELS.build(config.model).eval().requires_grad_(False)
        model.backbone.model.blocks[0].forward = lambda tokens, grid: tokens
        return model

    return build


def levels_of(model, picture):
    batch = model.data_preprocessor({"inputs": [picture], "data_samples": [DetDataSample()]})
    return model.extract_feat(batch["inputs"])


def anchor_centres(model, sizes):
    """For each level, a map `(2, rows, columns)` of x and y."""
    anchors = model.rpn_head.prior_generator.grid_priors(sizes, device="cpu")
    return [
        boxes.view(*size, -1, 2, 2).mean((2, 3)).permute(2, 0, 1).contiguous()
        for boxes, size in zip(anchors, sizes, strict=True)
    ]


@PATCHES
@pytest.mark.parametrize("size", [(333, 4001), (2001, 333), (448, 448)], ids=str)
def test_anchors_lie_on_the_pixels_that_their_cells_see(detector, patch, size):
    model, side = detector(patch), 4 * patch
    picture = torch.zeros(3, *size)
    before = levels_of(model, picture)
    top, left = ((length // side - 2) * side for length in size)  # far out, where a drift is largest
    noise = torch.rand(3, side, side, generator=torch.Generator().manual_seed(0))
    picture[:, top : top + side, left : left + side] = 255 * noise
    after = levels_of(model, picture)
    all_centres = anchor_centres(model, [level.shape[2:] for level in after])
    for old, new, centres in zip(before, after, all_centres, strict=True):
        # The ends, not the mean: pooling can hide the change in a corner cell.
        first, last = centres[:, (old != new).any(1)[0]].aminmax(dim=1)
        assert ((first + last) / 2).tolist() == pytest.approx([left + side / 2, top + side / 2], abs=0.01)


@PATCHES
@pytest.mark.parametrize("size", [(1, 1), (57, 113), (71, 99), (112, 224), (225, 209)], ids=str)
def test_the_last_pixel_reaches_every_level_at_any_size(detector, patch, size):
    model, picture = detector(patch), torch.zeros(3, *size)
    before = levels_of(model, picture)
    picture[:, -1, -1] = 255
    after = levels_of(model, picture)
    for old, new, (stride, _) in zip(before, after, model.rpn_head.prior_generator.strides, strict=True):
        row, column = (int((length - 0.5) / stride) for length in size)
        assert (old != new)[0, :, row, column].any()


@PATCHES
@pytest.mark.parametrize("kind", ["bbox", "mask"])
def test_a_region_is_read_at_its_place_from_the_level_of_its_size(detector, patch, kind):
    model = detector(patch)
    extractor = getattr(model.roi_head, f"{kind}_roi_extractor")
    sizes = [level.shape[2:] for level in levels_of(model, torch.zeros(3, 1001, 2001))]
    places = anchor_centres(model, sizes)[:4]  # maps that hold their own coordinates
    # FPN's rule at a patch of 16: the level rises at 112, 224 and 448 pixels.
    sides = torch.tensor([20.0, 111, 113, 223, 225, 447, 449, 900]) * patch / 16
    ends = torch.tensor([1950.3, 960.7]).expand(8, 2)
    starts = ends - sides[:, None]
    regions = torch.cat([torch.zeros(8, 1), starts, ends], dim=1)
    assert extractor.map_roi_levels(regions, 4).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    read = extractor([level[None] for level in places], regions)
    bins = (torch.arange(read.shape[-1]) + 0.5) / read.shape[-1] * sides[:, None]
    torch.testing.assert_close(read[:, 0, 0, :], starts[:, :1] + bins, atol=0.02, rtol=0)
    torch.testing.assert_close(read[:, 1, :, 0], starts[:, 1:] + bins, atol=0.02, rtol=0)


def test_the_levels_have_the_layout_that_roi_align_assumes():
    assert all(level.is_contiguous() for level in SimpleFeaturePyramid(8, 4)([torch.randn(2, 8, 5, 7)]))


def test_several_blocks_are_refused():
    with pytest.raises(InputError, match="out_indices=-1"):
        SimpleFeaturePyramid(8, 4)([torch.randn(1, 8, 4, 4)] * 4)


def test_one_onnx_file_takes_any_grid():
    neck, example = SimpleFeaturePyramid(16, 8).eval(), [torch.zeros(2, 16, 12, 16)]
    axes = {0: "batch", 2: "rows", 3: "columns"}
    program = torch.onnx.export(
        neck, (example,), input_names=["map"], dynamic_shapes=([axes],), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for shape in [(1, 16, 1, 1), (1, 16, 5, 2), (3, 16, 6, 11), (1, 16, 37, 8)]:
        x = torch.randn(shape)
        for found, wanted in zip(session.run(None, {"map": x.numpy()}), neck([x]), strict=True):
            np.testing.assert_allclose(found, wanted.detach().numpy(), atol=1e-4, strict=True)

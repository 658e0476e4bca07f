import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

from tools import linear_probe


def test_a_head_learns_separable_patches_and_its_score_is_scikit_learns():
    masks = list(torch.randint(-1, 3, (2, 6, 8)))
    maps = [torch.eye(4)[mask + 1].permute(2, 0, 1) for mask in masks]
    head = linear_probe.fit_head(maps, masks, 3)
    assert linear_probe.mean_iou(head, maps, masks) == 100
    labelled = (masks[0] >= 0) & (masks[1] >= 0)
    expected = 100 * jaccard_score(masks[1][labelled], masks[0][labelled], average="macro")
    assert linear_probe.mean_iou(head, maps[:1], [masks[1].where(labelled, -1)]) == pytest.approx(expected)


def test_tiles_are_put_back_where_they_came_from():
    model = timm.create_model("lisa_vit_tiny", attention="softmax", depth=1, num_classes=0).eval()
    for name, parameter in model.named_parameters():  # so that a feature depends on its own patch alone
        if name == "pos_embed" or "attn.proj" in name:
            torch.nn.init.zeros_(parameter)
    ways, picture = linear_probe.ways_to_run(model, 64, 96), Image.effect_noise((96, 64), 60).convert("RGB")
    torch.testing.assert_close(ways["four tiles"](picture), ways["exact softmax"](picture))
    assert ways["half the size"](picture).shape[1:] == (2, 3)

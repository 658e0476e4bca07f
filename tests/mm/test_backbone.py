import itertools
import logging
import re
import subprocess
import sys

import mmdet.registry
import mmseg.registry
import pytest
import timm
import torch
from mmengine import Config
from mmengine.logging import HistoryBuffer
from mmengine.registry import DefaultScope
from timm.utils import CheckpointSaver, ModelEmaV3

from lisa_models import LiSAAttention
from lisa_models.analysis.bench.meters import peak_bytes
from lisa_models.errors import InputError
from lisa_models.mm import LiSABackbone
from lisa_models.mm.compat import checkpoint_globals
from lisa_models.models.checkpoint import load_weights
from lisa_models.models.folder import save_model_folder
from tests.mm.support import DET_TEMPLATE, SEG_TEMPLATE

SMALL = {
    "lisa_pvt_tiny": {"depths": (1, 1, 2, 1), "img_size": 64},
    "lisa_swin_tiny": {"depths": (2, 1, 1, 1), "img_size": 64, "embed_dim": 24},
    "lisa_biformer_tiny": {"depths": (1, 1, 1, 1), "img_size": 64},
    "lisa_deit_tiny": {"depth": 4, "img_size": 64, "embed_dim": 48},
}
PVT = "lisa_pvt_tiny"


def backbone(name=PVT, checkpoint=None, **options):
    init_cfg = {"type": "Pretrained", "checkpoint": checkpoint}
    return LiSABackbone(name, **{"init_cfg": init_cfg, **SMALL[name], **options})


def classifier(name=PVT, **options):
    """A model with no tensor left at its starting value."""
    model = timm.create_model(name, num_classes=3, **SMALL[name] | options)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.01)
    return model.eval()


def assert_holds(adapter, source):
    saved = source.state_dict()
    for name, tensor in adapter.model.state_dict().items():
        assert torch.equal(tensor, saved[name]), name


@pytest.mark.parametrize(
    ("name", "attention"),
    [*itertools.product(SMALL, ["lisa", "softmax"]), (PVT, "flatten"), (PVT, "lisa_agent")],
)
def test_outputs_are_the_classifiers_intermediates(name, attention, tmp_path):
    source = classifier(name, attention=attention)
    save_model_folder(source, tmp_path)
    adapter = backbone(name, tmp_path, attention=attention, out_indices=(0, 1, 2, 3)).eval()
    adapter.init_weights()
    images = torch.randn(1, 3, 64, 96)
    expected = source.forward_intermediates(images, [0, 1, 2, 3], intermediates_only=True)
    outputs = adapter(images)
    torch.testing.assert_close(list(outputs), expected)
    assert [output.shape[1] for output in outputs] == adapter.out_channels


def test_outputs_are_normalised_and_laid_out_for_mmcv():
    for output in backbone(out_norm=True)(torch.randn(2, 3, 64, 96)):
        assert output.is_contiguous()
        torch.testing.assert_close(output.mean(1), torch.zeros_like(output[:, 0]), atol=1e-5, rtol=0)
        torch.testing.assert_close(
            output.var(1, correction=0), torch.ones_like(output[:, 0]), atol=1e-2, rtol=0
        )


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    "options",
    [
        {"out_indices": (0, 1)},
        {"out_indices": (1, 2, 3), "frozen_stages": 2, "with_cp": True},
        {"truncation": 1, "frozen_stages": 0},
        {"alpha": 0},
        {"alpha": 1},
        {"attention": "softmax"},
    ],
    ids=str,
)
def test_every_trainable_tensor_gets_a_gradient(name, options):
    adapter = backbone(name, out_norm=True, **options)
    sum(output.square().mean() for output in adapter(torch.randn(2, 3, 64, 64))).backward()
    assert [key for key, p in adapter.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize("name", SMALL)
def test_frozen_stages_do_not_move(name):
    adapter = backbone(name, out_indices=(0, 1, 2, 3), frozen_stages=2, out_norm=True, drop_path_rate=0.5)
    images = torch.randn(4, 3, 64, 64)
    before = adapter.train()(images)
    sum(output.sin().mean() for output in before).backward()
    torch.optim.AdamW(adapter.parameters(), lr=0.1).step()
    after = adapter.eval()(images)
    assert [torch.allclose(a, b, atol=1e-5) for a, b in zip(before, after, strict=True)] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("norm_eval", [False, True])
def test_norm_eval_fixes_the_running_statistics(norm_eval):
    adapter = backbone("lisa_biformer_tiny", norm_eval=norm_eval).train()
    adapter(torch.randn(2, 3, 64, 64))
    means = [tensor for name, tensor in adapter.named_buffers() if name.endswith("running_mean")]
    assert {bool(mean.any()) for mean in means} == {not norm_eval}


def test_with_cp_recomputes_and_gives_the_same_gradients():
    def gradients_and_calls(with_cp):
        torch.manual_seed(0)
        adapter, calls = backbone(with_cp=with_cp), []
        layer = next(module for module in adapter.modules() if isinstance(module, LiSAAttention))
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
        sum(output.square().mean() for output in adapter(torch.randn(1, 3, 64, 64))).backward()
        return [parameter.grad for parameter in adapter.parameters()], len(calls)

    (plain, once), (recomputed, twice) = gradients_and_calls(False), gradients_and_calls(True)
    torch.testing.assert_close(recomputed, plain)
    assert (once, twice) == (1, 2)


@pytest.mark.parametrize(
    ("template", "registry"),
    [(SEG_TEMPLATE, mmseg.registry), (DET_TEMPLATE, mmdet.registry)],
    ids=["seg", "det"],
)
def test_weights_survive_init_weights_in_a_whole_model(template, registry, tmp_path, mm_log):
    source = classifier()
    save_model_folder(source, tmp_path)
    config = Config.fromfile(template)
    config.model.backbone.update(SMALL[PVT], init_cfg={"type": "Pretrained", "checkpoint": str(tmp_path)})
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = registry.MODELS.build(config.model)
        model.init_weights()
        model.init_weights()
    model.backbone.init_weights()
    assert_holds(model.backbone, source)
    count = len(model.backbone.model.state_dict())
    assert sum(f"Loaded {count} of {count} tensors" in record.getMessage() for record in mm_log) == 1


@pytest.mark.parametrize("with_ema", [False, True])
def test_a_checkpoint_from_timms_training_loads_unconverted(with_ema, tmp_path):
    model = classifier()
    average = ModelEmaV3(classifier()) if with_ema else None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    CheckpointSaver(model, optimizer, model_ema=average, checkpoint_dir=tmp_path).save_checkpoint(0, 1.0)
    adapter = backbone(checkpoint=tmp_path / "last.pth.tar")
    adapter.init_weights()
    assert_holds(adapter, average.module if with_ema else model)


@pytest.mark.parametrize("out_norm", [False, True])
def test_a_backbone_loads_out_of_a_whole_model(out_norm, tmp_path):
    source, path = backbone(out_norm=True), tmp_path / "whole.pth"
    for parameter in source.out_norms.parameters():
        parameter.data.normal_()
    torch.save({"state_dict": source.state_dict(prefix="backbone."), "log": HistoryBuffer([1.0], [1])}, path)
    adapter = backbone(out_norm=out_norm, init_cfg={"checkpoint": path, "prefix": "backbone.model"})
    adapter.init_weights()
    assert_holds(adapter, source.model)
    if out_norm:
        torch.testing.assert_close(adapter.out_norms.state_dict(), source.out_norms.state_dict())
        with pytest.raises(InputError, match="for other outputs"):
            backbone(out_norm=True, out_indices=(2, 3), init_cfg=adapter.init_cfg).init_weights()
    with checkpoint_globals():
        report = load_weights(classifier(), path, prefix="backbone.model.")
    assert {name.partition(".")[0] for name in report.fresh} == {"head", "norm"}


@pytest.mark.parametrize("other", [{"name": "lisa_swin_tiny"}, {"depths": (1, 1, 1, 1)}], ids=str)
def test_another_models_weights_are_refused(other, tmp_path):
    save_model_folder(classifier(**other), tmp_path)
    with pytest.raises(InputError, match="cannot load"):
        backbone(checkpoint=tmp_path).init_weights()


def test_a_missing_checkpoint_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.pth"):
        backbone(checkpoint=tmp_path / "absent.pth").init_weights()


def test_an_option_that_the_classifier_had_is_refused_if_left_out_and_reported_if_changed(tmp_path, mm_log):
    save_model_folder(classifier(feature_map="elu"), tmp_path)
    with pytest.raises(InputError, match=f"feature_map=elu.*model.backbone.model_name={tmp_path}"):
        backbone(checkpoint=tmp_path).init_weights()
    mm_log.clear()
    backbone(checkpoint=tmp_path, feature_map="relu").init_weights()
    (warning,) = [record.getMessage() for record in mm_log if record.levelno == logging.WARNING]
    assert re.search("feature_map='?elu", warning)


def test_without_a_checkpoint_it_says_so_and_changes_nothing(mm_log):
    adapter, source = backbone(), classifier()
    adapter.model.load_state_dict(source.state_dict(), strict=False)
    adapter.init_weights()
    assert_holds(adapter, source)
    assert [record.levelno for record in mm_log if "from scratch" in record.getMessage()] == [logging.WARNING]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_name": "lisa_pvt_tiyn"}, "Did you mean lisa_pvt_tiny"),
        ({"pretrained": "weights.pth"}, "init_cfg.checkpoint"),
        ({"frozen_stages": 3, "out_indices": (0, 1)}, "from -1 to 2"),
        ({"out_indices": (0, 4)}, "out_indices"),
        ({"out_indices": ()}, "out_indices"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        LiSABackbone(**{"model_name": PVT, **SMALL[PVT], **options})


def test_without_compiled_ops_timm_works_and_the_plugin_says_what_is_missing():
    code = (
        "import sys; sys.modules['mmcv._ext'] = None\n"
        "import timm, lisa_models; timm.create_model('lisa_deit_tiny', depth=1); print('built')\n"
        "import lisa_models.mm"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "built\n"
    assert "mmcv._ext" in result.stderr.splitlines()[-1]
    assert "lisa mm install" in result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["mmseg.apis, mmdet.apis", "mmdet.apis, mmseg.apis"])
def test_the_toolboxes_import_in_either_order(order):
    code = f"import {order}, lisa_models.mm\n"
    code += "assert all(toolbox.registry.MODELS.get('LiSABackbone') for toolbox in (mmseg, mmdet))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    "options", [{}, {"attention": "softmax", "class_token": False}], ids=["lisa", "softmax"]
)
def test_a_training_step_at_detection_size_is_finite(options, bf16):
    """With `-s`, this prints the figures in docs/openmmlab.md."""
    adapter, images = LiSABackbone(PVT, **options), torch.randn(1, 3, 800, 1344)
    optimizer, losses = torch.optim.AdamW(adapter.parameters(), lr=2e-4), []

    def step(images=images):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            losses.append(sum(output.float().square().mean() for output in adapter(images)))
        losses[-1].backward()
        optimizer.step()

    step(images[..., :64, :64])  # allocates the gradients and the optimiser's state
    print(f"\n{options or 'lisa'}, bf16={bf16}: {peak_bytes(step, images.device) / 2**20:.0f} MiB")
    assert torch.stack(losses).isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in adapter.parameters())

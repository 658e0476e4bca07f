import re
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lisa_models import extract_features
from lisa_models.analysis.export import check, write
from lisa_models.analysis.export.subject import Subject, subject_of
from lisa_models.analysis.export.write import Request
from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.analysis.onnx_files import assert_standard, metadata, session_of
from tests.manual import snippets
from tests.models.small import create, perturbed
from tests.training.commands import lisa, refusal, run_lisa

FP16_MAX = torch.finfo(torch.float16).max
CLASSES = ["cat", 'a "dog", <b>', "crème brûlée"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def export_onnx(model, path):
    return write.export_onnx(subject_of(model), Request(path))


def compare(model, path, shapes, tolerance):
    facts = {"preprocessing": {"input_size": (model.in_chans, 1, 1)}}
    return check.compare(Subject(model, {"logits": -1}, 1, 1, facts), path, shapes, tolerance)


@torch.no_grad()
def assert_file_matches(model, path, sizes=((192, 224), (75, 50))):
    assert_standard(path)
    run = session_of(path)
    for size in sizes:
        for batch in (1, 3):
            images = torch.randn(batch, model.in_chans, *size)
            torch.testing.assert_close(run(images)[0], model(images), rtol=0, atol=1e-4)


def converted_vit(**options):
    layout = {"depth": 1, "embed_dim": 16, "num_heads": 2, "patch_size": 14, "pos_embed_grid": (37, 37)}
    return perturbed(timm.create_model("lisa_vit_small", init_values=1.0, **layout, **options).eval())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A classifier's folder, its ONNX file, and what the command printed."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("exported")
    folder, path = root / "run", root / "new" / "model.onnx"
    model = perturbed(create("deit", depth=1, num_classes=3))
    save_model_folder(model, folder, class_names=CLASSES, preprocessing={"mean": (0.1, 0.2, 0.3)})
    return folder, path, lisa("export", folder, "--output", path, "--img-size", "48x80", "--speed").out


def test_deit_matches_eager(exported):
    folder, path, _ = exported
    assert_file_matches(load_model_folder(folder), path)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("pvt", {"linear_stages": (0,)}),
        slow("biformer", {"linear_stages": (0,), "use_key_pos": True}),
        slow("swin", {"depths": (1, 2), "linear_stages": (0,)}),
        slow("pvt", {}),
        slow("swin", {}),
        slow("biformer", {}),
        slow("biformer", {"attention": "softmax"}),
    ],
    ids=str,
)
def test_pyramids_match_eager(layout, options, tmp_path):
    widths = {} if layout == "swin" else {"embed_dims": (8, 16)}
    model = perturbed(create(layout, **{"depths": (1, 1), **widths, **options}))
    assert export_onnx(model, tmp_path / "model.onnx").fixed_because is None
    assert_file_matches(model, tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deit", "pvt", "swin", "biformer"])
def test_each_family_exports_as_it_is_shipped(family, tmp_path):
    model = timm.create_model(f"lisa_{family}_tiny").eval()
    assert export_onnx(model, tmp_path / "model.onnx").fixed_because is None
    assert_file_matches(model, tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"attention": name} for name in ("flatten", "agent", "lisa_agent", "angular", "lisa_angular")),
        *({"attention": name} for name in ("pola", "inline", "mlla", "rala")),
        {"truncation": "inf", "hop_weighting": "geometric", "beta": 0.9},
        {"truncation": 5, "hop_weighting": "geometric", "feature_map": "elu", "global_pool": ""},
    ],
    ids=str,
)
def test_other_attentions_match_eager(options, tmp_path):
    model = perturbed(create("deit", **{"depth": 1, "global_pool": "avg", **options}))
    export_onnx(model, tmp_path / "model.onnx")
    assert_file_matches(model, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "options",
    [
        slow({"pos_embed_resize": "bicubic_antialias", "reg_tokens": 4, "no_embed_class": True}),
        {"pos_embed_resize": "bicubic", "attention": "softmax"},
    ],
    ids=str,
)
def test_a_converted_vit_gives_features(options, tmp_path):
    model, path = converted_vit(num_classes=0, global_pool="token_avg", **options), tmp_path / "model.onnx"
    save_model_folder(model, tmp_path)
    assert "to features" in lisa("export", tmp_path, "--output", path).out
    assert_file_matches(model, path, sizes=((192, 224), (518, 518), (14, 700)))
    assert metadata(path)["class_names"] is None


@pytest.mark.slow
def test_windowed_linear_swin_says_that_its_size_is_fixed(tmp_path):
    model = perturbed(create("swin_windowed", depths=(2,), attention="flatten", in_chans=1))
    save_model_folder(model, tmp_path)
    path = tmp_path / "model.onnx"
    assert "takes 28x44 only" in lisa("export", tmp_path, "--output", path, "--img-size", "28x44").out
    assert_file_matches(model, path, sizes=[(28, 44)])
    assert [side.dim_value for side in onnx.load(path).graph.input[0].type.tensor_type.shape.dim[2:]] == [
        28,
        44,
    ]
    assert len(metadata(path)["preprocessing"]["mean"]) == 1


def test_landmark_attention_takes_sizes_on_both_sides_of_its_limit(tmp_path):
    options = {"landmarks": 6, "window": 10, "exact_below": 50, "global_pool": "avg"}
    model, path = perturbed(create("deit", depth=2, attention="landmark", **options)), tmp_path / "model.onnx"
    checked = [comparison.shape for comparison in export_onnx(model, path).comparisons]
    assert any((height // 8) * (width // 8) >= 50 for _, height, width in checked)
    assert_file_matches(model, path, sizes=((56, 56), (40, 80), (120, 99), (8, 408)))  # 49 patches, then 50


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "side"), [("landmark", 88), ("landmark", 32), ("lisa_landmark", 88)])
def test_a_fixed_size_leaves_no_branch_or_loop(attention, side, tmp_path):
    options = {"landmarks": 6, "window": 10, "exact_below": 50, "global_pool": "avg"}
    model, path = perturbed(create("deit", depth=1, attention=attention, **options)), tmp_path / "model.onnx"
    save_model_folder(model, tmp_path)
    printed = lisa("export", tmp_path, "--output", path, "--img-size", side, "--fixed-size").out
    assert f"takes {side}x{side} only" in printed
    assert not {"If", "Scan"} & {node.op_type for node in onnx.load(path).graph.node}
    assert_file_matches(model, path, sizes=[(side, side)])
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        session_of(path)(torch.zeros(1, 3, 120 - side, 120 - side))


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "limit"), [("landmark", 0), ("lisa_landmark", 50)])
def test_other_landmark_models_take_every_size(attention, limit, tmp_path):
    options = {"landmarks": 6, "window": 10, "exact_below": limit, "global_pool": "avg"}
    model = perturbed(create("deit", depth=1, attention=attention, **options))
    assert export_onnx(model, tmp_path / "model.onnx").fixed_because is None
    assert_file_matches(model, tmp_path / "model.onnx", sizes=((192, 224), (75, 50), (8, 400), (8, 8)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: converted_vit(attention="landmark", reg_tokens=2, num_classes=3),
        slow(lambda: perturbed(create("pvt", depths=(1, 1), embed_dims=(8, 16), attention="softmax"))),
    ],
    ids=["vit", "pyramid"],
)
def test_the_patch_map_is_that_of_lisa_features(build, tmp_path):
    save_model_folder(build(), tmp_path)
    path = tmp_path / "model.onnx"
    assert "to patches, pooled" in lisa("export", tmp_path, "--output", path, "--patches").out
    run, facts = session_of(path), metadata(path)
    mean, std = (torch.tensor(facts["preprocessing"][name]) for name in ("mean", "std"))
    for size in ((56, 112), (75, 50), (3, 31)):
        pixels = torch.randint(256, (*size, 3), dtype=torch.uint8)
        wanted, record = extract_features(tmp_path, Image.fromarray(pixels.numpy()))
        patches, pooled = run(((pixels / 255 - mean) / std).permute(2, 0, 1)[None])
        torch.testing.assert_close({"patches": patches[0], "pooled": pooled[0]}, wanted, rtol=0, atol=1e-4)
        assert facts["strides"] == [record["maps"]["patches"]["stride"]]


@torch.no_grad()
def test_int8_is_smaller_and_reports_its_true_likeness(tmp_path):
    model = create(
        "deit", depth=1, embed_dim=128, num_heads=2, num_classes=5, img_size=32, attention="softmax"
    )
    save_model_folder(
        perturbed(model), tmp_path / "run", preprocessing={"mean": [0.5] * 3, "std": [0.25] * 3}
    )
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
    (tmp_path / "photos").mkdir()
    Image.fromarray(pixels.numpy()).save(tmp_path / "photos/a.png")
    path = tmp_path / "model.onnx"
    command = "export", tmp_path / "run", "--output", path, "--int8", tmp_path / "photos", "--fixed-size"
    assert "too unlike fp32" in run_lisa(*command, "--min-cosine", 1).status and not path.exists()
    printed = lisa(*command).out
    assert_standard(path)
    assert path.stat().st_size < (tmp_path / "run/model.safetensors").stat().st_size / 2
    assert metadata(path)["precision"] == "int8"
    images = ((pixels / 255 - 0.5) / 0.25).permute(2, 0, 1)[None]
    cosine = torch.cosine_similarity(session_of(path)(images)[0], model(images)).item()
    assert 0.98 < cosine < 1 and f"logits has a mean cosine of {cosine:.4f}" in printed


class Choice(torch.nn.Module):
    in_chans = 1

    def __init__(self, *scores):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.tensor(scores))

    def forward(self, images):
        return (self.scores + 0 * images[:, 0, 0]).argmax(-1).float()


def test_the_check_forgives_a_tie_and_no_other_choice(tmp_path):
    path, shape = tmp_path / "model.onnx", (1, 1, 1)
    torch.onnx.export(Choice(1.0, 0.0).eval(), (torch.zeros(1, *shape),), path, input_names=["images"])
    assert compare(Choice(1.0, 1.000001), path, [shape], 1e-4)[0].difference == 0
    with pytest.raises(InputError, match="differs from PyTorch by"):
        compare(Choice(1.0, 1.01), path, [shape], 1e-4)


def test_the_command_reports_its_checks_and_the_speed(exported):
    _, path, printed = exported
    assert len(set(re.findall(r"batch [13], (\d+x\d+): differs", printed))) == 3
    assert "images (batch, 3, height, width) to logits" in printed
    assert re.search(r"48x80 .* onnxruntime [\d.]+ ms, PyTorch [\d.]+ ms", printed)
    assert list(path.parent.iterdir()) == [path]


def test_metadata(exported, pytestconfig):
    _, path, _ = exported
    facts = metadata(path)
    assert (facts["format_version"], facts["architecture"]) == (1, "lisa_deit_tiny")
    assert (facts["class_names"], facts["license"]) == (CLASSES, "apache-2.0")
    assert facts["preprocessing"]["input_size"] == [3, 48, 80]
    assert facts["preprocessing"]["mean"] == [0.1, 0.2, 0.3]
    assert str(pytestconfig.rootpath).encode() not in path.read_bytes()


def test_the_manuals_snippets_run(exported, tmp_path, monkeypatch):
    folder, path, _ = exported
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "pets").symlink_to(folder)
    (tmp_path / "model.onnx").symlink_to(path)
    Image.effect_noise((90, 70), 50).save("photo.jpg")
    names = {}
    exec("\n".join(code for code in snippets("docs/export.md") if "masks.onnx" not in code), names)
    images = names["images"]
    torch.testing.assert_close(torch.from_numpy(names["logits"]), names["model"](images), rtol=0, atol=1e-4)
    torch.testing.assert_close(names["program"].module()(images), names["model"](images), rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_check_catches_another_model(exported):
    folder, path, _ = exported
    model = load_model_folder(folder)
    model.head.bias.add_(1e-3)
    with pytest.raises(InputError, match="differs from PyTorch by"):
        compare(model, path, [(1, 16, 16)], 1e-4)
    model.reset_classifier(1)  # which would broadcast
    with pytest.raises(InputError, match=r"gives the shape \(1, 3\)"):
        compare(model, path, [(1, 16, 16)], 1e-4)


@torch.no_grad()
def test_a_failed_export_leaves_no_file(tmp_path):
    model = create("deit", depth=1, attention="softmax")
    model.head.bias.fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


class Undecided(torch.nn.Module):
    def forward(self, images):
        return images if images.sum() > 0 else -images


def test_what_pytorch_cannot_trace_gets_a_remedy(tmp_path):
    subject = Subject(Undecided(), {"logits": 1}, 1, 1, {"preprocessing": {"input_size": (1, 4, 4)}})
    with pytest.raises(InputError, match="Try --fixed-size"):
        write.export_onnx(subject, Request(tmp_path / "model.onnx"))
    assert not list(tmp_path.iterdir())


def test_bad_input(exported, tmp_path):
    folder, path, _ = exported
    before, fresh = path.read_bytes(), tmp_path / "model.onnx"
    assert "already exists" in refusal("export", folder, "--output", path)
    assert path.read_bytes() == before
    assert "ends in .onnx" in refusal("export", folder, "--output", tmp_path / "model.pt")
    assert "not a model folder" in refusal("export", tmp_path, "--output", fresh)
    assert "at least 8 pixels" in refusal("export", folder, "--output", fresh, "--img-size", "4x64")
    assert "--tolerance" in refusal("export", folder, "--output", fresh, "--tolerance", "nan")
    assert "no published weights" in refusal("export", "lisa_deit_tiny", "--output", fresh)
    assert "is for --int8" in refusal("export", folder, "--output", fresh, "--min-cosine", 0.9)
    with pytest.raises(InputError, match="not one of our models"):
        export_onnx(torch.nn.Linear(2, 2), fresh)
    with pytest.raises(InputError, match="one ONNX file holds 2"):
        export_onnx(timm.create_model("lisa_vit_large", depth=48, device="meta"), fresh)
    assert not list(tmp_path.iterdir())


class OnImages(torch.nn.Module):
    """One layer, on `(batch, H, W, C)`."""

    def __init__(self, attention, options):
        super().__init__()
        self.layer = perturbed(AttentionFactory(attention, options).build(16, 2, (5, 4)))

    def forward(self, x):
        return self.layer(x.flatten(1, 2), (x.shape[1], x.shape[2]))


class WithoutCasts(TorchDispatchMode):
    """Rounds every result to fp16, as an engine that drops the casts does, and keeps the largest."""

    largest = 0.0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if (
                torch.is_tensor(tensor)
                and tensor.is_floating_point()
                and tensor.numel()
                and not operator.is_view
            ):
                self.largest = max(self.largest, tensor.abs().nan_to_num(torch.inf).max().item())
                tensor.copy_(tensor.half())
        return result


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("lisa", {}),
        ("flatten", {}),
        slow("linear", {}),
        slow("lisa", {"truncation": "inf", "hop_weighting": "geometric"}),
        slow("angular", {}),
        slow("lisa_angular", {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_nothing_nears_the_limit_of_fp16(attention, options):
    model = OnImages(attention, options).eval()
    free = dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (torch.randn(1, 6, 7, 16),), dynamic_shapes=(free,)).module()
    x = 100 * (torch.randn(1, 200, 336, 16) + torch.randn(16))  # the first stage of an 800x1344 image
    expected = model(x)

    def error(y):
        return (y - expected).norm() / expected.norm()

    assert error(program(x)) < 1e-4
    with WithoutCasts() as engine:
        rounded = program(x)
    assert engine.largest < FP16_MAX / 10
    assert error(rounded) < 3e-2  # the gate's softmax is sharp at this scale


def test_a_killed_exports_draft_is_cleared_and_a_live_ones_is_not(tmp_path):
    save_model_folder(create("deit", depth=1, num_classes=3), tmp_path / "run", multi_label=True)
    out, words = tmp_path / "out", ["export", tmp_path / "run", "--fixed-size", "--output"]
    script = f"""
import sys
from lisa_models.analysis.export import write
from lisa_models.cli.app import main
write.compare = lambda *arguments: print(flush=True) or sys.stdin.read()  # waits in its check
sys.argv = {list(map(str, ["lisa", *words, out / "killed.onnx"]))}
main()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        (draft,) = out.rglob("*.onnx")
        assert "another process" in refusal(*words, out / "killed.onnx") and draft.exists()
        other.kill()
    lisa(*words, out / "model.onnx")
    assert list(out.iterdir()) == [out / "model.onnx"]
    assert metadata(out / "model.onnx")["multi_label"] is True

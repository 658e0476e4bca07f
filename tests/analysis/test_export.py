import re

import onnx
import onnxruntime
import pytest
import timm
import torch
from onnxruntime.quantization import quant_pre_process
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lisa_models import extract_features
from lisa_models.analysis.export import write
from lisa_models.analysis.export.subject import Subject, subject_of
from lisa_models.analysis.export.write import Request
from lisa_models.errors import InputError
from lisa_models.layers.factory import AttentionFactory
from lisa_models.models.folder import load_model_folder, save_model_folder
from lisa_models.ops import landmark_attention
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


class Attention(torch.nn.Module):
    """Two heads, whose q, k and v are a picture's channels."""

    def __init__(self, tolerance):
        super().__init__()
        self.tolerance = tolerance

    def forward(self, images):
        q, k, v = images.flatten(2).unflatten(1, (3, 2, 8)).mT.unbind(1)
        return landmark_attention(q, k, v, tolerance=self.tolerance)


def attention_file(tolerance, path):
    subject = Subject(Attention(tolerance), {"y": -1}, 1, 1, facts_of(48, 8, 8))
    return write.export_onnx(subject, Request(path))


def facts_of(*input_size):
    return {"architecture": "test", "preprocessing": {"input_size": input_size}}


def test_a_file_checks_each_head_and_is_exact_where_landmarks_fail(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    assert len(attention_file(0.03, path).checks) == 4
    assert_standard(path)
    assert b"Scan" not in path.read_bytes()
    run, softmax = session_of(path), Attention(0)
    clustered = 1.5 * torch.randn(48, 40)[:, torch.randint(40, (65, 67))] + 0.1 * torch.randn(48, 65, 67)
    images = torch.stack([clustered, 2 * torch.randn(48, 65, 67)])
    (y,), wanted = run(images), softmax(images)
    errors = (y - wanted).norm(dim=(2, 3)) / (wanted - wanted.mean(2, keepdim=True)).norm(dim=(2, 3))
    assert (errors[0] > 1e-4).all() and (errors[0] < 0.03).all() and (errors[1] < 1e-5).all()
    torch.testing.assert_close(run(images[:1])[0], y[:1])
    for small in (images[..., :63, :65], images[..., :1, :1]):
        torch.testing.assert_close(run(small)[0], softmax(small), rtol=0, atol=1e-4)
    monkeypatch.chdir(tmp_path)  # where it leaves a file if it fails
    quant_pre_process(path, "prepared.onnx")
    torch.testing.assert_close(session_of("prepared.onnx")(images)[0], y, rtol=0, atol=1e-4)


def test_a_file_that_is_unlike_softmax_is_not_written(tmp_path):
    with pytest.raises(InputError, match="too unlike exact softmax"):
        write.export_onnx(
            Subject(Attention(100), {"y": -1}, 1, 1, facts_of(48, 8, 8)),
            Request(tmp_path / "model.onnx", min_cosine=0.999999),
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "side"), [("landmark", 520), ("landmark", 400), ("lisa_landmark", 88)])
def test_a_fixed_size_has_no_branch_or_loop_unless_it_is_large(attention, side, tmp_path):
    model, path = perturbed(create("deit", depth=1, attention=attention)), tmp_path / "model.onnx"
    save_model_folder(model, tmp_path)
    printed = lisa("export", tmp_path, "--output", path, "--img-size", side, "--fixed-size").out
    assert f"takes {side}x{side} only" in printed
    assert (b"Loop" in path.read_bytes()) == (side > 512)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        session_of(path)(torch.zeros(1, 3, 32, 32))


@pytest.mark.slow
def test_the_walk_over_landmarks_takes_every_size(tmp_path):
    model = perturbed(create("deit", depth=1, attention="lisa_landmark", landmarks=6, global_pool="avg"))
    assert export_onnx(model, tmp_path / "model.onnx").fixed_because is None
    assert_file_matches(model, tmp_path / "model.onnx", sizes=((75, 50), (8, 400), (8, 8)))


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
        perturbed(model),
        tmp_path / "run",
        preprocessing={"mean": [0.5] * 3, "std": [0.25] * 3},
        multi_label=True,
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
    assert metadata(path)["precision"] == "int8" and metadata(path)["multi_label"] is True
    images = ((pixels / 255 - 0.5) / 0.25).permute(2, 0, 1)[None]
    cosine = torch.cosine_similarity(session_of(path)(images)[0], model(images)).item()
    assert 0.98 < cosine < 1 and f"logits has a mean cosine of {cosine:.4f}" in printed


def test_onnxruntime_can_prepare_a_file_for_quantisation(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where it leaves a file if it fails
    quant_pre_process(exported[1], "prepared.onnx")
    images = torch.randn(1, 3, 75, 50)
    torch.testing.assert_close(session_of("prepared.onnx")(images), session_of(exported[1])(images))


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


class Changing(torch.nn.Module):
    """Its file differs from it."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, images):
        return images.mean((2, 3)) if torch.compiler.is_exporting() else self.change(images.mean((2, 3)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y + 1e-3, "differs from PyTorch by"),
        (lambda y: y[:, :1], r"gives the shape \(1, 3\)"),  # which would broadcast
        (lambda y: y * torch.nan, "not finite"),
    ],
)
def test_a_file_that_fails_its_check_is_not_written(change, message, tmp_path):
    subject = Subject(Changing(change), {"logits": 1}, 1, 1, facts_of(3, 4, 4))
    with pytest.raises(InputError, match=message):
        write.export_onnx(subject, Request(tmp_path / "model.onnx"))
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
    assert "from 0 to 1" in refusal("export", folder, "--output", fresh, "--min-cosine", 2)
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


def test_what_a_killed_export_left_is_cleared_by_the_next(tmp_path):
    (tmp_path / ".model.onnx.partial").write_bytes(b"half a file")
    subject = Subject(Changing(lambda y: y), {"logits": 1}, 1, 1, facts_of(3, 4, 4))
    write.export_onnx(subject, Request(tmp_path / "model.onnx"))
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]

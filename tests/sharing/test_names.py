"""Every kind of name in every command. All stand for the same weights, which transformers runs too."""

import contextlib
import functools
import json
import shutil

import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from timm.models import register_model, save_for_hf
from timm.models.vision_transformer import _create_vision_transformer

from lisa_models.loading.opening import open_model
from lisa_models.models.build import pretrained_cfg, register_variant
from lisa_models.models.folder import save_model_folder
from lisa_models.models.lisa_deit import VisionTransformer
from tests.convert.teachers import TIMM_SHAPE, save_transformers
from tests.sharing.cards import predicted
from tests.sharing.stand_in import Repo
from tests.training.commands import lisa, refusal, weights
from tests.training.folders import CLASSES

SHAPE = TIMM_SHAPE | {"mlp_ratio": 2, "num_classes": 3}
PIXELS = {"input_size": (3, 16, 16), "mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 1.0}
PIXELS |= {"crop_mode": "squash", "interpolation": "bilinear"}
IN_TIMMS_FORMAT = ["ours", "local-dir:ours", "timms", "me/ours", "hf-hub:me/timms"]
NAMES = [*IN_TIMMS_FORMAT, "theirs", "me/theirs", "hf-hub:me/theirs", "vit_published", "lisa_vit_published"]
default_cfgs = {
    "vit_published": pretrained_cfg(
        "patch_embed.proj", num_classes=3, hf_hub_id="me/timms", fixed_input_size=True, **PIXELS
    )
}


def vit_published(pretrained=False, **options):
    return _create_vision_transformer("vit_published", pretrained, **SHAPE | options)


@functools.cache
def register():
    """In the Hub's client alone, since other tests count the registered models."""
    register_model(vit_published)
    settings = pretrained_cfg("patch_embed.proj", num_classes=3, hf_hub_id="me/theirs", **PIXELS)
    register_variant(
        __name__, VisionTransformer, "lisa_vit_published", settings, attention="landmark", **SHAPE
    )


def within(folder, function, *arguments):
    register()
    with contextlib.chdir(folder):
        return function(*arguments)


@pytest.fixture(scope="module")
def home(hub, data, picture, tmp_path_factory):
    """The working directory, with the model's folders and what transformers makes of the picture."""
    home = tmp_path_factory.mktemp("names")
    original = save_transformers(
        home / "theirs", id2label=dict(enumerate(sorted(CLASSES))), layer_norm_eps=1e-6
    )
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(home / "theirs")
    save_model_folder(ours := open_model(home / "theirs").model, home / "ours")
    timms = timm.create_model("vit_tiny_patch16_224", pretrained_cfg_overlay=PIXELS, **SHAPE)
    timms.load_state_dict(ours.state_dict())
    save_for_hf(timms, home / "timms", model_args=SHAPE, safe_serialization=True)
    for folder in ("ours", "timms", "theirs"):
        hub.hold(f"me/{folder}", home / folder)
    shutil.copytree(data, home / "data")
    (home / "one").mkdir()
    Image.open(picture).resize((16, 16)).save(home / "one/a.png")
    with torch.no_grad():
        x = processor(Image.open(home / "one/a.png"), return_tensors="pt").pixel_values
        answer, tokens = original(x, output_hidden_states=True), original.vit(x).last_hidden_state[0]
    wanted = {"x": x, "logits": answer.logits[0], "tokens": tokens, "last_block": answer.hidden_states[-1]}
    torch.save(wanted, home / "wanted.pt")
    return home


def assert_near(found, wanted):
    torch.testing.assert_close(torch.as_tensor(found), wanted, rtol=0, atol=1e-4)


def info(name, output, wanted):
    count = sum(tensor.numel() for tensor in load_file("theirs/model.safetensors").values())
    assert json.loads(lisa("info", name, "--json").out)["parameters"] == count


def predict(name, output, wanted):
    assert_near(sorted(predicted(name, "one/a.png").values()), wanted["logits"].softmax(0).sort().values)


def evaluate(name, output, wanted):
    found, same = (json.loads(lisa("eval", model, "data/val", "--json").out) for model in (name, "ours"))
    assert found["loss"] == pytest.approx(same["loss"], abs=1e-4)


def train(name, output, wanted):
    lisa("train", "data", "--init", name, "--epochs=1", "--lr=1e-9", "--device=cpu", "--output", output)
    key = "blocks.1.attn.qkv.weight"
    assert_near(weights(output)[key], load_file("ours/model.safetensors")[key])


def features(name, output, wanted):
    lisa("features", name, "one/a.png", "--dtype=fp32", "--output", output)
    assert_near(load_file(output / "a.png.safetensors")["patches"].flatten(0, 1), wanted["tokens"][1:])


def linearize(name, output, wanted):
    lisa("linearize", name, "--attention=landmark", "--minutes=0", "--output", output)
    predict(output, None, wanted)


def compare(name, output, wanted):
    for teacher, student in ((name, "landmark"), ("theirs", name)):
        (row,) = json.loads(lisa("compare", teacher, student, "one", "--img-size=16", "--json").out)["rows"]
        assert row["likeness"]["patches"] == pytest.approx(1, abs=1e-5)


def show(name, output, wanted):
    lisa("show", name, "one/a.png", "--html", "--output", output / "a.html")
    assert f"({wanted['logits'].softmax(0).max():.0%})" in (output / "a.html").read_text("utf-8")


def bench(name, output, wanted):
    options = ["--size=32", "--mode=forward", "--seconds=0", "--rival=as-is", "--output", output]
    lisa("bench", "--subject", name, *options)
    assert (output / "bench.json").is_file()


def export(name, output, wanted):
    import onnxruntime

    lisa("export", name, "--fixed-size", "--output", output / "a.onnx")
    (logits,) = onnxruntime.InferenceSession(output / "a.onnx").run(None, {"images": wanted["x"].numpy()})
    assert_near(logits[0], wanted["logits"])


def push(name, output, wanted):
    if name in IN_TIMMS_FORMAT:
        lisa("push", name, "me/copy", "--overwrite")
        predict("me/copy", None, wanted)
    else:
        assert "Push the --output of lisa train" in refusal("push", name, "me/copy")


def backbone(name, output, wanted):
    from lisa_models.mm import LiSABackbone, describe_vit

    settings = describe_vit(name, out_norm=False, out_indices=[-1])["backbone"]
    del settings["type"]
    model = LiSABackbone(**settings).eval()
    model.init_weights()
    assert_near(model(wanted["x"])[0].flatten(2).mT, wanted["last_block"][:, 1:])


def check(command, name, output):
    command(name, output, torch.load("wanted.pt"))


# Each way to a model is taken by the quick commands. The others get one name of each kind.
QUICK, KINDS = (info, predict, features, push, backbone), ["me/ours", "timms", "me/theirs", *NAMES[-2:]]
CASES = [
    *((command, name) for command in QUICK for name in NAMES),
    *((command, name) for command in (evaluate, train, linearize, compare, show, bench) for name in KINDS),
    (export, "me/theirs"),
]


@pytest.mark.parametrize(("command", "name"), CASES)
def test_a_name_in_a_command(command, name, client, home, tmp_path):
    client(within, home, check, command, name, tmp_path)


@pytest.mark.parametrize("command", [["info"], ["show", "a.png"], ["eval", "."], ["push", "me/run"]])
def test_a_run_is_refused_where_it_makes_no_sense(command, tmp_path):
    (tmp_path / "iter_1.pth").touch()
    message = refusal(command[0], tmp_path, *command[1:])
    assert "not a model folder" in message if "push" in command else "is a run of mmseg or mmdet" in message


def test_a_folder_wins_over_a_registered_name_unless_it_holds_no_model(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lisa_pvt_tiny").mkdir()
    assert lisa("info", "lisa_pvt_tiny").out.startswith("lisa_pvt_tiny at 224")
    shutil.copytree(home / "ours", "lisa_pvt_tiny", dirs_exist_ok=True)
    assert lisa("info", "lisa_pvt_tiny").out.startswith("lisa_vit_tiny at 16")


def test_a_wrong_tag_is_named():
    assert "Did you mean resnet18.a1_in1k?" in refusal("info", "resnet18.a1_in1")


@pytest.mark.parametrize(
    "file", ["config.json", "adapter_config.json", "model.safetensors", "preprocessor_config.json"]
)
def test_an_outage_is_not_taken_for_a_missing_file(file, hub, client, home):
    hub.repos[name := f"me/down-{file[:6]}x"] = Repo(dict(hub.repos["me/theirs"].files))
    hub.failures[name, "processor_config.json"] = 404  # as a mirror says that there is no such file
    hub.failures[name, file] = 521  # the client would wait and retry after a 503
    assert f"cannot be downloaded ({file}" in client(refusal, "predict", name, home / "one/a.png")
    del hub.failures[name, file]
    client(within, home, check, predict, name, None)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("folder", ["ours", "timms", "theirs"])
def test_nothing_in_a_pickled_file_runs(folder, home, tmp_path):
    copy = shutil.copytree(home / folder, tmp_path / folder)
    (copy / "model.safetensors").unlink()
    torch.save({"weight": Trap(tmp_path / "ran")}, copy / "pytorch_model.bin")
    refusal("predict", copy, home / "one")
    refusal("compare", copy, "landmark", home / "one")
    refusal("linearize", copy / "pytorch_model.bin", home / "one", "--output", tmp_path / "out")
    assert not (tmp_path / "ran").exists()

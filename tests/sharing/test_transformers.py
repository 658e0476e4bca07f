"""transformers opens a saved folder, and computes what timm does."""

import json
import shutil

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, pipeline

from lisa_models.models.folder import load_model_folder, save_model_folder
from tests.models.small import LAYOUTS, create, perturbed
from tests.sharing.cards import SAVED, predicted

NAMES = ["tench", "église", "[b]", "$x$", "a/b", " ", "0"]


@torch.no_grad()
def assert_equals_timm(folder, image):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    assert torch.equal(AutoImageProcessor.from_pretrained(folder)(image).pixel_values, x)
    encoded, tokens = AutoModel.from_pretrained(folder)(x), model.forward_features(x)
    torch.testing.assert_close(encoded.last_hidden_state, tokens)
    torch.testing.assert_close(encoded.pooler_output, model.forward_head(tokens, pre_logits=True))
    if model.num_classes:
        classifier = AutoModelForImageClassification.from_pretrained(folder)
        torch.testing.assert_close(classifier(x).logits, model(x))
        assert list(classifier.config.id2label.values()) == model.pretrained_cfg["label_names"]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *((layout, {}) for layout in LAYOUTS),
        *(("deit", {"attention": attention}) for attention in ("landmark", "lisa_agent", "rala")),
        ("swin", {"attention": "softmax"}),
        ("deit", {"global_pool": "avg", "img_size": (32, 64)}),
        ("deit", {"num_classes": 0}),
        ("pvt", {"in_chans": 1}),
    ],
)
def test_the_auto_classes(layout, options, picture, tmp_path):
    model = perturbed(create(layout, **options))
    preprocessing = {"mean": (0.2, 0.3, 0.7), "crop_pct": 0.8, "interpolation": "bilinear"}
    save_model_folder(model, tmp_path, class_names=NAMES[: model.num_classes], preprocessing=preprocessing)
    assert_equals_timm(tmp_path, Image.open(picture).convert("L" if model.in_chans == 1 else "RGB"))


def test_a_student_and_one_of_timms_own(converted, picture, tmp_path):
    assert_equals_timm(converted, Image.open(picture))
    save_model_folder(perturbed(timm.create_model("test_resnet", num_classes=7)), tmp_path, class_names=NAMES)
    assert_equals_timm(tmp_path, Image.open(picture))


def test_the_pipeline_agrees_with_lisa_predict(run, picture, tmp_path):
    save_model_folder(load_model_folder(run), tmp_path, multi_label=True)
    for folder in (run, tmp_path):
        guesses = pipeline("image-classification", str(folder), device="cpu")(str(picture))
        found = {guess["label"]: guess["score"] for guess in guesses}
        assert found == pytest.approx(predicted(folder, picture), abs=1e-5)


def test_what_transformers_saves_again_opens_here(run, picture, tmp_path):
    AutoModelForImageClassification.from_pretrained(run).save_pretrained(tmp_path)
    assert predicted(tmp_path, picture) == predicted(run, picture)


def test_an_earlier_folder_opens_once_a_line_is_deleted(tmp_path):
    folder = shutil.copytree(SAVED / "converted", tmp_path / "converted")
    with pytest.raises(TypeError, match="num_classes"):
        AutoModelForImageClassification.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["model_args"]["num_classes"]
    (folder / "config.json").write_text(json.dumps(config))
    expected = load_file(folder / "expected.safetensors")
    logits = AutoModelForImageClassification.from_pretrained(folder)(expected["images"]).logits
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-4, atol=1e-4)

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.training.commands import lisa, logits_by_timm, metrics, refusal, run_lisa, weights
from tests.training.folders import CLASSES, write_classes

EXACT = ("--device=cpu", "--precision=fp32")


@torch.no_grad()
def test_eval_repeats_the_last_epoch(trained, colours):
    scores = json.loads(lisa("eval", trained, colours, "--json", *EXACT).out)
    assert scores["loss"] == pytest.approx(metrics(trained)[-1]["val_loss"], rel=1e-4)
    assert "9 images: top-1 100.0%" in lisa("eval", trained, colours / "val", "--img-size", 24).out


def test_eval_agrees_with_timm_on_mislabelled_images(trained, tmp_path):
    write_classes(tmp_path, 4, ["green", "red"], seed=2)
    (tmp_path / "green/0.png").rename(tmp_path / "red/green.png")
    paths = sorted(tmp_path.glob("*/*.png"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    scores = json.loads(lisa("eval", trained, tmp_path, "--json", "--batch-size", 3, *EXACT).out)
    assert scores["loss"] == pytest.approx(
        F.cross_entropy(logits_by_timm(trained, paths), labels).item(), rel=1e-4
    )
    assert (scores["top1"], scores["top5"]) == (87.5, 100)
    assert scores["classes"] == [
        {"name": "green", "images": 3, "top1": 100},
        {"name": "red", "images": 5, "top1": 80},
    ]


def test_eval_names_an_unreadable_image_from_a_worker(trained, tmp_path):
    (write_classes(tmp_path, 1, seed=2) / "red/bad.jpg").touch()
    message = refusal("eval", trained, tmp_path, "--workers", 1)
    assert "bad.jpg" in message and "\n" not in message


def test_predict_agrees_with_timm_for_files_and_folders(trained, colours):
    paths = [colours / "train/red/0.png", *sorted((colours / "val").glob("*/*.png"))]
    options = ["--json", "--top-k", 9, "--batch-size", 4, *EXACT]
    records = json.loads(lisa("predict", trained, paths[0], colours / "val", *options).out)
    for record, path, expected in zip(
        records, paths, logits_by_timm(trained, paths).softmax(-1), strict=True
    ):
        assert (record["path"], record["predictions"][0]["class"]) == (str(path), path.parent.name)
        found = {guess["class"]: guess["probability"] for guess in record["predictions"]}
        assert found == pytest.approx(dict(zip(CLASSES, expected.tolist(), strict=True)), abs=1e-5)


def test_predict_goes_on_past_an_unreadable_image(trained, colours, tmp_path):
    (tmp_path / "[bold]a.png").touch()
    shutil.copy(colours / "val/red/0.png", tmp_path / "[bold]b.PNG")
    status, out, err = run_lisa("predict", trained, tmp_path)
    assert status == 1 and "[bold]a.png" in err and out.startswith(f"{tmp_path}/[bold]b.PNG: red ")
    records = json.loads(run_lisa("predict", trained, tmp_path, "--json", "--batch-size", 1).out)
    assert [set(record) for record in records] == [{"path", "error"}, {"path", "predictions"}]


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_unusable_models_get_a_message(command, trained, colours, tmp_path):
    assert "not a model folder" in refusal(command, tmp_path, colours)
    shutil.copy(trained / "config.json", tmp_path)
    assert "model.safetensors" in refusal(command, tmp_path, colours)
    (tmp_path / "model.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:999])
    assert "damaged" in refusal(command, tmp_path, colours)
    save_file(weights(trained) | {"head.bias": torch.full([3], torch.nan)}, tmp_path / "model.safetensors")
    assert "not finite" in refusal(command, tmp_path, colours)

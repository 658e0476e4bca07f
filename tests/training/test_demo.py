import json
from importlib.resources import files

import pytest
import torch
from PIL import Image

from lisa_models.training.run_folder import plot_curves
from tests.training.commands import QUICK_DEMO, lisa, metrics, refusal, weights


def test_the_sample_is_small_and_credited():
    folder = files("lisa_models.training") / "demo_data"
    assert sum(len(file.read_bytes()) for file in folder.iterdir()) <= 1_500_000
    assert "Zalando SE" in (folder / "LICENSE.txt").read_text()


def test_the_demo_takes_a_new_folder_and_its_hint_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    hint = lisa("train", "--demo", *QUICK_DEMO, curves=plot_curves).out.split("Next: lisa ")[1]
    for name in ("predictions.png", "curves.png"):
        picture = Image.open(tmp_path / "runs/demo-2" / name)
        assert picture.width > 800 and picture.convert("L").getextrema() == (0, 255)
    assert metrics(tmp_path / "runs/demo-2")[-1]["val_top1"] > 40
    assert "sneaker" in lisa(*hint.split()).out.split(": ")[1]
    assert "Resuming runs/demo-2" in lisa("train", "--demo", "--resume", *QUICK_DEMO).err


@pytest.mark.slow
def test_the_demo_reaches_75_percent(tmp_path):
    lisa("train", "--demo", "--device", "cpu", "--output", tmp_path)
    assert json.loads(lisa("eval", tmp_path, tmp_path / "fashion-mnist", "--json").out)["top1"] >= 75


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns_on_a_gpu(tmp_path, precision):
    said = lisa("train", "--demo", "--epochs", 4, "--precision", precision, "--output", tmp_path).err
    assert f"Device: {torch.cuda.get_device_name()}, " in said and "fp32" not in said
    assert all(tensor.dtype == torch.float32 for tensor in weights(tmp_path).values())
    top1 = metrics(tmp_path)[-1]["val_top1"]
    on_cpu = json.loads(lisa("eval", tmp_path, tmp_path / "fashion-mnist", "--json", "--device", "cpu").out)
    assert top1 > 65 and on_cpu["top1"] == pytest.approx(top1, abs=2)
    assert "Resuming" in lisa("train", "--demo", "--resume", "--output", tmp_path).err


def test_the_demo_leaves_another_run_alone(trained):
    assert "leave out --demo" in refusal("train", "--demo", "--resume", "--output", trained)
    assert not (trained / "fashion-mnist").exists()

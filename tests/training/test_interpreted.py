"""`lisa train` through the GPU kernels, in Triton's interpreter."""

import os
import shutil

import pytest
import torch

from lisa_models.ops.lisa import fused
from lisa_models.ops.lisa.triton import proof
from tests.training.commands import lisa, metrics, weights

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1; `make test` runs it that way"
)
RECIPE = [
    *("--model=lisa_deit_tiny", "--img-size=64", "--epochs=3", "--batch-size=2", "--lr=0.003"),
    *("--device=cpu", "--precision=fp32"),
    *(f"--model-kwargs={pair}" for pair in ("depth=1", "global_pool=avg", "embed_dim=16", "num_heads=1")),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*could not be proved")
def test_auto_trains_on_the_triton_kernels_with_natives_losses(real_data, tmp_path, monkeypatch):
    from tools.interpreter import quick_calls

    for split in ("train", "val"):
        for source in sorted((real_data / "imagenette-160" / split).iterdir())[:2]:
            (folder := tmp_path / "data" / split / source.name).mkdir(parents=True)
            shutil.copy(min(source.iterdir()), folder)
    backends, backward = [], fused._backward
    monkeypatch.setattr(fused, "_backward", lambda *call: backends.append(call[0]) or backward(*call))
    monkeypatch.setattr(proof, "_verdicts", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("LISA_BACKEND", raising=False)
    with quick_calls():
        lisa("train", tmp_path / "data", *RECIPE, "--output", tmp_path / "auto")
    assert backends == ["triton"] * 5  # the proof's two grids, then three steps

    monkeypatch.setenv("LISA_BACKEND", "native")
    lisa("train", tmp_path / "data", *RECIPE, "--output", tmp_path / "native")
    auto, native = metrics(tmp_path / "auto"), metrics(tmp_path / "native")
    assert len({row["train_loss"] for row in auto}) == 3
    torch.testing.assert_close(auto, native, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(weights(tmp_path / "auto"), weights(tmp_path / "native"), rtol=0, atol=1e-3)

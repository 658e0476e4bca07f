import json
import shutil
from pathlib import Path

import pytest
import torch
from scipy.stats import gmean

from lisa_models.convert.plan import Plan
from lisa_models.runtime.hardware import Precision, choose_hardware
from tests.convert.teachers import save_transformers, write_pictures
from tools import block_probe, trials


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures", 20)
    return save_transformers(tmp_path / "teacher")


def probe(output, *variants, more=(), pictures="pictures"):
    options = ["--teacher=teacher", "--img-size=16", "--steps=13", "--held-out=5", "--device=cpu"]
    block_probe.main([pictures, *options, f"--output={output}", "--variants", *variants, *more])
    with open(f"{output}/results.json") as file:
        return json.load(file)["trials"]


def test_a_blocks_error_is_against_the_original_models_own_states(teacher):
    plan = Plan("teacher", "pictures", [16, 16], steps=1, batch_size=2)
    own = block_probe.Probe(plan, 5, choose_hardware("cpu", Precision.fp32))
    assert len(own.held_out) == 5 and not set(own.held_out) & set(own.views.pictures)
    pictures = next(own.loader.plain_batches(own.held_out, 16, 5))
    with torch.no_grad():
        _, before, after = teacher(pictures, output_hidden_states=True).hidden_states
        output = own.student("lisa").blocks[1](before, (4, 4))
    errors = ((output - after).norm(dim=-1) / after.norm(dim=-1)) ** 2
    expected = 0.2 * errors[:, 0].mean() + 0.8 * errors[:, 1:].mean()
    assert own.fit("lisa", 1)["start"] == pytest.approx(expected.item(), rel=1e-3)


def test_every_attention_is_fitted_for_the_same_steps_and_timed(teacher, capsys):
    *fits, timing = probe("out", *trials.every_attention())
    exact = {"softmax", "landmark", "lisa_landmark"}
    for fit in trials.select(fits, block=0):
        if fit["variant"] in exact:
            assert fit["error"] == 0
        else:
            assert fit["steps"] == 13 and 0 < fit["error"] < fit["start"], fit
    assert len(fits) == 2 * len(timing["ms"]) == 2 * len(trials.every_attention())
    flatten, lisa = ([fit["error"] for fit in fits if fit["variant"] == name] for name in ("flatten", "lisa"))
    assert f"| {50 * sum(flatten):.2f} | {gmean(flatten) / gmean(lisa):.3f} (" in capsys.readouterr().out


def test_a_fit_depends_on_no_other_and_all_times_are_taken_again_together(teacher):
    def errors(done):
        return {(t["variant"], t["block"]): t["error"] for t in done if "error" in t}

    whole = probe("whole", "flatten", "lisa")
    probe("parts", "lisa")
    shutil.move("pictures", "moved")
    parts = probe("parts", "flatten", pictures="moved")
    assert errors(parts) == errors(whole)
    assert set(parts[-1]["ms"]) == {"flatten", "lisa"}
    retimed = probe("parts", "flatten", more=["--retime"], pictures="moved")
    assert retimed[:-1] == parts[:-1] and retimed[-1] != parts[-1]
    with pytest.raises(SystemExit, match="began with images"):
        probe("parts", "flatten", pictures=str(write_pictures(Path("others"), 21)))

"""What the benchmark reports and refuses. No test here asserts a time."""

import importlib.metadata
import json
import sys
from unittest.mock import patch

import pytest
import timm
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from lisa_models import LiSAAttention, linearize
from lisa_models.analysis.bench import meters, report
from lisa_models.analysis.bench.subjects import open_subject
from lisa_models.analysis.bench.workloads import Case, Measurement, Result, Runner, Workload, find_rival
from lisa_models.cli.app import build_app
from lisa_models.errors import InputError
from lisa_models.layers.registry import attention_names
from lisa_models.models.folder import save_model_folder
from tests.models.small import create

CPU = torch.device("cpu")
DEIT_LAYER, PVT_LAYER = open_subject("deit-layer", {}), open_subject("pvt-layer", {})


def bench(*arguments):
    quick = ["bench", "--device", "cpu", "--seconds", "0"]
    return CliRunner().invoke(build_app(), [*quick, *map(str, arguments)], catch_exceptions=False)


def measured(output, *arguments):
    """Each rival's figures, at one small size. Other tests draw the plot, which is slow."""
    with patch.object(report, "write_plot"):
        bench("--size=32", "--mode=train", "--batch=2", "--output", output, *arguments)
    return json.loads((output / "bench.json").read_text())["results"][0]["rivals"]


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_a_run_writes_a_table_numbers_and_a_plot_and_is_never_overwritten(tmp_path):
    arguments = ["--subject", "deit-layer", "--size", "64x32", "--size", "32", "--output", tmp_path]
    assert "product floor" in bench(*arguments).output
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(row["case"]["mode"], row["tokens"]) for row in results] == [
        ("forward", 5),
        ("forward", 9),
        ("train", 5),
        ("train", 9),
    ]
    case = {"subject": "deit-layer", "mode": "train", "batch": 1, "size": [64, 32]}
    assert results[-1]["case"] == case | {"options": {}, "picture": None}
    assert results[-1]["rivals"].keys() == {"lisa", "lisa-portable", "flatten", "softmax", "softmax-matrix"}
    assert results[0]["rivals"]["softmax"]["kept_ratio"] is None
    assert 5 <= results[-1]["rivals"]["softmax"]["kept_ratio"] < 5.5
    assert Image.open(tmp_path / "bench.png").format == "PNG"
    with pytest.raises(InputError, match="already holds"):
        bench(*arguments)


def test_a_whole_model():
    result = Runner(CPU, torch.float32, 0, 60).measure(
        Case(open_subject("lisa_pvt_tiny", {}), "forward", 1, (32, 32)), ["lisa", "flatten"]
    )
    assert all(found.peak_megabytes > 4 * 11 for found in result.rivals.values())  # 11 M weights


@pytest.mark.parametrize("option", ["--subject", "--rival", "--mode", "--dtype", "--device", "--size"])
def test_a_bad_value_is_named(option, tmp_path):
    with pytest.raises(InputError, match=f"{option} '99999'|'99999'.* {option} also"):
        bench(option, "99999", "--output", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_every_attention_is_a_rival_in_one_markdown_table(tmp_path):
    printed = bench(
        "--subject=deit-layer", "--size=64", "--rival=all", "--markdown", "--output", tmp_path
    ).output
    heading, _, *rows = (
        [cell.strip() for cell in line.split("|")] for line in printed.splitlines() if "|" in line
    )
    table = {row[2].strip("`"): dict(zip(heading, row, strict=True)) for row in rows}
    assert list(table) == attention_names()
    assert (
        table["softmax"]["Parameters"] == f"{4 * 192 * 193:,}" and table["softmax"]["MACs, millions"] == "3"
    )
    assert all(row["MACs, millions"] and float(row["Step, ms"]) > 0 for row in table.values())


def test_an_option_goes_to_the_rivals_that_take_it(tmp_path):
    options = [f"--model-kwargs={pair}" for pair in ("embed_dim=8", "num_heads=2", "truncation=5")]
    found = measured(tmp_path, "--subject=pvt-layer", "--rival=lisa", "--rival=softmax", *options)
    assert found["lisa"]["parameters"] == parameters(LiSAAttention(8, 2, (8, 8), truncation=5))
    assert found["softmax"]["parameters"] == 4 * 8 * 9


def test_a_folder_is_timed_as_it_is_or_with_another_attention(tmp_path):
    model = create("deit", img_size=32, truncation=5, blocks=[0])
    save_model_folder(model, tmp_path)
    assert measured(tmp_path / "a", "--subject", tmp_path)["as-is"]["parameters"] == parameters(model)
    found = measured(tmp_path / "b", "--subject", tmp_path, "--rival=softmax", "--rival=rala")
    assert found["softmax"]["parameters"] == parameters(create("deit", img_size=32, attention="softmax"))
    assert found["rala"]["parameters"] == parameters(
        create("deit", img_size=32, attention="rala", blocks=[0])
    )


def test_results_name_a_folder_by_its_last_name(tmp_path):
    save_model_folder(create("deit", depth=1), folder := tmp_path / "alice/pets")
    printed = bench("--subject", folder, "--size=32", "--markdown", "--output", tmp_path).output
    written = (tmp_path / "bench.json").read_text()
    assert json.loads(written)["results"][0]["case"]["subject"] == "pets"
    assert "alice" not in written + printed


def test_timms_own_models_are_subjects(tmp_path):
    found = measured(tmp_path / "a", "--subject=test_resnet")
    assert found["as-is"]["parameters"] == parameters(timm.create_model("test_resnet"))
    found = measured(
        tmp_path / "b", "--subject=test_vit", "--model-kwargs=depth=1", "--rival=as-is", "--rival=mlla"
    )
    assert found["mlla"]["parameters"] - found["as-is"]["parameters"] == 64 * 10  # its convolution


def test_a_rivals_option_passes_the_unchanged_subject_by(tmp_path):
    save_model_folder(model := create("deit", img_size=32, attention="rala"), tmp_path)
    both = ["--rival=as-is", "--rival=lisa", "--model-kwargs=truncation=5"]
    found = measured(tmp_path / "a", "--subject", tmp_path, *both)
    assert found["as-is"]["parameters"] == parameters(model)
    assert found["lisa"]["parameters"] == parameters(create("deit", img_size=32, truncation=5))

    options = [f"--model-kwargs={pair}" for pair in ("depth=2", "qk_norm=True", "blocks=[0]")]
    found = measured(tmp_path / "b", "--subject=test_vit", *both, "--rival=softmax", *options)
    plain = timm.create_model("test_vit", img_size=32, depth=2, qk_norm=True)
    assert found["as-is"]["parameters"] == found["softmax"]["parameters"] == parameters(plain)
    assert found["lisa"]["parameters"] == parameters(linearize(plain, "lisa", blocks=[0], truncation=5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--subject=test_resnet", "--rival=lisa"], "--rival as-is"),
        (["--rival=softmax", "--model-kwargs=truncation=5"], "none of these rivals"),
        (["--subject=test_vit", "--model-kwargs=truncation=5"], "none of these rivals"),
        (["--subject=test_vit", "--model-kwargs=blocks=[0]"], "none of these rivals"),
        (["--model-kwargs=hops=5"], "unknown model option 'hops'"),
        (["--model-kwargs=truncation=0"], "truncation"),
        (["--subject=test_vit", "--model-kwargs=img_size=64"], "use --size"),
        (["--rival=flatten-openvino", "--mode=train"], "--mode forward"),
        (["--dtype=int8"], "--subject MODEL"),
        (["--picture=photo.jpg"], "whole model"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_timed(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        bench(*arguments, "--output", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_it_runs_without_sysconf_as_on_windows(monkeypatch):
    monkeypatch.delattr("os.sysconf", raising=False)
    runner = Runner(CPU, torch.float32, seconds=0, limit=60)
    assert runner.measure(Case(PVT_LAYER, "forward", 1, (32, 32)), ["softmax"]).rivals.keys() == {"softmax"}


def test_a_rival_past_the_limit_is_skipped():
    runner = Runner(CPU, torch.float32, seconds=0, limit=0)
    cases = [Case(PVT_LAYER, "forward", 1, (side, side)) for side in (32, 64)]
    assert [runner.measure(case, ["softmax"]).rivals.keys() for case in cases] == [{"softmax"}, set()]


def test_a_matrix_too_large_for_memory_is_never_tried():
    runner = Runner(CPU, torch.float32, seconds=0, limit=60)
    assert runner.measure(Case(PVT_LAYER, "forward", 1, (4096, 4096)), ["softmax-matrix"]).rivals == {}


def test_autocasts_copies_of_the_weights_are_not_activations():
    workload = Workload(Case(DEIT_LAYER, "train", 1, (64, 64)), find_rival("softmax"), CPU, torch.bfloat16)
    assert 5 <= workload.kept_ratio() < 5.5  # x, qkv and the heads' output


def test_the_floor_counts_the_products_that_pytorch_counts():
    case = Case(DEIT_LAYER, "forward", 2, (64, 96))
    workload = Workload(case, find_rival("lisa-portable"), CPU, torch.float32)
    with FlopCounterMode(display=False) as counter:
        workload.run()
    counted = sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if "mm" in str(op)) / 2
    assert case.product_macs() == pytest.approx(counted, rel=0.01)


def test_peak_memory_is_the_most_held_at_once():
    def work():
        held = torch.empty(1000)
        for _ in range(3):
            torch.empty(2000)
        return held

    assert meters.peak_bytes(work, CPU) == 4 * 3000


@pytest.mark.parametrize(
    ("softmax", "words"),
    [
        ([0.5, 2, 3], "between 5 and 17"),
        ([2, 0.5, 3], "between 17 and 65"),
        ([2, 2, 2], "every size"),
        ([2, 2, 0.5], "does not"),
    ],
)
def test_the_crossover(softmax, words):
    run = [
        Result(
            Case(DEIT_LAYER, "forward", 1, (side, side)),
            None,
            {"lisa": Measurement(1, 0, None), "softmax": Measurement(time, 0, None)},
        )
        for side, time in zip((32, 64, 128), softmax, strict=True)
    ]
    assert words in report.crossover(run)


@pytest.mark.parametrize(("subject", "attention"), [("lisa_deit_tiny", "flatten"), ("deit-layer", "softmax")])
def test_openvino_computes_what_pytorch_does(subject, attention):
    case = Case(open_subject(subject, {"depth": 1} if "lisa" in subject else {}), "forward", 2, (32, 48))
    workload = Workload(case, find_rival(f"{attention}-openvino"), CPU, torch.float32)
    x = workload.x.normal_()  # not the input that was traced
    torch.testing.assert_close(workload.forward(), workload.module(x, *case.arguments), rtol=1e-3, atol=1e-4)
    assert importlib.metadata.version("openvino-telemetry") and sys.modules["openvino_telemetry"] is None


def test_whole_models_are_optimized_unless_the_rival_names_another_way(tmp_path):
    case = Case(open_subject("lisa_deit_tiny", {"depth": 1}), "forward", 1, (32, 32))
    runners = [
        Workload(case, find_rival(name), CPU, torch.bfloat16).runner
        for name in ("lisa", "flatten", "lisa-eager")
    ]
    assert [runner.optimization.precision for runner in runners[:2]] == ["bf16", "bf16"]
    assert runners[2].head.weight.dtype == torch.bfloat16 and not hasattr(runners[2], "optimization")

    subject = ["--subject=lisa_deit_tiny", "--model-kwargs=depth=1", "--mode=forward", "--size=32"]
    bench(*subject, "--dtype=int8", "--rival=lisa", "--rival=flatten-openvino", "--output", tmp_path)
    found = json.loads((tmp_path / "bench.json").read_text())["results"][0]["rivals"]
    assert found["lisa"]["peak_megabytes"] > 0 and found["flatten-openvino"]["peak_megabytes"] is None


def test_with_a_picture_a_model_has_its_weights(tmp_path):
    save_model_folder(model := create("deit", img_size=32, attention="softmax").eval(), tmp_path)
    (tmp_path / "alice").mkdir()
    Image.new("RGB", (90, 50), (255, 0, 0)).save(picture := tmp_path / "alice/red.png")
    case = Case(open_subject(str(tmp_path), {}, picture), "forward", 1, (32, 32))
    workload = Workload(case, find_rival("landmark"), CPU, torch.float32)
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    red = ((torch.tensor([1, 0, 0]) - mean) / std)[None, :, None, None].expand(1, 3, 32, 32)
    torch.testing.assert_close(workload.forward(), model(red))

    with pytest.raises(InputError, match="as-is takes no blocks"):
        open_subject(str(tmp_path), {"blocks": [0]}, picture).to_time(None, (32, 32), 1, CPU)

    measured(tmp_path / "a", "--subject", tmp_path, "--picture", picture)
    assert json.loads((tmp_path / "a/bench.json").read_text())["results"][0]["case"]["picture"] == "red.png"


def test_a_model_that_optimize_leaves_alone_still_runs_in_the_stated_precision():
    case = Case(open_subject("test_resnet", {}), "forward", 1, (32, 32))
    workload = Workload(case, find_rival("as-is"), CPU, torch.bfloat16)
    assert workload.forward().dtype == torch.bfloat16
    with pytest.raises(InputError, match="another --dtype"):
        Workload(case, find_rival("as-is"), CPU, torch.int8)

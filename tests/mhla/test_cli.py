import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose

from mhla import MHLA
from mhla.cli import showing_progress
from tests.mhla.oracles import label

TEACHER = MHLA.random(3, 2, seed=0)


def test_fit_reads_padded_sequences_and_saves_the_model(mhla, rng):
    X, lengths = rng.standard_normal((60, 6, 3)), rng.integers(2, 7, size=60)
    y = label(TEACHER, [tokens[:length] for tokens, length in zip(X, lengths, strict=True)])
    X[np.arange(6) >= lengths[:, None]] = np.nan
    np.savez_compressed("data.npz", X=X, y=y, lengths=lengths.astype(float))
    report = json.loads(mhla("fit", "data.npz", "--compress", "--out", "model.npz", "--json"))
    assert (report["identifiable"], report["heads"], report["n_samples"]) == (True, 2, 60)
    assert report["train_loss"] < 1e-18
    assert MHLA.load("model.npz").distance(TEACHER) < 1e-9

    assert "--overwrite" in mhla("fit", "data.npz", "--out", "model.npz")
    assert "never" in mhla("fit", "data.npz", "--out", "data.npz", "--overwrite")
    assert MHLA.load("model.npz").heads == 2
    assert "full rank" in mhla("fit", "data.npz", "--out", "model.npz", "--overwrite")
    assert MHLA.load("model.npz").heads == 9


@pytest.mark.parametrize("rounded", ["X", "y"])
def test_fit_compresses_single_precision_data(mhla, rng, rounded):
    X = rng.standard_normal((200, 5, 4))
    arrays = {"X": X, "y": label(MHLA.random(4, 2, seed=rng), X)}
    np.savez("data.npz", **arrays | {rounded: arrays[rounded].astype(np.float32)})
    assert json.loads(mhla("fit", "data.npz", "--compress", "--json"))["heads"] == 2
    if rounded == "y":  # a search that fails is long, and the flag overrides either default alike
        assert json.loads(mhla("fit", "data.npz", "--compress", "--tolerance", "1e-9", "--json"))["heads"] > 2


@pytest.mark.parametrize("rounded", ["X", "y"])
def test_fit_compresses_half_precision_data(mhla, rng, rounded):
    X = rng.standard_normal((200, 5, 4))
    arrays = {"X": X, "y": label(MHLA.random(4, 2, seed=rng), X)}
    np.savez("data.npz", **arrays | {rounded: arrays[rounded].astype(np.float16)})
    report = json.loads(mhla("fit", "data.npz", "--compress", "--json"))
    assert report["heads"] == 2 and report["relative_train_loss"] < 1e-5


def padded(rng, filler):
    X, lengths = rng.standard_normal((60, 6, 3)), rng.integers(2, 7, size=60)
    y = label(TEACHER, [tokens[:length] for tokens, length in zip(X, lengths, strict=True)])
    X[np.arange(6) >= lengths[:, None]] = filler
    return X, y, lengths


@pytest.mark.parametrize("name", ["length", "Lengths", "mask"])
def test_an_array_that_is_not_read_is_named(mhla, rng, name):
    X, y, lengths = padded(rng, 1.0)
    np.savez("data.npz", X=X, y=y, **{name: lengths})
    TEACHER.save("model.npz")
    for command in (["fit"], ["certify"], ["predict", "model.npz"]):
        refusal = mhla(*command, "data.npz")
        assert f"['{name}'], which mhla does not read" in refusal and "named lengths" in refusal
    np.savez("data.npz", X=X, y=y, lengths=lengths, **{name: lengths})
    assert json.loads(mhla("fit", "data.npz", "--json"))["n_samples"] == 60 and name in mhla.stderr
    np.savez("data.npz", X=X, y=y, lengths=lengths)
    assert json.loads(mhla("fit", "data.npz", "--json"))["relative_train_loss"] < 1e-24
    assert mhla.stderr == ""
    mhla("certify", "data.npz")
    assert mhla.stderr == ""


def test_padding_that_would_be_fitted_is_refused(mhla, rng):
    X, y, lengths = padded(rng, 0.0)
    np.savez("data.npz", X=X, y=y)
    assert f"{np.sum(lengths < 6)} of 60 sequences end in a zero token" in mhla("fit", "data.npz")
    in_front = [np.roll(tokens, 6 - length, axis=0) for tokens, length in zip(X, lengths, strict=True)]
    np.savez("data.npz", X=in_front, y=y, lengths=lengths)
    assert "padded at the start" in mhla("fit", "data.npz")
    np.savez("data.npz", X=X, y=y, lengths=lengths)
    assert json.loads(mhla("fit", "data.npz", "--json"))["relative_train_loss"] < 1e-24
    assert mhla.stderr == ""


@pytest.mark.parametrize("filler", [-1, 9999, np.nan])
def test_padding_with_another_number_is_refused(mhla, rng, filler):
    X, y, _ = padded(rng, filler)
    np.savez("data.npz", X=X, y=y)
    assert f"hold only {filler} come only at the ends" in mhla("fit", "data.npz")
    signs = rng.choice([-1, 1], size=X.shape)
    query = np.concatenate([rng.standard_normal(X.shape), np.ones((60, 1, 3))], axis=1)
    for unpadded in (signs, query):
        np.savez("data.npz", X=unpadded, y=y)
        mhla("fit", "data.npz")
        assert mhla.stderr == ""


def test_predict_gives_the_layers_outputs_in_every_form(mhla, rng):
    X, y, lengths = padded(rng, np.nan)
    np.savez("new.npz", X=X, lengths=lengths)
    TEACHER.save("model.npz")
    command = "predict", "model.npz", "new.npz"
    assert_allclose(np.loadtxt(mhla(*command).splitlines(), delimiter=","), y)
    assert_allclose(json.loads(mhla(*command, "--json"))["predictions"], y)
    for name in ("y.npy", "y.npz", "y.csv"):
        assert name in mhla(*command, "--out", name)
    for saved in (np.load("y.npy"), np.load("y.npz")["y"], np.loadtxt("y.csv", delimiter=",")):
        assert_allclose(saved, y)
    assert "--overwrite" in mhla(*command, "--out", "y.npy")
    assert "never" in mhla(*command, "--out", "model.npz", "--overwrite")
    assert "must end in" in mhla(*command, "--out", "y.txt")

    np.savez("new.npz", X=X, lengths=lengths, y=y + 1)
    assert json.loads(mhla(*command, "--json"))["loss"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.ones((2, 2, 4))}, "width 4, but width 3"),
        ({"X": np.ones((2, 2, 3)), "y": [1, 1]}, "y has 1 outputs, but the model has 3"),
        ({"X": np.full((2, 2, 3), 1e150)}, "X[0] overflows"),
    ],
)
def test_predict_refuses_data_of_another_model(mhla, arrays, message):
    TEACHER.save("model.npz")
    np.savez("data.npz", **arrays)
    assert message in mhla("predict", "model.npz", "data.npz")
    assert "no array named format_version" in mhla("predict", "data.npz", "model.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_a_lack_of_memory_gets_one_line(rng, tmp_path):
    np.savez(tmp_path / "data.npz", X=rng.standard_normal((10, 3, 24)), y=np.ones(10))
    capped = 'ulimit -v 1000000 && OPENBLAS_NUM_THREADS=1 exec "$0" -m mhla fit "$1"'
    result = subprocess.run(
        ["sh", "-c", capped, sys.executable, tmp_path / "data.npz"], capture_output=True, text=True
    )
    assert result.returncode == 1
    *progress, last = result.stderr.splitlines()  # a busy machine has time for a line of progress
    assert last.startswith("error: out of memory")
    assert all(line.startswith("fitting: ") for line in progress)


def test_a_log_hears_from_long_work(monkeypatch, capsys):
    monkeypatch.setattr("mhla.cli.LOG_SECONDS", 0.01)
    heard = ""
    with showing_progress() as progress:
        progress.advance(progress.add_task("fits", total=5), 2)
        for _ in range(1000):
            if heard := capsys.readouterr().err:
                break
            time.sleep(0.01)
    assert heard.startswith("fits: 2/5")


def test_certify_writes_a_counterexample(mhla, rng):
    X = rng.standard_normal((5, 4, 3))
    np.savez("data.npz", X=X)
    report = json.loads(mhla("certify", "data.npz", "--json", "--counterexample", "why"))
    assert (report["identifiable"], report["rank"], report["condition_number"]) == (False, 5, None)
    first, second, sequence = (
        MHLA.load("why/first.npz"),
        MHLA.load("why/second.npz"),
        np.load("why/sequence.npy"),
    )
    assert_allclose(label(first, X), label(second, X))
    assert not np.allclose(first(sequence), second(sequence))
    assert "Too few samples" in mhla("certify", "data.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": 1}, "no array named X; it holds ['inputs']"),
        ({"X": np.ones((2, 2, 2))}, "no array named y"),
        ({"X": np.array([[1], [1, 2]], dtype=object), "y": [1, 1]}, "add an array named lengths"),
        ({"X": np.ones((2, 2, 2)), "y": [1, 1], "lengths": [2, 0]}, "lengths[1] is 0"),
        ({"X": np.ones((2, 2, 2)), "y": [1, 1], "lengths": [2]}, "lengths must be 2 integers"),
        ({"X": np.ones((2, 2, 2)), "y": [1, 1], "lengths": [2, 1.5]}, "lengths[1] is 1.5"),
        ({"X": np.ones((2, 2, 2)), "y": [1, -1e200]}, "y has entries beyond"),
        ({"X": np.ones((2, 2, 100)), "y": [1, 1]}, "over the limit of 4.5 GB"),
    ],
)
def test_bad_files_get_one_line(mhla, arrays, message):
    np.savez("data.npz", **arrays)
    assert message in mhla("fit", "data.npz")


def test_missing_and_foreign_files(mhla):
    assert "No such file" in mhla("certify", "data.npz")
    Path("data.npz").write_text("1,2,3")
    assert "not a complete .npz" in mhla("certify", "data.npz")
    np.savez("data.npz", X=np.ones((2, 2, 2)))
    Path("data.npz").write_bytes(Path("data.npz").read_bytes().replace(np.ones(1).tobytes(), bytes(8)))
    assert "damaged" in mhla("certify", "data.npz")


def test_turing_reports_and_draws(mhla):
    report = json.loads(mhla("turing", "1RB1LB_1LA0LC_1RZ1LD_1RD0RA", "--json", "--plot", "tape.PNG"))
    assert (report["steps"], report["ones"], report["outcome"]) == (107, 13, "halted")
    assert imread("tape.PNG").std() > 0.02
    assert mhla("turing", "1RZ0RA", "--tape", "11").splitlines()[:5] == [
        "0 A [1]1 . .",
        "1 A  .[1]. .",
        "2 A  . .[.].",
        "3 -  . . 1[.]",
        "Halted at step 3. Ones: 1.",
    ]


def test_a_long_run_is_drawn_within_the_terminal(mhla, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    lines = mhla("turing", "1RA1RA", "--max-steps", "200").splitlines()
    assert len(lines) < 130 and max(map(len, lines)) <= 70
    assert "Reached --max-steps" in lines[-2]


@pytest.mark.parametrize("machine", ["1LA1LA", "1RA1RA"])
def test_a_head_off_the_tape_is_not_drawn(mhla, machine):
    assert mhla("turing", machine, "--max-cells", "2").splitlines()[2] == "2 A  1 1"


@pytest.mark.parametrize("tape", ["110", "1,1,0", " 1, 1, 0,\r\n", "1 1\t0"])
def test_tape_spellings(mhla, tape):
    assert json.loads(mhla("turing", "1RZ0RA", "--tape", tape, "--json"))["steps"] == 3


def test_bad_arguments(mhla):
    assert "tape[1] is ''" in mhla("turing", "1RZ0RA", "--tape", "1,,1")
    assert "only to --compress" in mhla("fit", "data.npz", "--tolerance", "0.1")
    assert "found '[/B'" in mhla("turing", "[/b]")
    assert "tape[1] is 'x'" in mhla("turing", "1RZ0RA", "--tape", "1x")
    assert "must end in" in mhla("turing", "1RZ0RA", "--plot", "tape.txt")
    assert "choose one" in mhla("experiment", "excess-risk", "--paper", "--quick")


def test_an_experiment_is_not_overwritten_unasked(mhla):
    assert "softmax teacher" in mhla("experiment", "excess-risk", "--quick", "--seeds", "2", "--seed", "5")
    assert "already exists" in mhla("experiment", "excess-risk", "--quick")
    results = json.loads(Path("runs/mhla/excess-risk-quick/results.json").read_text())
    assert results["settings"]["seeds"] == [5, 6]


def test_the_library_and_its_help_load_no_heavy_packages():
    script = "import sys, mhla.cli; print(*sys.modules); from mhla import *; print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    for_help, for_library = (set(line.split()) for line in printed.splitlines())
    assert not {"scipy", "sklearn"} & for_help
    assert not {"torch", "lisa_models", "matplotlib", "transformers"} & for_library

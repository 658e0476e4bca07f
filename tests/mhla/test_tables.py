import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mhla import MHLA
from tests.mhla.oracles import label

TEACHER = MHLA.random(2, 2, outputs=1, seed=0)
FIT = "fit", "data.csv", "--label", "y", "--sequence", "id"


def write(rows, header="id,a,b,y", name="data.csv"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


@pytest.fixture
def rows(rng):
    """Twenty sequences of unequal lengths, labelled in their last rows."""
    table = []
    for index in range(20):
        tokens = rng.standard_normal((2 + index % 3, 2))
        table += [[f"s{index}", *token, ""] for token in tokens]
        table[-1][-1] = label(TEACHER, [tokens]).item()
    return table


SPELLINGS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "title": lambda text: "Readings, in volts; y is the label\n\n" + text,
    "spaces and case": lambda text: text.upper().replace(",", " , "),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "empty rows and columns": lambda text: text.replace("\n", ",,\n,,,,,\n"),
    "short rows": lambda text: text.replace(",\n", "\n"),
    "minus signs": lambda text: text.replace(",-", ",\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_gives_back_its_teacher(mhla, rows, spelling):
    write(rows)
    Path("DATA.CSV").write_bytes(SPELLINGS[spelling](Path("data.csv").read_text()).encode())
    report = json.loads(mhla("fit", "DATA.CSV", *FIT[2:], "--out", "model.npz", "--json"))
    assert (report["n_samples"], report["identifiable"], mhla.stderr) == (20, True, "")
    assert "rounding" not in report["reason"]
    assert MHLA.load("model.npz").distance(TEACHER) < 1e-10
    assert json.loads(mhla("certify", "DATA.CSV", *FIT[2:], "--json"))["rank"] == 6


def test_predict_finds_the_columns_by_name_and_the_sequences_by_line(mhla, rows):
    write(rows)
    mhla(*FIT, "--out", "model.npz")
    write([[2, "x", "p", 1], [4, "x", "q", 3], [6, "x", "q", 5], [8, "x", "p", 7]], "b,note,id,a", "new.csv")
    expected = label(TEACHER, [np.array([[3, 4], [5, 6]]), np.array([[1, 2], [7, 8]])])
    header, *printed = mhla("predict", "model.npz", "new.csv").splitlines()
    assert header == "line,predicted y"
    assert_allclose(np.loadtxt(printed, delimiter=","), np.column_stack([[4, 5], expected]))
    assert json.loads(mhla("predict", "model.npz", "data.csv", "--json"))["relative_loss"] < 1e-20

    write([["p", 1]], "id,a", "new.csv")
    assert "no column named 'b'" in mhla("predict", "model.npz", "new.csv")
    TEACHER.save("plain.npz")
    assert "not fitted to a table" in mhla("predict", "plain.npz", "data.csv")


def test_windows_stay_inside_their_series_and_forecast_past_its_end(mhla, rng):
    series = rng.standard_normal((2, 30, 2))
    write([[name, *series[name, time]] for time in range(30) for name in (0, 1)], "id,a,y")
    tokens = np.concatenate([series, np.ones((2, 30, 1))], axis=2)
    X = np.array([tokens[name, time - 2 : time + 1] for time in range(2, 30) for name in (0, 1)])
    y = series[:, 4:, 1].T.ravel()
    np.savez("data.npz", X=X[:-4], y=y)
    loss = json.loads(mhla("fit", "data.npz", "--out", "arrays.npz", "--json"))["train_loss"]
    mhla(*FIT, "--window", "3", "--ahead", "2", "--constant", "--out", "model.npz")
    report = json.loads(mhla("predict", "model.npz", "data.csv", "--json"))
    assert_allclose(report["predictions"], label(MHLA.load("arrays.npz"), X))
    assert (report["lines"], report["n_labelled"]) == (list(range(6, 62)), 52)
    assert report["loss"] == pytest.approx(loss)


def test_what_is_left_out_is_named(mhla, rows):
    write([[index, *row] for index, row in enumerate(rows)], ",id,a,b,y")
    assert json.loads(mhla(*FIT, "--json"))["columns"] == ["a", "b"]
    assert "column 1 of data.csv, which has no name" in mhla.stderr
    rows[1][-1], rows[2][-1] = "NA", 7
    write(rows)
    assert json.loads(mhla(*FIT, "--json"))["relative_train_loss"] < 1e-20
    assert "1 of 20 sequences for want of a label; the first ends on line 3" in mhla.stderr
    assert "labels change within a sequence" in mhla.stderr
    mhla(*FIT, "--window", "3")
    assert "7 of 20 series" in mhla.stderr
    write([[1], [2], [], [3]], "y")
    mhla(*FIT[:4], "--window", "1", "--ahead", "1")
    assert "gap after line 3" in mhla.stderr


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["Total"], 0),
        (["Mean", "TOTAL:"], 0),
        (["count", "mean", "std", "min", "max"], 0),
        (["Max"], 1),
        (["Max", "Total"], 1),
    ],
)
def test_the_summaries_under_a_table_are_left_out(mhla, rows, names, kept):
    write([*rows, *([name, 1, 2, 3] for name in names)])
    assert json.loads(mhla(*FIT, "--json"))["n_samples"] == 20 + kept
    assert re.findall(r"says '(.*?)' and so looks like a summary", mhla.stderr) == names[kept:]


def test_another_word_in_its_row_does_not_hide_a_total(mhla, rows):
    write([*rows, ["Total", 1, 2, 3, "max"]], "id,a,b,y,note")
    report = json.loads(mhla(*FIT, "--column", "a", "--column", "b", "--json"))
    assert report["n_samples"] == 20 and "says 'Total'" in mhla.stderr


def test_a_sequence_named_as_missing_is_doubted(mhla, rows):
    write([["NA" if name == "s1" else name, *cells] for name, *cells in rows])
    assert json.loads(mhla(*FIT, "--json"))["n_samples"] == 20
    assert "line 4: 'id' is 'NA'" in mhla.stderr


@pytest.mark.parametrize("digits", [".2f", ".6f", ".7g"])
def test_a_rank_that_rests_on_rounding_is_doubted(mhla, rng, digits):
    a, b = rng.standard_normal((2, 300))
    for second, doubted in ((a / 3, True), (b, False)):
        write([[f"{value:{digits}}" for value in row] for row in zip(a, second, strict=True)], "a,b")
        report = json.loads(mhla("certify", "data.csv", "--window", "4", "--json"))
        assert (not report["identifiable"] or "rounding" in report["reason"]) == doubted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,a,y\n", "no rows"),
        ("1,2,3\n4,5,6", "no column named 'y'"),
        ("id,a,A,y\ns,1,2,3", "2 columns named 'a'"),
        ("id,y\ns,1", "no column left"),
        ("id,day,y\n\ns,2024-01-01,3", "line 3: 'day' is '2024-01-01'"),
        ("id,a,y\ns,,3", "line 2: 'a' has no value"),
        ("id,a,y\ns,inf,3", "'a' is 'inf'"),
        ("id;a;y\ns;1,234;3", "'a' is '1,234'"),
        ("id;a;y\ns;1,5;3\ns;1.25;3", "'a' is '1,5'"),
        ("id;a;y\ns;1.234;0,5", "'a' is '1.234', in a table with decimal commas"),
        ("id,a,y\ns,1,5,3", "line 2, has 4 cells"),
        ("id,a,y\ns,1,\n,2,3", "line 3: 'id' is empty"),
        ("id,a,y\ns,1,3\ns,2,", "no sequence has a label"),
        ('id,a,y\n"s,1,3\ns,2,3', "quotation marks"),
        ("id,a,y\ncaf\xe9,1,3", "not UTF-8"),
    ],
)
def test_bad_tables_get_one_line(mhla, text, message):
    Path("data.csv").write_bytes(text.encode("latin-1"))
    assert message in mhla(*FIT)


def test_bad_options(mhla, rows):
    write(rows)
    assert "--label NAME" in mhla(*FIT[:2])
    assert "--sequence NAME" in mhla(*FIT[:4])
    assert "only to --window" in mhla(*FIT, "--ahead", "1")
    assert "repeats a name" in mhla(*FIT, "--column", "a", "--column", "A")
    assert "longest series in data.csv has 4" in mhla(*FIT, "--window", "1000000000")
    assert "--window applies only to a table" in mhla("fit", "data.npz", "--window", "2")
    write([[3, 4]], "1,2")
    assert "add a header" in mhla("certify", "data.csv", "--window", "1")

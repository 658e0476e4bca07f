import datetime
import json
import re
import tracemalloc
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
    rows[1][-1] = "NA"
    write(rows)
    assert json.loads(mhla(*FIT, "--json"))["relative_train_loss"] < 1e-20
    assert "1 of 20 sequences for want of a label; the first ends on line 3" in mhla.stderr
    rows[2][-1] = 7
    write(rows)
    assert "differing labels in the sequence that ends on line 6" in mhla(*FIT)
    mhla(*FIT, "--window", "3")
    assert "7 of 20 series" in mhla.stderr


@pytest.mark.parametrize("gap", ["\n", ",,\n", "\n\n\n"])
@pytest.mark.parametrize("grouping", [[], ["--sequence", "id"]])
@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
def test_no_window_crosses_an_empty_row(mhla, gap, grouping, end):
    """Inside a recording each value is twice the last, and across the gap it is not."""
    text = f'id,y,note\ns,1\ns,2,"two\nlines"\ns,4\n{gap}s,3\ns,6\ns,12\n'
    Path("data.csv").write_bytes(text.replace("\n", end).encode())
    options = "--column", "y", "--window", "1", "--ahead", "1", "--constant", "--json"
    report = json.loads(mhla(*FIT[:4], *grouping, *options))
    assert (report["n_samples"], mhla.stderr) == (4, "") and report["relative_train_loss"] < 1e-20


DAYS = [datetime.datetime(2021, 1, 1) + datetime.timedelta(hours=25 * day) for day in range(40)]
FORECAST = *FIT[:4], "--window", "2", "--ahead", "1", "--constant", "--column", "rain", "--column", "y"
TIMES = {
    **{
        form: ("when", [f"{day:{form}}" for day in DAYS])
        for form in ("%F", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y")
    },
    "clock": ("when", [f"{day:%H:%M}" for day in DAYS]),
    "quarters": ("when", [f"{2000 + step // 4}Q{step % 4 + 1}" for step in range(40)]),
    "years": ("Jahr", list(range(1980, 2020))),
    "months": ("month", [step % 12 + 1 for step in range(40)]),
    "index": ("", list(range(40))),
}


def rainfall(rng, times):
    rain = rng.standard_normal(len(times))
    return list(zip(times, rain, 2 * np.roll(rain, 1), strict=True))


@pytest.mark.parametrize("form", TIMES)
def test_the_newest_row_may_not_come_first(mhla, rng, form):
    name, times = TIMES[form]
    write(rows := rainfall(rng, times), f"{name},rain,y")
    assert json.loads(mhla(*FORECAST, "--json", "--out", "model.npz"))["relative_train_loss"] < 1e-20
    write(rows[::-1], f"{name},rain,y")
    for command in (FORECAST, ("predict", "model.npz", "data.csv")):
        assert f"line 3: {name!r} is earlier than on line 2; sort the rows" in mhla(*command)


def test_dates_are_checked_in_each_series_and_beside_other_dates(mhla, rng):
    rows = rainfall(rng, TIMES["%d.%m.%Y"][1])
    write(sorted(rows), "when,rain,y")  # as text
    assert "oldest first" in mhla(*FORECAST)
    write([*rows, ("Summe", 1, 2)], "when,rain,y")
    assert "line 42: 'when' is 'Summe', among dates" in mhla(*FORECAST)
    write(
        [(name, f"{rng.integers(1950, 2000)}-01-01", *row) for name in "ab" for row in rows],
        "id,born,when,rain,y",
    )
    assert json.loads(mhla(*FORECAST, "--sequence", "id", "--json"))["n_samples"] == 76
    write([("a", *row) for row in rows[::-1]], "id,when,rain,y")
    assert "oldest first" in mhla(*FIT, "--column", "rain")
    write([(2020 - step, *row[1:]) for step, row in enumerate(rows[:3])], "year,rain,y")
    assert "oldest first" in mhla(*FIT[:4], "--window", "2")


def test_an_accent_may_be_composed_or_not(mhla):
    text = "id,de\u0301bit,y\nZo\u00eb,1,\nZoe\u0308,2,5\nbob,3,6\n"
    Path("data.csv").write_text(text, "utf-8")
    assert json.loads(mhla(*FIT, "--column", "d\u00e9bit", "--json"))["n_samples"] == 2 and mhla.stderr == ""


@pytest.mark.parametrize(
    "names", [("ann", "Ann"), ("7", "07"), ("7", "7.0"), ("ann", "ann\u200b"), ("a", "a\0")]
)
def test_two_spellings_of_a_name_are_refused(mhla, names):
    Path("data.csv").write_text("id,a,y\n{},1,5\n{},2,5\n".format(*names), "utf-8")
    assert f"is {names[1]!r}, and on line 2 {names[0]!r}" in mhla(*FIT)


@pytest.mark.parametrize("text", ["id,a,y\ns,1.204,{}", "id;a;y\ns;1.2040;{}", "id;a;y;b\ns;1.204;{};0.5"])
def test_a_point_that_is_clearly_decimal_is_read(mhla, text):
    Path("data.csv").write_text(text.format(1))
    mhla(*FIT, "--column", "a", "--out", "model.npz")
    assert_allclose(MHLA.load("model.npz").predict([np.array([[1.204]])]).item(), 1)


@pytest.mark.parametrize("command", ["fit", "certify"])
def test_too_many_columns_are_refused_from_the_header(mhla, command):
    write([*[range(31)] * 60, ['"never closed']], ",".join(f"c{index}" for index in range(30)) + ",y")
    assert re.search("width 30 .* fewer columns", mhla(command, *FIT[1:4], "--window", "8"))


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
        ("id;a;y\ns;987;3\ns;1.204;3", "line 3: 'a' is '1.204', in a table with semicolons"),
        ("id\ta\ty\ns\t1\t987\ns\t1\t12.500", "'y' is '12.500', beside whole numbers"),
        ("id,a,y\nNA,1,3", "line 2: 'id' is 'NA', which may mean that it is missing"),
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


def test_a_long_table_takes_a_few_times_its_size_in_memory(mhla, rng, rows):
    write(rows)
    mhla(*FIT)  # loads the libraries
    np.savetxt("data.csv", rng.standard_normal((30_000, 4)), "%.6f", ",", header="a,b,c,y", comments="")
    tracemalloc.start()
    mhla(*FIT[:4], "--window", "16")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 12 * Path("data.csv").stat().st_size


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

"""No name can start a line of its own, or send a terminal a command."""

import shutil

from tests.convert.teachers import save_transformers, write_pictures
from tests.training.commands import TINY, lisa, refusal, run_lisa
from tests.training.folders import write_classes

FAKE, SPELLED = "a\nfake: 99%\x1b[31m\u202e\x9b", r"a\nfake: 99%\x1b[31m\u202e\x9b"


def assert_is_text(*printed):
    for text in printed:
        assert SPELLED in text and all(line.isprintable() for line in text.split("\n"))
        assert "\nfake" not in text


def test_results_messages_and_errors_spell_names_out(tmp_path):
    data, run = write_classes(tmp_path / "data", 4, [FAKE, "red"]), tmp_path / FAKE
    assert_is_text(*lisa("train", data, *TINY, "--epochs=1", "--output", run)[1:])
    assert_is_text(lisa("eval", run, data, "--include-trained").out)
    predicted = lisa("predict", run, data).out
    assert_is_text(predicted)
    assert len(predicted.splitlines()) == 8

    picture = shutil.copy(data / "red/0.png", tmp_path / f"{FAKE}.png")
    assert_is_text(lisa("show", run, picture, "--output", run / "seen.png").out)
    assert_is_text(*lisa("features", run, picture, "--output", run / "features")[1:])

    (data / FAKE / "empty.png").touch()
    assert_is_text(run_lisa("predict", run, data).err)
    assert_is_text(refusal("train", data, *TINY, "--output", tmp_path / "other"))
    assert_is_text(refusal("info", run / "absent"))


def test_so_do_the_commands_that_take_a_teacher(tmp_path):
    save_transformers(teacher := tmp_path / "teacher")
    student, pictures = tmp_path / FAKE / "student", write_pictures(tmp_path / FAKE / "pictures", 1)
    assert_is_text(lisa("linearize", teacher, "--attention=landmark", "--minutes=0", "--output", student).out)
    assert_is_text(lisa("compare", teacher, "landmark", pictures, "--img-size=16").out)


def test_ordinary_names_in_any_script_are_printed_as_they_are(tmp_path):
    names = ["می\u200cخواهم", "10.15\u202fAM", "猫\u3000犬"]
    data = write_classes(tmp_path / "data", 2, names)
    lisa("train", data, *TINY, "--epochs=1", "--output", tmp_path / "run")
    assert all(name in lisa("eval", tmp_path / "run", data).out for name in names)

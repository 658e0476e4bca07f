import io

import pytest
from PIL import Image

from tests.convert.teachers import save_transformers, write_pictures
from tests.training.commands import lisa


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    save_transformers(folder)
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("photos"), 60)


@pytest.fixture(scope="session")
def converted(teacher, photos, tmp_path_factory):
    """A finished conversion and what it printed. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("converted")
    options = ["--minutes=0.02", "--batch-size=8", "--val-share=0.2", "--device=cpu", "--output", folder]
    return folder, lisa("linearize", teacher, photos, *options)


@pytest.fixture
def blank_drawing(monkeypatch):
    """For a test of something else. Matplotlib would take most of a tiny conversion's time."""
    Image.new("RGB", (20, 20)).save(content := io.BytesIO(), "PNG")
    monkeypatch.setattr("lisa_models.convert.conversion.drawn", lambda panels: content.getvalue())


@pytest.fixture(scope="session", autouse=True)
def brief_timing():
    """The real ladder ends at 4,096 tokens, which costs seconds in every conversion."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lisa_models.compare.comparison.TIMED_PATCHES_PER_SIDE", (4, 8))
        patch.setattr("lisa_models.convert.fitting.MAX_TIMED_CALLS", 1)
        yield

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.sharing.stand_in import Hub, point_at
from tests.training.commands import TINY, lisa
from tests.training.folders import write_splits


@pytest.fixture(scope="session")
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def client(hub, tmp_path_factory):
    """Calls a function in the one process that may use Hub names, since it knows only the stand-in."""
    settings = (hub.endpoint, str(tmp_path_factory.mktemp("cache")))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), point_at, settings) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def picture(data):
    return data / "val/red/0.png"


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """A finished `lisa train`. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("run")
    lisa("train", data, *TINY, "--output", folder)
    return folder


@pytest.fixture(scope="session")
def converted(data, tmp_path_factory):
    """A fitted student, beside the folder of its teacher, whose licence is unknown."""
    from tests.convert.teachers import save_transformers, write_pictures

    folder = tmp_path_factory.mktemp("secret-client")
    save_transformers(folder / "dino")
    pictures = write_pictures(folder / "pictures", 24)
    options = ["--minutes=0.005", "--no-report", "--device=cpu", "--output", folder / "student"]
    lisa("linearize", folder / "dino", pictures, *options)
    return folder / "student"

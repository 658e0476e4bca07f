import pytest

from tests.convert.teachers import save_transformers


@pytest.fixture(scope="session")
def saved_dino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino")
    return folder, save_transformers(folder, "Dinov2Model")


@pytest.fixture
def dino(saved_dino):
    """The folder of a DINOv2 with patches of 4 pixels."""
    return saved_dino[0]


@pytest.fixture
def original(saved_dino):
    """That model, as transformers runs it."""
    return saved_dino[1]

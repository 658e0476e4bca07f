import pytest

from tests.training.commands import TINY, lisa
from tests.training.folders import write_splits


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="session")
def trained(colours, tmp_path_factory):
    """A finished run of `TINY` on `colours`. Tests leave it as it is."""
    run = tmp_path_factory.mktemp("trained")
    lisa("train", colours, *TINY, "--output", run)
    return run

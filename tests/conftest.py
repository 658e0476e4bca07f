import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class SeededSharedFixtures:
    """They are built before `seeded`, and would draw from what the worker's last test left."""

    def pytest_fixture_setup(self, fixturedef):
        if fixturedef.scope != "function":
            torch.manual_seed(0)


def pytest_configure(config):
    config.pluginmanager.register(SeededSharedFixtures())  # this file's own hooks miss session fixtures


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds imagenette-160, coco-mini, camvid and ade20k-sample."""
    if "LISA_TEST_DATA" not in os.environ:
        pytest.skip("LISA_TEST_DATA does not name a folder of real datasets")
    return Path(os.environ["LISA_TEST_DATA"]).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")

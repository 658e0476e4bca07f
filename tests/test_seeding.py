"""A test must not depend on which tests its worker ran before it."""

import pytest
import torch


@pytest.fixture(scope="module")
def module_seed():
    return torch.initial_seed()


@pytest.fixture(scope="session")
def session_seed():
    return torch.initial_seed()


@pytest.mark.parametrize("name", ["module_seed", "session_seed"])
def test_a_shared_fixture_is_seeded(name, request):
    torch.manual_seed(1)
    assert request.getfixturevalue(name) == 0

import pytest

from tests.swap import tiny


@pytest.fixture(params=["timm", "transformers"])
def build(request):
    return tiny.from_timm if request.param == "timm" else tiny.from_transformers


@pytest.fixture
def model(build):
    return build()

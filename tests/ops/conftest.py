import pytest
import torch

from lisa_models.ops.native import library


@pytest.fixture
def bf16_products(monkeypatch):
    """Builds below AVX-512 imitate them, so most processors can check what surrounds the two instructions."""
    if library.INSTRUCTION_SET == "avx512" and not torch.cpu.get_capabilities()["avx512_bf16"]:
        pytest.skip("this processor has AVX-512 without bf16")
    monkeypatch.setattr(library, "HAS_BF16_PRODUCTS", True)

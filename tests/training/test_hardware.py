import pytest
import torch

from lisa_models.errors import InputError
from lisa_models.runtime.hardware import Precision, choose_hardware, join_processes


def test_mps_is_taken_by_name_where_torch_offers_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="no device 'mps'"):
        choose_hardware("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    hardware = choose_hardware("mps")
    assert (hardware.device.type, hardware.describe()) == ("mps", "Apple GPU, fp32")
    assert choose_hardware("auto").device.type != "mps"
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="without torchrun"), join_processes("mps", Precision.auto, 0):
        pass

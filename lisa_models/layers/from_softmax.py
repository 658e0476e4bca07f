"""What the layers' `start_from_softmax` methods share. By then, `qkv` and `proj` hold softmax's weights."""

import torch
from torch import nn

from lisa_models.layers.hops import HopMixer


def silence_convolutions(layer: nn.Module) -> None:
    for module in layer.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            for parameter in module.parameters():
                nn.init.zeros_(parameter)


@torch.no_grad()
def favour_one_hop(layer: HopMixer) -> None:
    if layer.gate is not None and layer.gate.fc2.bias is not None:
        layer.gate.fc2.bias[1] = 2.0

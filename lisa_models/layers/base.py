"""What all our attentions share. One from outside the package need not derive from it."""

from typing import Any

from torch import nn

from lisa_models.layers.options import whole_number


class AttentionLayer(nn.Module):
    """Holds the layout of the tokens, and the resolved `options` that a saved folder records."""

    def __init__(self, dim: int, num_heads: int, num_prefix_tokens: int) -> None:
        super().__init__()
        self.dim = whole_number("dim", dim, 0, minimum=1)
        self.num_heads = whole_number("num_heads", num_heads, 0, minimum=1)
        if dim % num_heads:
            raise ValueError(f"num_heads must divide dim={dim}, got {num_heads}")
        self.num_prefix_tokens = whole_number("num_prefix_tokens", num_prefix_tokens, 0, minimum=0)
        self.options: dict[str, Any] = {}

    def reset_parameters(self) -> None:
        """Zero the layer's own tensors. Its children reset theirs."""
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)

    def start_from_softmax(self) -> None:
        """Silence the convolutions, since softmax had none."""
        for module in self.modules():
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                for parameter in module.parameters():
                    nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        shown = {"num_heads": self.num_heads, **self.options}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

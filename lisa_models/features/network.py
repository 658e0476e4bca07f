"""A ViT of any library, or one of our pyramids, as a function from pixels to maps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from lisa_models.convert.encoder import Encoder
from lisa_models.errors import InputError
from lisa_models.models.backbone import Backbone
from lisa_models.models.blocks import to_tokens
from lisa_models.swap.towers import as_tower


class Network:
    """Its layers are a ViT's blocks or a pyramid's stages, and each has a stride in pixels."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, model = encoder, encoder.model
        if isinstance(model, Backbone):
            self._layers, self._prefix = list(model.levels()), model.num_prefix_tokens
            self.strides = model.reductions
        elif tower := next(filter(None, map(as_tower, model.modules())), None):
            self._layers, self._prefix = list(tower.blocks), tower.num_prefix_tokens
            self.strides = [encoder.patch_size] * len(self._layers)
        else:
            raise InputError(
                f"the order of a {type(model).__name__}'s tokens is unknown. Choose a plain ViT."
            )

    @property
    def patch_size(self) -> int:
        """For counting work."""
        return self.encoder.patch_size

    def __call__(
        self, pixels: Tensor, layers: Sequence[int], after_layer: Callable[[], None]
    ) -> tuple[dict[int, Tensor], Tensor]:
        """Each of `layers` as `(rows, columns, C)`, and the pooled vector, in fp32 on the CPU.

        `pixels` is `(channels, H, W)`, with sides that the last stride divides.
        """
        maps: dict[int, Tensor] = {}
        last = len(self._layers) - 1

        def grid(layer: int) -> tuple[int, int]:
            return pixels.shape[1] // self.strides[layer], pixels.shape[2] // self.strides[layer]

        def watch(layer: int, module: Any, inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if output.ndim == 3 and output.shape[1] != self._prefix + grid(layer)[0] * grid(layer)[1]:
                raise InputError(
                    f"the model's tokens are not one for each square of {self.strides[layer]} pixels, "
                    "so they make no map. Choose a ViT with square patches."
                )
            if layer in layers and layer != last:
                patches = output[:, self._prefix :] if output.ndim == 3 else to_tokens(output)
                maps[layer] = patches[0].float().cpu().unflatten(0, grid(layer))
            after_layer()

        with ExitStack() as hooks:
            for layer, module in enumerate(self._layers):
                hooks.enter_context(module.register_forward_hook(partial(watch, layer)))
            features = self.encoder(pixels[None].to(self.encoder.device))
        if last in layers:
            maps[last] = features.patches[0].cpu().unflatten(0, grid(last))
        return maps, features.summary[0].cpu().clone()  # a class token is a view of all the tokens

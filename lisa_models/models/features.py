"""What `features_only=True` returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from timm.models._features import FeatureGetterNet
from torch import Tensor

from lisa_models.models.backbone import Backbone
from lisa_models.models.checkpoint import load_weights


class FeatureNet(FeatureGetterNet):
    """timm's getter, which keeps the pruned model as `model`, with the methods that training needs."""

    if TYPE_CHECKING:  # TorchScript cannot read these
        model: Backbone
        out_indices: tuple[int, ...]

    def __init__(self, model: Backbone, **options: Any) -> None:
        super().__init__(model, **options)
        self.layout = self.output_fmt.value
        self.return_layers = {
            name: str(i) for name, i in zip(self.feature_info.module_name(), self.out_indices, strict=True)
        }
        self.level_names = [str(level["module"]) for level in model.feature_info]

    def forward(self, x: Tensor) -> list[Tensor]:
        # transformers asks for other levels by overwriting `return_layers`.
        take = [self.level_names.index(name) for name in self.return_layers]
        return self.model.feature_maps(x, take, self.norm, self.layout)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Also takes a classifier's weights, which is what `checkpoint_path=` brings here."""
        if state_dict and not any(key.startswith("model.") for key in state_dict):
            load_weights(self.model, state_dict)
            state_dict = self.state_dict()
        return super().load_state_dict(state_dict, strict, assign)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"model.{name}" for name in self.model.no_weight_decay()}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return self.model.group_matcher(coarse, prefix=r"model\.")

"""The host networks. Importing this package registers them with timm."""

from lisa_models.models import lisa_biformer, lisa_deit, lisa_pvt, lisa_swin  # noqa: F401

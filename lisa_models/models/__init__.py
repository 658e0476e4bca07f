"""The host networks. Importing this package registers them with timm."""

from lisa_models.models import lisa_deit, lisa_pvt  # noqa: F401

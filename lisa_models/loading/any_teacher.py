"""A ViT as its own library runs it, for comparing with itself under landmark attention."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn

from lisa_models.errors import InputError
from lisa_models.loading.encoder import Encoder, encoder_of
from lisa_models.loading.teacher import load_teacher, locate
from lisa_models.models.folder import load_model_folder, preprocessing_of
from lisa_models.storage.folder_config import is_ours, read_model_config
from lisa_models.storage.repository import CONFIG_FILE, Repository, one_line
from lisa_models.storage.transformers_format import preprocessing_from, read_processor
from lisa_models.swap.linearize import linearize

Preprocessing = dict[str, Any]
_PLAIN_VIT = "Choose a ViT that attends over one grid of patches, such as facebook/dinov2-small."


def open_any_teacher(name: str, say: Callable[[str], None], **options: Any) -> tuple[Encoder, Preprocessing]:
    """`options` go to the constructor of one of timm's own models."""
    source, is_timms = locate(name)
    try:
        if is_timms or isinstance(source, str):
            return _from_timm(name, source, say, options)
        return _from_transformers(source, say)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # both libraries pass on whatever a download or a file's parser raised
        raise InputError(
            f"cannot open {name} ({one_line(error)}). "
            "Check the name and your connection, or name a folder that holds the whole model."
        ) from None


def with_landmarks(teacher: Encoder, blocks: list[int] | None, options: dict[str, Any]) -> Encoder:
    """The student shares its teacher's weights, so it takes no more memory."""
    twin = copy.deepcopy(teacher.model, {id(tensor): tensor for tensor in teacher.model.parameters()})
    try:
        return teacher.around(linearize(twin, "landmark", blocks=blocks, **options))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None


def _from_timm(
    name: str, source: str | Repository, say: Callable[[str], None], options: dict[str, Any]
) -> tuple[Encoder, Preprocessing]:
    """`source` is a registered name, or holds a model in timm's format."""
    config: Any = {"architecture": source} if isinstance(source, str) else read_model_config(source)
    if is_ours(config):
        teacher = load_teacher(name, say)
        return encoder_of(teacher.model, teacher.multi_label), teacher.preprocessing
    try:
        with torch.device("meta"):  # so that a refusal comes before the download
            outline = timm.create_model(config["architecture"], **config.get("model_args", {}) | options)
    except TypeError as error:
        raise InputError(f"{name} cannot be built with these options: {error}") from None
    linearize(outline)
    any_size: Any = {"dynamic_img_size": True} if hasattr(outline, "dynamic_img_size") else {}
    model: Any
    if isinstance(source, str):
        model = timm.create_model(source, pretrained=True, **any_size | options).eval()
    else:
        model = load_model_folder(source, **any_size | options)
    patch, settings = model.feature_info[-1]["reduction"], model.pretrained_cfg
    return Encoder(model, patch, settings.get("multi_label", False)), preprocessing_of(model, settings)


def _from_transformers(repository: Repository, say: Callable[[str], None]) -> tuple[Encoder, Preprocessing]:
    location = str(repository.location)
    try:
        import transformers
    except ImportError:
        raise InputError(f"{location} runs in transformers. Install it: pip install transformers") from None
    settings = repository.read_json(CONFIG_FILE)
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of the type {settings.get('model_type')!r}, and a model's own code "
            f"is never run. Upgrade transformers, or choose another teacher."
        )
    path, _, revision = (location, "", "") if repository.is_folder else location.partition("@")
    source = {"revision": revision or "main", "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(path, **source)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0
    kind: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model, loading = kind.from_pretrained(
        path, config=config, dtype=torch.float32, output_loading_info=True, **source
    )
    place, tower = _vision_tower(model)
    if "ForImageClassification" not in type(model).__name__:
        model = tower
        tower.config.reshape_hidden_states = False  # a dense head's backbone would drop its class token
    # transformers fills these at random. Neither a dense pooler nor a mask token is read here.
    needed = place if model is tower else ""
    unread = ("pooler.", "mask_token")
    for key in sorted(loading["missing_keys"]):
        if key.startswith(needed) and not any(part in key for part in unread):
            raise InputError(f"the weights of {location} lack {key}. Restore them, or download them again.")
    processor = read_processor(repository)
    preprocessing = preprocessing_from({"vision_config": tower.config.to_dict()}, processor)
    if not processor:
        mean, std = ([round(value, 3) for value in preprocessing[key]] for key in ("mean", "std"))
        say(
            f"{location} has no preprocessor_config.json, so mean {mean} and std {std} are assumed. "
            "If they are wrong, save its image processor beside it."
        )
    multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    patch = timm.layers.to_2tuple(tower.config.patch_size)[0]
    return _TransformersEncoder(model.eval(), patch, multi_label), preprocessing


class _TransformersEncoder(Encoder):
    """A vision tower, or a classifier that holds one."""

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        tower = _vision_tower(self.model)[1]
        count = (images.shape[2] // self.patch_size) * (images.shape[3] // self.patch_size)
        in_order = torch.arange(count, dtype=torch.float32, device=images.device).expand(len(images), -1)
        offered = {"interpolate_pos_encoding": True, "noise": in_order}  # MAE shuffles its patches by `noise`
        taken = inspect.signature(tower.forward).parameters
        caught: list[Any] = []
        with tower.register_forward_hook(lambda module, inputs, output: caught.append(output)):
            answer = self.model(images, **{name: offered[name] for name in offered if name in taken})
        output = caught[0]
        tokens = output["last_hidden_state"] if "last_hidden_state" in output else output.feature_maps[-1]
        # A dense pooler is a head, and is random in a model that was saved without one.
        if "pooler_output" in output and getattr(tower, "pooler", None) is None:
            summary = output.pooler_output
        else:
            summary = tokens[:, 0] if tokens.shape[1] > count else tokens.mean(1)
        return summary, tokens[:, -count:], answer.get("logits")


def _vision_tower(model: nn.Module) -> tuple[str, Any]:
    """The innermost model that goes from pixels to tokens, and its name."""
    towers = [
        (name, module)
        for name, module in model.named_modules()
        if hasattr(module, "embeddings")
        and hasattr(getattr(module, "config", None), "patch_size")
        and "pixel_values" in inspect.signature(module.forward).parameters
    ]
    if not towers:
        raise InputError(f"a {type(model).__name__} holds no ViT. {_PLAIN_VIT}")
    return towers[-1]

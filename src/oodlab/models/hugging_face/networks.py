"""Describes and rebuilds a transformers classifier from plain settings, which cannot name code or files."""

from collections.abc import Mapping
from dataclasses import fields
from importlib.util import find_spec
from typing import Any

from torch import nn

from oodlab.errors import OodlabError

UNSUPPORTED_MODEL_TYPES = {  # their configs name other models, which transformers would import or download
    "timm_wrapper": "is a timm model. Use model=timm, with 'model.name=hf-hub:OWNER/REPO' or 'local-dir:DIRECTORY'",
    "shieldgemma2": "takes a text prompt besides the image",
}


def import_transformers() -> Any:
    if find_spec("transformers") is None:
        raise OodlabError("This model requires the transformers library. Run `pip install 'transformers>=5.27,<6'`.")
    import transformers

    return transformers


def list_classifier_names() -> dict[str, tuple[str, ...]]:
    """Return the names of the supported classes for each `model_type`. The first is the library's default."""
    names_by_type = import_transformers().models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return {
        model_type: (names,) if isinstance(names, str) else names
        for model_type, names in names_by_type.items()
        if model_type not in UNSUPPORTED_MODEL_TYPES
    }


def get_classifier_class(name: str) -> Any:
    if not any(name in names for names in list_classifier_names().values()):
        raise ValueError(f"transformers has no supported image classifier '{name}'")
    return getattr(import_transformers(), name)


def select_settings(config_class: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the hyperparameters that `config_class` declares itself.

    This drops the keys that every config accepts, such as `auto_map` and `attn_implementation`, which can name code on
    the hub.
    """
    common_keys = {field.name for field in fields(import_transformers().PreTrainedConfig)}
    keys = {field.name for field in fields(config_class) if not field.name.startswith("_")} - common_keys
    sub_configs = config_class.sub_configs_defaults
    return {
        key: select_settings(sub_configs[key].config_class, value) if key in sub_configs and value else value
        for key, value in values.items()
        if key in keys
    }


def build_transformers_network(class_count: int, shape: Any, name: str, config: Mapping[str, Any]) -> nn.Module:
    """Return an untrained network. `name` and `config` may come from a file."""
    model_class = get_classifier_class(name)
    settings = select_settings(model_class.config_class, config)
    try:
        return model_class(model_class.config_class(**settings, num_labels=class_count))
    except Exception as error:  # huggingface_hub's validation errors have no built-in base class
        raise ValueError(" ".join(str(error).split())) from error

"""Loads a transformers classifier from the hub or a directory, with its processor and labels."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oodlab.data.class_names import format_name_list
from oodlab.errors import OodlabError, summarize_error
from oodlab.models.architectures import Architecture
from oodlab.models.hugging_face.networks import (
    UNSUPPORTED_MODEL_TYPES,
    get_classifier_class,
    import_transformers,
    list_classifier_names,
    select_settings,
)
from oodlab.models.hugging_face.processors import infer_preprocessing
from oodlab.models.library_models import LibraryModel, find_cached_file

log = logging.getLogger(__name__)

HEAD_KEY_PATTERN = re.compile(r"(^|\.)(\w*classifier\w*|\w*head|pooler)\.")
WEIGHTS_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # the second is read with `weights_only`
CUSTOM_MODEL_ADVICE = "To evaluate it as a custom module, give size, mean, std and classes."


def load_transformers_model(
    name: str, download: bool, will_train: bool, options: dict[str, Any], needs_processor: bool
) -> LibraryModel:
    """Load "OWNER/REPO", "OWNER/REPO@REVISION" or a directory. The head keeps the checkpoint's width.

    Args:
        download: Load the weights. Otherwise the network is untrained.
        will_train: The head will be replaced, so the checkpoint needs none.
        options: Replace values of config.json.
        needs_processor: Otherwise one that is absent or cannot be reproduced is logged, and omitted from `inputs`.
    """
    import_transformers()
    with _translate_errors(name):
        directory = _resolve_directory(name, download)
        values = json.loads((directory / "config.json").read_bytes())
        model_class = _select_classifier_class(name, values)
        config_class = model_class.config_class
        if unknown_keys := options.keys() - select_settings(config_class, options).keys():
            raise OodlabError(f"model.options.{min(unknown_keys)} is not a setting of {config_class.__name__}.")
        full_config = config_class.from_dict(values | options)
        settings = select_settings(config_class, full_config.to_dict())
        config = config_class(**settings, num_labels=full_config.num_labels)
        inputs = {"channels": _get_channel_count(config)}
        try:
            inputs |= infer_preprocessing(_load_processor(directory, config), inputs["channels"])
        except OodlabError as reason:
            if needs_processor:
                raise OodlabError(f"{reason} To resize without it, set model.size, model.mean and model.std.") from None
            log.info(f"{reason} model.size, model.mean and model.std are used instead.")
        if not will_train:
            _require_single_label(name, full_config)
        network = _load_weights(name, model_class, config, directory, will_train) if download else model_class(config)
    return LibraryModel(network, describe_network(network), inputs, _get_labels(full_config))


def is_transformers_model(model: nn.Module) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in type(model).__mro__)


def read_model_object(model: Any, processor: Any) -> tuple[dict[str, Any], list[str] | None]:
    """Return the `inputs` and `classes` of a `LibraryModel`. By default `processor` is that of `model.name_or_path`."""
    _require_single_label(type(model).__name__, model.config)
    if processor is None:
        if not model.name_or_path:
            raise OodlabError(f"The model was not loaded by name, so pass its processor=. {CUSTOM_MODEL_ADVICE}")
        with _translate_errors(f"the processor of {model.name_or_path}"):
            processor = _load_processor(_resolve_directory(model.name_or_path, needs_weights=False), model.config)
    inputs = infer_preprocessing(getattr(processor, "image_processor", processor), _get_channel_count(model.config))
    return inputs, _get_labels(model.config)


def describe_network(network: Any) -> Architecture:
    settings = select_settings(type(network.config), network.config.to_dict())
    return Architecture("transformers", {"name": type(network).__name__, "config": settings})


def require_rebuildable(network: Any, shape: tuple[int, int, int]) -> None:
    """Raise unless a saved guard, which rebuilds `network` from its config, would compute the same logits."""
    pixels = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            expected = network.eval()(pixels)[0]
            rebuilt = describe_network(network).build_network(expected.shape[1], shape).eval()
            rebuilt.load_state_dict(network.state_dict())
            torch.testing.assert_close(rebuilt(pixels)[0], expected, atol=1e-3, rtol=1e-3)
    except (OodlabError, RuntimeError, ValueError, AssertionError) as error:
        raise OodlabError(
            f"{type(network).__name__} differs from what transformers builds from its config, or does not take images "
            f"of shape {shape}. {CUSTOM_MODEL_ADVICE}"
        ) from error


def _get_channel_count(config: Any) -> int:
    return getattr(config, "num_channels", 3)


def _get_labels(config: Any) -> list[str] | None:
    """Return None for one logit, whose single label does not name both classes."""
    return [str(label) for _, label in sorted(config.id2label.items())] if config.num_labels > 1 else None


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OodlabError:
        raise
    except Exception as error:  # transformers, huggingface_hub and its HTTP client have no common exception class
        raise OodlabError(f"Cannot load {name}: {summarize_error(error)}") from error


def _resolve_directory(name: str, needs_weights: bool) -> Path:
    """A repository that is complete in the hub's cache is used without a request. Only data files are downloaded."""
    from huggingface_hub import snapshot_download

    def has_weights(directory: Path) -> bool:
        """The weights are one file, or the shards that an index lists."""
        indices = [json.loads(path.read_bytes())["weight_map"] for path in directory.glob("*.index.json")]
        file_sets = [*(index.values() for index in indices), ["model.safetensors"], ["pytorch_model.bin"]]
        return any(all((directory / file).exists() for file in files) for files in file_sets)

    if (directory := Path(name).expanduser()).is_dir():
        return directory
    if directory.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", name):
        raise OodlabError(f"model.name={name} is neither a model's directory nor a hub name such as OWNER/REPO.")
    repository, _, revision = name.partition("@")
    cached_files = [find_cached_file(name, file) for file in ("config.json", "preprocessor_config.json")]
    if cached_files[0] and cached_files[1] and (not needs_weights or has_weights(cached_files[0].parent)):
        return cached_files[0].parent
    for pattern in ("*.json", *(WEIGHTS_PATTERNS if needs_weights else ())):
        directory = Path(snapshot_download(repository, revision=revision or None, allow_patterns=pattern))
        if has_weights(directory):
            break
    return directory


def _select_classifier_class(name: str, values: dict[str, Any]) -> Any:
    model_type = values.get("model_type") or ("timm_wrapper" if "pretrained_cfg" in values else None)
    if model_type in UNSUPPORTED_MODEL_TYPES:
        raise OodlabError(f"{name} {UNSUPPORTED_MODEL_TYPES[model_type]}.")
    if values.get("quantization_config"):
        raise OodlabError(f"{name} is quantized, and oodlab scores in floating point. Use the original model.")
    names = list_classifier_names().get(str(model_type))
    if not names or "AutoModelForImageClassification" in values.get("auto_map", {}):
        if "auto_map" in values:
            raise OodlabError(f"{name} needs code from its repository, which oodlab never runs. See model=custom.")
        raise OodlabError(f"transformers has no image classifier for {name}, whose model_type is '{model_type}'.")
    return get_classifier_class(next((each for each in values.get("architectures") or () if each in names), names[0]))


def _require_single_label(name: str, config: Any) -> None:
    if config.problem_type in ("multi_label_classification", "regression") and config.num_labels > 1:
        raise OodlabError(
            f"{name} has problem_type={config.problem_type}, and the detectors assume one class per image. "
            "`oodlab train` can fit a new head to it."
        )


def _load_processor(directory: Path, config: Any) -> Any:
    if not any(directory.glob("*processor_config.json")):
        raise OodlabError(f"{directory} has no preprocessor_config.json.")
    return import_transformers().AutoImageProcessor.from_pretrained(directory, config=config, trust_remote_code=False)


def _load_weights(name: str, model_class: Any, config: Any, directory: Path, will_train: bool) -> nn.Module:
    # By default, transformers may replace layers with kernels that it downloads from the hub.
    network, report = model_class.from_pretrained(
        directory, config=config, dtype=torch.float32, use_kernels=False, weights_only=True, output_loading_info=True
    )
    missing_keys = sorted(report["missing_keys"])
    if backbone_keys := [key for key in missing_keys if not HEAD_KEY_PATTERN.search(key)]:
        raise OodlabError(f"The weights of {name} lack {format_name_list(backbone_keys, 2)} of {model_class.__name__}.")
    if missing_keys and not will_train:
        raise OodlabError(f"{name} has no classification head to evaluate. `oodlab train` fits one to your classes.")
    return network.train()

"""Networks from timm and torchvision, with the preprocessing and classes that their weights came with."""

import hashlib
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

from torch import nn

from oodlab.data.preprocessing import Preprocessing, compute_crop_fraction
from oodlab.errors import OodlabError, summarize_error
from oodlab.models.architectures import Architecture
from oodlab.models.checkpoint_state_dict import select_state
from oodlab.models.weights import load_partial_state

SAFETENSORS_FILENAMES = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


class LibraryModel(NamedTuple):
    """A network with the metadata of its weights.

    Attributes:
        architecture: Rebuilds the network without a download.
        inputs: Arguments of `Preprocessing.from_values`.
        classes: The class names of the library's weights, if it has any.
    """

    network: nn.Module
    architecture: Architecture
    inputs: dict[str, Any]
    classes: list[str] | None


def load_timm_model(name: str, download: bool, classes: int | None, size: Any, options: dict[str, Any]) -> LibraryModel:
    """`name` may also be "hf-hub:REPO" or "local-dir:DIRECTORY". `classes` sets the head's width."""
    import timm

    try:
        if ":" not in name and not timm.is_model(name):
            raise OodlabError(f"timm has no model '{name}'. See timm.list_models(pretrained=True).")
        stored_options = _resolve_timm_source(name, download)
        plain_name, config = stored_options.pop("model_name"), stored_options.pop("pretrained_cfg")
        source_options = stored_options.pop("pretrained_model_args", None)
        options = {key: value for key, value in stored_options.items() if key != "num_classes"} | options
        if config.get("fixed_input_size"):
            options = options | {"img_size": size or list(config["input_size"][1:])}
        network = timm.create_model(
            plain_name,
            download,
            pretrained_cfg=config,
            num_classes=classes,
            pretrained_model_args=source_options,
            **options,
        )
    except OodlabError:
        raise
    except Exception as error:  # huggingface_hub and its HTTP client have no common exception class
        advice = "Without access to the hub, pass the weights as weights=FILE."
        raise OodlabError(f"Cannot load timm's {name}: {summarize_error(error)}\n{advice}") from error
    data = timm.data.resolve_model_data_config(network)
    inputs = {
        "size": data["input_size"][1:],
        "mean": data["mean"],
        "std": data["std"],
        "crop_fraction": data["crop_pct"],
        "interpolation": data["interpolation"],
        "squash": data["crop_mode"] == "squash",
        "border": data["crop_mode"] == "border",
    }
    names = config.get("label_names") or (get_imagenet_classes() if config.get("num_classes") == 1000 else None)
    return LibraryModel(
        network, Architecture("timm", options | {"name": plain_name if ":" in name else name}), inputs, names
    )


def _resolve_timm_source(name: str, download: bool) -> dict[str, Any]:
    """Return the arguments of `timm.create_model`, with files in the hub's cache named by their local paths.

    Given a hub id, timm contacts the server even for a cached file, and offline it waits for the retries.
    """
    from timm.models import parse_model_name, resolve_model_input_args

    source, model_id = parse_model_name(name)
    config_file = find_cached_file(model_id, "config.json") if source == "hf-hub" else None
    if config_file and (not download or _find_cached_weights(model_id)):
        name = f"local-dir:{config_file.parent}"
    arguments = resolve_model_input_args(name)
    config = arguments["pretrained_cfg"]
    hub_id = None if source else config.get("hf_hub_id")
    if hub_id and (weights_file := _find_cached_weights(hub_id, config.get("hf_hub_filename"))):
        config |= {"file": str(weights_file), "custom_load": config.get("custom_load") == "hf"}
    return arguments


def _find_cached_weights(hub_id: str, filename: str | None = None) -> Path | None:
    filename = filename or "pytorch_model.bin"
    preferred = SAFETENSORS_FILENAMES.get(filename, filename.replace(".bin", ".safetensors"))
    return find_cached_file(hub_id, preferred) or find_cached_file(hub_id, filename)


def find_cached_file(hub_id: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = hub_id.partition("@")
    path = try_to_load_from_cache(repository, filename, revision=revision or None)
    return Path(path) if isinstance(path, str) else None


def load_torchvision_model(
    name: str, download: bool, options: dict[str, Any], size: Any = None, weights_file: Path | None = None
) -> LibraryModel:
    """Build the network as torchvision does for its weights, and load the default ones if `download` is set.

    `weights_file` is not loaded here. If it is a file that torchvision published, it selects the preprocessing.
    """
    from torchvision import models

    if name not in models.list_models(models):
        raise OodlabError(f"torchvision has no classifier '{name}'. See torchvision.models.list_models().")
    published_weights = weights_file and _identify_torchvision_weights(name, weights_file)
    weights = published_weights or models.get_model_weights(name)["DEFAULT"]
    transform = weights.transforms()
    inputs = {
        "size": transform.crop_size,
        "mean": transform.mean,
        "std": transform.std,
        "crop_fraction": compute_crop_fraction(transform.crop_size[0], transform.resize_size[0]),
        "interpolation": transform.interpolation.value,
    }
    shape = Preprocessing.from_values(size or transform.crop_size, transform.mean, transform.std).shape
    if name in ("googlenet", "inception_v3"):
        if weights_file and not published_weights and "transform_input" not in options:
            raise OodlabError(
                f"{weights_file} does not record {name}'s transform_input. Add +model.options.transform_input=true "
                "if training started from torchvision's pretrained weights, and =false if it did not."
            )
        has_auxiliary_head = name == "inception_v3" and min(shape[1:]) >= 299  # it fails on smaller images
        options = {"transform_input": True, "init_weights": False, "aux_logits": has_auxiliary_head} | options
    architecture = Architecture("torchvision", options | {"name": name})
    network = architecture.build_network(len(weights.meta["categories"]), shape)
    if download:
        try:
            content = weights.get_state_dict(check_hash=True, weights_only=True)
        except (OSError, RuntimeError, UnpicklingError) as error:
            advice = f"Offline, pass {weights.url} as weights=FILE."
            raise OodlabError(f"Cannot download torchvision's {name}: {summarize_error(error)}\n{advice}") from error
        load_partial_state(network, select_state(content, network, weights.url), weights.url)
    return LibraryModel(network, architecture, inputs, get_imagenet_classes())


def _identify_torchvision_weights(name: str, path: Path) -> Any:
    """Return the weights enum member whose file is `path`, if any. Its URL ends with a prefix of the file's SHA-256."""
    from torchvision.models import get_model_weights

    if not path.is_file():
        raise OodlabError(f"There is no weights file at {path}.")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return next((weights for weights in get_model_weights(name) if f"-{digest[:8]}" in weights.url), None)


def get_imagenet_classes(as_wordnet_ids: bool = False) -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    return [
        wnid if as_wordnet_ids else info.label_name_to_description(wnid).split(",")[0] for wnid in info.label_names()
    ]

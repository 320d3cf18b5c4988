"""Saves a classifier and its detectors as JSON and safetensors, so that loading runs no code from the files."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load, save
from torch import Tensor, nn

from oodlab.data.preprocessing import Preprocessing
from oodlab.data.training_record import RECORD_KEY, TrainingRecord
from oodlab.detectors import BUILT_IN, Detector, FittedDetector
from oodlab.errors import OodlabError, summarize_error
from oodlab.files import require_format, write_bytes, write_json
from oodlab.imports import import_object
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier, use_eval_mode
from oodlab.models.code_digest import compute_code_digest
from oodlab.models.readout import Readout
from oodlab.models.unwrapping import unwrap_network
from oodlab.models.weights import LINEAR_PROBE_KEY, load_state_strictly
from oodlab.scoring.key_migration import migrate_state_keys, remove_unstored_components
from oodlab.scoring.rare_classes import OFFSET_NAME, RareClassOffsets

FORMAT = 2
DESCRIPTION_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
BUILT_IN_KINDS = BUILT_IN | {OFFSET_NAME: RareClassOffsets}


class SavedModel(NamedTuple):
    classifier: Classifier
    detectors: dict[str, Detector]
    description: dict[str, Any]


def save_model(directory: Path, classifier: Classifier, detectors: Mapping[str, Detector], **extra_fields: Any) -> None:
    state = _combine_modules(classifier, detectors).state_dict() | classifier.training_record.to_state()
    metadata = {LINEAR_PROBE_KEY: "true"} if classifier.readout.replaces_head else None
    weights = save({name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}, metadata)
    write_bytes(directory / WEIGHTS_FILE, weights)
    description = {
        "format": FORMAT,
        "architecture": asdict(classifier.architecture),
        "head": classifier.head_name,
        "features": classifier.readout.features,
        "readout": asdict(classifier.readout),
        "preprocessing": asdict(classifier.preprocessing),
        "classes": classifier.classes,
        "detectors": {
            name: {"kind": _get_detector_kind(detector), "settings": detector.settings}
            for name, detector in detectors.items()
        },
        "code_digests": _compute_code_digests(classifier, detectors),
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }
    write_json(directory / DESCRIPTION_FILE, description | extra_fields)


def load_model(directory: Path, network: nn.Module | None = None, trust_code: bool = False) -> SavedModel:
    try:
        description = json.loads((directory / DESCRIPTION_FILE).read_bytes())
        require_format(description["format"], FORMAT, directory)
        weights = (directory / WEIGHTS_FILE).read_bytes()
        if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
            raise OodlabError(f"{directory / WEIGHTS_FILE} is damaged, or belongs to another model.")
        state = load(weights)
        classifier = _build_classifier(description, state, network, trust_code)
        detectors = {
            name: _build_detector(**entry, trust_code=trust_code) for name, entry in description["detectors"].items()
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OodlabError(f"Cannot load the model in {directory}: {summarize_error(error)}") from error
    for detector in detectors.values():
        detector.attach(classifier)
    combined = _combine_modules(classifier, detectors).eval()
    classifier.training_record = TrainingRecord.from_state({RECORD_KEY: state.pop(RECORD_KEY, None)})
    state = migrate_state_keys(combined, state)
    remove_unstored_components(combined, state)
    _discard_incompatible_fits(detectors, state)
    _resize_empty_buffers(combined, state)
    load_state_strictly(combined, state, directory / WEIGHTS_FILE)
    _mark_stale_fits(classifier, detectors, description.get("code_digests", {}))
    return SavedModel(classifier.eval(), detectors, description)


def _build_classifier(
    description: dict[str, Any], state: Mapping[str, Tensor], network: nn.Module | None, trust_code: bool
) -> Classifier:
    """Return an untrained classifier whose tensors have the names and shapes of those in `state`."""
    architecture, classes = Architecture(**description["architecture"]), description["classes"]
    preprocessing = Preprocessing.from_values(**{"legacy_decoding": True} | description["preprocessing"])
    if network is None:
        network = architecture.build_network(len(classes), preprocessing.shape, trust_code)
    # Version 0.2.0 stored no readout, and kept the wrappers of torch.compile and DataParallel.
    head, features = description["head"], description["features"]
    readout = Readout(**description.get("readout", {"heads": [head] if head else [], "features": features}))
    if not any(key.startswith("network.module.") or "._orig_mod." in key for key in state):
        network = unwrap_network(network)
    classifier = Classifier(network, preprocessing, classes, architecture, head, resize_head=True, readout=readout)
    classifier.match_head_width(state, "network.")
    return classifier


def _compute_code_digests(classifier: Classifier, detectors: Mapping[str, Detector]) -> dict[str, str]:
    """Return a digest for each fit that depends on user code: a custom network, or the detector's own class."""
    fitted = {name: detector for name, detector in detectors.items() if isinstance(detector, FittedDetector)}
    network_digest = None
    if fitted and classifier.architecture.name == "custom":
        with use_eval_mode(classifier):
            network_digest = compute_code_digest(classifier.network)
    return {
        name: "stale" if detector.is_stale else compute_code_digest((network_digest, type(detector)))
        for name, detector in fitted.items()
        if network_digest or _is_user_detector(detector)
    }


def _mark_stale_fits(classifier: Classifier, detectors: Mapping[str, Any], stored_digests: Mapping[str, str]) -> None:
    """Format 1 has no digests. Its fits of built-in detectors are assumed current, and all others stale."""
    for name, digest in _compute_code_digests(classifier, detectors).items():
        detector = detectors[name]
        detector.is_stale = stored_digests[name] != digest if name in stored_digests else _is_user_detector(detector)


def _discard_incompatible_fits(detectors: Mapping[str, Detector], state: dict[str, Tensor]) -> None:
    """Keep a user's fitted detector out of `state` if an edit has added, removed or renamed one of its buffers."""
    for name, detector in detectors.items():
        if isinstance(detector, FittedDetector) and _is_user_detector(detector):
            prefix = f"detectors.{name}."
            own_state = detector.state_dict(prefix=prefix)
            stored_keys = {key for key in state if key.startswith(prefix)}
            if stored_keys != own_state.keys():
                for key in stored_keys:
                    del state[key]
                state.update(own_state)


def _is_user_detector(detector: Detector) -> bool:
    return type(detector) not in BUILT_IN_KINDS.values()


def _resize_empty_buffers(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give each unfitted buffer of `module` the shape and dtype that it has in `state`."""
    for name, buffer in list(module.named_buffers()):
        if buffer.shape == (0,) and name in state:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, state[name])


def _combine_modules(classifier: Classifier, detectors: Mapping[str, Detector]) -> nn.Module:
    return nn.ModuleDict({"network": classifier.network, "detectors": nn.ModuleDict(detectors)})


def _get_detector_kind(detector: Detector) -> str:
    detector_class = type(detector)
    import_name = f"{detector_class.__module__}:{detector_class.__qualname__}"
    return next((name for name, member in BUILT_IN_KINDS.items() if member is detector_class), import_name)


def _build_detector(kind: str, settings: dict[str, Any], trust_code: bool) -> Detector:
    if kind in BUILT_IN_KINDS:
        return BUILT_IN_KINDS[kind](**settings)
    return import_object(kind, trust_code)(**settings)

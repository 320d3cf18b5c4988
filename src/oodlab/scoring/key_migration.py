"""Maps the safetensors keys that oodlab 0.2.0 stored to the current modules."""

from collections.abc import Mapping

from torch import Tensor, nn

from oodlab.detectors import FDBD, Auto, KernelEnsemble, ReAct
from oodlab.detectors.auto.encoder import EncoderScores
from oodlab.detectors.auto.score_components import NeighborScore, Standardizer
from oodlab.detectors.gaussians import Gaussians
from oodlab.detectors.kernel_ensemble.gaussian_process import GaussianProcess

RENAMED_ATTRIBUTES: dict[type[nn.Module], dict[str, str]] = {
    Auto: {
        "centres": "component_means",
        "gains": "component_scales",
        "alarms": "penalty_weights",
        "outlier_prints": "outlier_hashes",
        "early_scaling": "early_standardizer",
        "late_scaling": "late_standardizer",
        "feature_scaling": "feature_standardizer",
        "logit_scaling": "logit_standardizer",
        "early_typicality": "early_mahalanobis",
        "late_typicality": "late_mahalanobis",
        "neighbours": "neighbors",
        "contrast": "discriminant",
        "module": "abnormality_module",
        "opinion": "encoder_scores",
    },
    EncoderScores: {"typicality": "mahalanobis", "neighbours": "neighbors"},
    FDBD: {"weight_gaps": "weight_distances"},
    Gaussians: {"centres": "centers"},
    NeighborScore: {"shares": "neighbor_weights"},
    ReAct: {"ceiling": "clip_threshold"},
    Standardizer: {"spread": "std"},
}


def migrate_state_keys(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with the keys of `module.state_dict()`. Attributes of users' own classes are not renamed."""
    return {".".join(_migrate_path(module, key.split("."))): tensor for key, tensor in state.items()}


def remove_unstored_components(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Remove the texture classifier from each `Auto` that 0.2.0 stored without one, which keeps its scores."""
    for name, submodule in list(module.named_modules()):
        if isinstance(submodule, Auto) and not any(key.startswith(f"{name}.texture_classifier.") for key in state):
            submodule.texture_classifier = None
        if isinstance(submodule, KernelEnsemble) and f"{name}.class_means" not in state:
            submodule.register_buffer("class_means", None)
        if isinstance(submodule, GaussianProcess) and f"{name}.groups" not in state:
            submodule.register_buffer("groups", None)


def _migrate_path(owner: object, path: list[str]) -> list[str]:
    if not path:
        return []
    name = path[0]
    for module_class, new_names in RENAMED_ATTRIBUTES.items():
        if isinstance(owner, module_class) and not hasattr(owner, name):
            name = new_names.get(name, name)
    return [name, *_migrate_path(getattr(owner, name, None), path[1:])]

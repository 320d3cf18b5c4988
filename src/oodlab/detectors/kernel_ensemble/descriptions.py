"""Describes the score components of `KernelEnsemble`, for the `reason` of a verdict."""

from oodlab.detectors.kernel_ensemble.gaussian_process import COMPONENT_NAMES

NORM_PENALTY_DESCRIPTION = "far outside the range of the training images"


def describe_components(stage_count: int, has_ood_examples: bool) -> list[str]:
    """Return K descriptions. The features come first, and the earlier half of the stages counts as fine texture."""
    textures = ["fine texture" if index < stage_count / 2 else "coarse texture" for index in range(stage_count)]
    subjects = ["object or shape", *textures]
    descriptions = [
        "no clearly nearest class" if name == "margin" else f"atypical {subject}"
        for subject in subjects
        for name in COMPONENT_NAMES
    ]
    return descriptions + ["resembles the OOD examples"] * (len(subjects) if has_ood_examples else 0)

"""A linear probe: logistic regression on the features of a frozen backbone."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from oodlab.data.class_names import format_name_list
from oodlab.data.image_set import ImageSet
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import install_linear_head
from oodlab.progress import track_progress
from oodlab.scoring.shared_pass import SharedPass

PENALTIES = (100.0, 10.0, 1.0, 0.1)


def prepare_linear_probe(classifier: Classifier, train: ImageSet) -> None:
    """Install the head, and raise if it cannot be fitted to `train`."""
    try:
        install_linear_head(classifier)
    except OodlabError as reason:
        raise OodlabError(f"{reason} Use model.trainable=all.") from reason
    require_all_classes(classifier.classes, train)


def require_all_classes(classes: Sequence[str], train: ImageSet) -> None:
    if missing := [classes[index] for index in np.setdiff1d(np.arange(len(classes)), np.asarray(train.labels))]:
        raise OodlabError(f"These classes have no training image: {format_name_list(missing)}.")


def fit_linear_probe(shared_pass: SharedPass, train: ImageSet, validation: ImageSet) -> float:
    """Set the classifier's head, using the penalty with the lowest validation loss. Return its validation accuracy."""
    head = install_linear_head(shared_pass.classifier)
    features, validation_features = (
        _extract_features(shared_pass, train),
        torch.from_numpy(_extract_features(shared_pass, validation)),
    )
    center = features.mean(0) if head.bias is not None else np.zeros(features.shape[1], np.float32)
    features -= center
    features /= (scale := features.std() or 1)
    regression = LogisticRegression(max_iter=300, warm_start=True, fit_intercept=head.bias is not None)
    labels, fits = torch.from_numpy(validation.labels), []
    for penalty in track_progress(PENALTIES, "Fitting the head", len(PENALTIES), "penalties"):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.set_params(alpha=penalty).fit(features, train.labels)
        weight = torch.tensor(regression.coef_ / scale).float()
        bias = torch.tensor(regression.intercept_).float() - weight @ torch.from_numpy(center)
        if len(weight) == 1:  # for two classes scikit-learn keeps only the difference of their logits
            weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
        fits.append((weight, bias, F.linear(validation_features, weight, bias)))
    weight, bias, logits = min(fits, key=lambda fit: float(F.cross_entropy(fit[2], labels)))
    with torch.no_grad():
        head.weight.copy_(weight.view(head.weight.shape))
        if head.bias is not None:
            head.bias.copy_(bias)
    return float((logits.argmax(1) == labels).float().mean())


def _extract_features(shared_pass: SharedPass, images: ImageSet) -> np.ndarray:
    return torch.cat(
        [evidence.features for evidence in shared_pass.iterate_evidence(images, "Extracting features")]
    ).numpy()

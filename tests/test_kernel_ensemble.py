"""The closed forms of cross-fitting, each against an explicit refit or an independent implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import TinyNet, wrap_network
from scipy.stats import binom
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.nn import functional as F

from oodlab.data.blank_frames import find_blank_frames
from oodlab.data.image_set import ImageSet
from oodlab.detectors import Evidence, FitData, KernelEnsemble
from oodlab.detectors.kernel_ensemble.gaussian_process import RIDGE_PENALTY, GaussianProcess
from oodlab.detectors.kernel_ensemble.references import assign_folds, find_gross_outliers
from oodlab.evaluation.guard_metrics import OutOfFoldRate
from oodlab.scoring.calibration import Calibration
from oodlab.training.cross_fitted_probe import cross_fit_probe


def sample_classes(class_sizes, seed, separation=3.0, width=16):
    labels = torch.repeat_interleave(torch.tensor(class_sizes))
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return separation * F.one_hot(labels, width) + noise, labels


def cross_fit_ensemble(features, labels, group_ids=None, **settings):
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), 4, 4, 1), dtype=np.uint8)
    images = ImageSet.from_array("id", pixels, labels.numpy())
    images = images if group_ids is None else replace(images, group_ids=group_ids)
    detector = KernelEnsemble(stages=[], **settings)
    fit = detector.cross_fit(FitData(None, {}, {"features": features, "labels": labels}, images, None))
    threshold = Calibration.fit(fit.class_scores.amax(1).numpy(), 0.95).threshold
    return lambda queries: detector(Evidence(None, None, queries)) >= threshold


def test_leave_group_out_equals_refit():
    values, labels = sample_classes([12, 10, 8], seed=0)
    groups, process = torch.arange(30) // 3, GaussianProcess()
    components = process.fit(values, labels, groups)
    queries, in_group = values[:3] + 0.1, groups == 0
    reference = GaussianProcessRegressor(RBF(0.5**0.5), alpha=RIDGE_PENALTY, optimizer=None)
    reference.fit(process.references[~in_group].double(), F.one_hot(labels)[~in_group])
    for inputs, actual in ((values[:3], components[:3]), (queries, process(queries, in_group.expand(3, -1)))):
        predictions, stds = reference.predict(process.standardize_values(inputs).double(), return_std=True)
        similarities = F.normalize(process.standardize_values(inputs)) @ F.normalize(process.references).T
        nearest = torch.stack([similarities[:, (labels == label) & ~in_group].amax(1) for label in range(3)], 1)
        assert actual[..., :3].numpy() == pytest.approx(np.dstack([-2 * np.log(stds), predictions, nearest]), abs=1e-3)


@pytest.mark.parametrize("reference_count", [3000, 150])
def test_groups_do_not_inflate_the_threshold(reference_count):
    """With 150 references, most images are not references but share a group with one."""
    features, labels = sample_classes([50, 50, 50], seed=0)
    frames = features.repeat(4, 1) + 0.05 * sample_classes([600], seed=1, separation=0)[0]
    accepts = cross_fit_ensemble(frames, labels.repeat(4), np.tile(np.arange(150), 4), reference_count=reference_count)
    assert 0.9 < accepts(sample_classes([500] * 3, seed=2)[0]).float().mean() < 0.99


def test_rare_class_is_accepted():
    accepts = cross_fit_ensemble(*sample_classes([200, 200, 10], seed=0, separation=6))
    queries, _ = sample_classes([300, 300, 300, 300], seed=1, separation=6)
    rates = accepts(queries).float().view(4, -1).mean(1)
    assert rates[:3].min() > 0.8 and rates[3] < 0.1


@pytest.mark.parametrize(("far_count", "expected_count"), [(3, 3), (25, 0)])
def test_second_mode_of_a_class_is_not_an_outlier(far_count, expected_count):
    features, labels = sample_classes([100, 100], seed=0)
    features[:far_count] += 100 / far_count
    assert find_gross_outliers([features], labels, torch.zeros(200, dtype=torch.bool)).sum() == expected_count


def test_uniform_images_are_blank_unless_they_are_the_class():
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
    pixels[0], pixels[1], pixels[8:] = 255, pixels[1] % 4, 0
    is_blank = find_blank_frames(ImageSet.from_array("id", pixels, np.repeat([0, 1], [8, 4])))
    assert np.flatnonzero(is_blank).tolist() == [0, 1]


def test_probe_confidence_is_calibrated():
    features, labels = sample_classes([200, 200, 200], seed=0, separation=1.5, width=8)
    classifier, folds = wrap_network(TinyNet(), 3), assign_folds(labels, torch.arange(600))
    logits = cross_fit_probe(classifier, features + 5, labels, folds, torch.ones(600, dtype=torch.bool))
    queries, query_labels = sample_classes([3000] * 3, seed=1, separation=1.5, width=8)
    probabilities, posterior = classifier.head(queries + 5).softmax(1), (1.5 * queries[:, :3]).softmax(1)
    assert (probabilities - posterior).abs().mean() < 0.04
    accuracy = (probabilities.argmax(1) == query_labels).float().mean().item()
    assert (logits.argmax(1) == labels).float().mean().item() == pytest.approx(accuracy, abs=0.04)


@pytest.mark.parametrize(("count", "accept"), [(19, 0.95), (50, 0.95), (200, 0.95), (200, 0.99), (5000, 0.9)])
def test_threshold_reaches_accept_with_confidence(count, accept):
    calibration = Calibration.fit(np.arange(1.0, count + 1), accept, confidence_level=0.75)
    confident_rank = max(rank for rank in range(count) if binom.sf(rank - 1, count, 1 - accept) >= 0.75)
    conformal_rank = Calibration.fit(np.arange(1.0, count + 1), accept).threshold
    assert calibration.threshold == min(max(confident_rank, 2), conformal_rank)
    queries = np.arange(0, count + 1, 0.5)
    assert np.array_equal(
        calibration.compute_p_values(queries) <= round(1 - accept, 2), queries < calibration.threshold
    )


def test_out_of_fold_interval_covers_true_rate():
    """For uniform scores, the true acceptance rate is 1 − threshold."""
    scores = np.sort(np.random.default_rng(0).random((4000, 200)))
    rate, true_rates = OutOfFoldRate.from_groups(scores[0] >= scores[0, 7], np.arange(200)), 1 - scores[:, 7]
    low, high = rate.interval
    assert rate.value == pytest.approx(true_rates.mean(), abs=1e-3)
    assert np.mean((low < true_rates) & (true_rates < high)) == pytest.approx(0.95, abs=0.01)

"""The `reason` of a verdict is faithful: its terms sum to the score, and it names the input that was changed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT
from sklearn.datasets import load_digits
from torch.nn import functional as F

from oodlab import Guard
from oodlab.data.image_set import ImageSet, convert_to_pixels
from oodlab.detectors import Detector, Evidence, FitData, KernelEnsemble
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.reasons import find_causes

STORED_DIRECTORY = ROOT / "tests" / "stored"
EMBEDDING_NAMES = ("features", "early", "late")
DIGITS = load_digits().images[:60] / 16


def sample_embeddings(count, seed, **replaced_classes):
    """Classes 0 to 2 are ID. `replaced_classes` gives the class that an embedding is drawn from instead."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    embeddings = {}
    for name in EMBEDDING_NAMES:
        classes = torch.full_like(labels, replaced_classes[name]) if name in replaced_classes else labels
        embeddings[name] = 6 * F.one_hot(classes, 16) + torch.randn(count, 16, generator=generator)
    return embeddings | {"labels": labels}


def build_evidence(embeddings):
    return Evidence(None, embeddings["features"], embeddings["features"], embeddings)


def fit_ensemble(ood_embeddings=None):
    sample = sample_embeddings(150, seed=0)
    pixels = np.random.default_rng(0).integers(256, size=(150, 16, 16, 1), dtype=np.uint8)
    images = ImageSet.from_array("id", pixels, sample["labels"].numpy())
    outliers = [ImageSet.from_array("ood", 255 - pixels[:20])] if ood_embeddings else []
    detector = KernelEnsemble(stages=EMBEDDING_NAMES[1:])
    detector.fit(FitData(None, {}, sample, images, lambda *_: [build_evidence(ood_embeddings)], None, outliers))
    return detector


@pytest.fixture(scope="module")
def ensemble():
    return fit_ensemble()


@pytest.fixture(scope="module")
def ensemble_with_examples():
    return fit_ensemble(sample_embeddings(20, seed=1, late=5))


def compute_first_cause_rate(detector, evidence, description):
    return np.mean([cause.startswith(description) for cause in find_causes(detector, evidence)])


@pytest.mark.parametrize("fixture_name", ["ensemble", "ensemble_with_examples"])
def test_ensemble_terms_sum_to_score_and_are_centered_on_id_images(request, fixture_name):
    detector, id_embeddings = request.getfixturevalue(fixture_name), sample_embeddings(300, seed=2)
    distant_embeddings = {name: 20 * values for name, values in id_embeddings.items()}
    for embeddings in (id_embeddings, distant_embeddings, sample_embeddings(30, seed=3, late=5)):
        terms = detector.decompose_scores(evidence := build_evidence(embeddings))
        torch.testing.assert_close(sum(values for _, values in terms), detector(evidence), atol=1e-3, rtol=1e-5)
    for _, values in detector.decompose_scores(build_evidence(id_embeddings)):
        assert values.mean().abs() <= 4 * values.std() * (1 / 150 + 1 / 300) ** 0.5  # 4 standard errors


@pytest.mark.parametrize(
    ("name", "description"),
    [("features", "atypical object or shape"), ("early", "atypical fine texture"), ("late", "atypical coarse texture")],
)
def test_ensemble_names_the_changed_embedding(ensemble, name, description):
    evidence = build_evidence(sample_embeddings(60, seed=4, **{name: 7}))
    assert compute_first_cause_rate(ensemble, evidence, description) > 0.9


def test_ensemble_names_ood_examples_only_for_images_like_them(ensemble_with_examples):
    similar, other = (build_evidence(sample_embeddings(60, seed=5, **change)) for change in ({"late": 5}, {"early": 7}))
    assert compute_first_cause_rate(ensemble_with_examples, similar, "resembles the OOD examples") > 0.9
    assert compute_first_cause_rate(ensemble_with_examples, other, "resembles the OOD examples") < 0.1


def test_ensemble_names_the_range_for_distant_images(ensemble):
    evidence = build_evidence({name: 20 * values for name, values in sample_embeddings(9, seed=6).items()})
    assert compute_first_cause_rate(ensemble, evidence, "far outside the range") == 1


def test_shares_are_fractions_of_the_negative_terms():
    class Decomposed(Detector):
        def decompose_scores(self, evidence):
            return list(zip("aabcd", evidence.features.T, strict=True))

    terms = torch.tensor([[-4.0, 1, -6, -1, 5], [1, 1, 0, 1, 1], [-9, 0, -1, 0, 0]])
    assert find_causes(Decomposed(), Evidence(None, terms, terms)) == ["b (60%); a (30%)", "", "a (90%)"]


def test_subclass_with_another_score_does_not_inherit_the_decomposition():
    class Negated(KernelEnsemble):
        def forward(self, evidence):
            return -super().forward(evidence)

    assert find_causes(Negated(), build_evidence(sample_embeddings(2, seed=0))) == ["", ""]


def test_auto_terms_sum_to_score_and_name_the_changed_layer():
    guard = Guard.load(STORED_DIRECTORY / "format_1_convolutional")
    detector, pixels = guard.detector, guard.classifier.preprocessing.resize_images(DIGITS[..., None])
    evidence = guard.scorer.shared_pass(convert_to_pixels(pixels))
    torch.testing.assert_close(sum(values for _, values in detector.decompose_scores(evidence)), detector(evidence))
    early_name = detector.layers[0]
    changed = replace(evidence, layers={**evidence.layers, early_name: evidence[early_name] + 3})
    assert compute_first_cause_rate(detector, changed, "atypical texture or color") == 1


@pytest.mark.parametrize(("name", "pass_count"), [("format_1", 2), ("format_1_convolutional", 1)])
def test_exactly_the_unknown_verdicts_have_a_reason_with_no_further_pass(name, pass_count, network_passes):
    """The detectors are ODIN, whose score takes two passes, and `auto`."""
    verdicts = Guard.load(STORED_DIRECTORY / name).predict([*DIGITS, *(1 - DIGITS), *DIGITS.swapaxes(1, 2)])
    assert {(verdict.verdict, bool(verdict.reason)) for verdict in verdicts} == {("known", False), ("unknown", True)}
    assert len(network_passes) == pass_count


def test_user_detector_gets_its_rank_among_the_calibration_scores():
    class Brightness(Detector):
        def forward(self, evidence):
            return evidence.pixels.mean((1, 2, 3))

    classifier = Guard.load(STORED_DIRECTORY / "format_1").classifier
    guard = Guard(classifier, "brightness", Brightness(), Calibration.fit(np.arange(1, 100) / 100, 0.95))
    dark, bright = guard.predict([np.full((8, 8), 6, np.uint8), np.full((8, 8), 200, np.uint8)])
    assert (dark.reason, bright.reason) == ("low brightness score: below 97 of the 99 ID calibration images", None)

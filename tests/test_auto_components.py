"""The parts of `auto`: synthetic textures, the outlier classifier and the weights."""

import numpy as np
import pytest
import torch
from builders import build_classifier, create_pixels
from sklearn.metrics import roc_auc_score

from oodlab import OodlabError
from oodlab.data.image_set import ImageSet
from oodlab.detectors import Auto
from oodlab.detectors.auto.score_components import OutlierClassifier
from oodlab.detectors.auto.synthetic_textures import synthesize_textures
from oodlab.detectors.auto.weight_fitting import fit_weights
from oodlab.scoring.fit_data import collect_fit_data, fit_detectors
from oodlab.scoring.saved_model import load_model, save_model


def create_image_set(pixels):
    return ImageSet.from_array("images", pixels.permute(0, 2, 3, 1).numpy(), np.arange(len(pixels)) % 5)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (3, 3, 1, 7), (5, 1, 27, 33), (9, 3, 80, 50)])
def test_textures_are_deterministic_pixels_of_the_source_shape(shape):
    textures, rng_state = synthesize_textures(create_image_set(torch.rand(shape))), torch.get_rng_state()
    pixels = textures.read_pixels()
    assert pixels.shape == shape and 0 <= pixels.min() <= pixels.max() <= 1
    assert pixels.equal(textures.read_pixels()) and torch.get_rng_state().equal(rng_state)


def test_textures_keep_colors_and_lose_layout():
    source = torch.zeros(64, 3, 32, 32)
    source[:, 0, :16] = 1  # a red top half
    pixels = synthesize_textures(create_image_set(source)).read_pixels()
    assert pixels[:, 1:].max() == 0
    assert abs(pixels[:, 0, :16].mean() - pixels[:, 0, 16:].mean()) < 0.1


def test_outlier_classifier_learns_nonlinear_boundary_deterministically():
    id_vectors, outliers = torch.randn(2, 1000, 16, generator=torch.Generator().manual_seed(0))
    outliers = 2.5 * outliers  # equal means, so no linear function separates them
    classifiers = OutlierClassifier(), OutlierClassifier()
    for classifier in classifiers:
        classifier.fit(id_vectors[:500], outliers[:500])
    first, second = (classifier(torch.cat([id_vectors[500:], outliers[500:]])) for classifier in classifiers)
    assert first.equal(second) and not first.requires_grad
    assert roc_auc_score([1] * 500 + [0] * 500, first) > 0.9


def test_outlier_classifier_is_stable_under_rounding():
    torch.manual_seed(0)
    vectors, scores = (torch.randn(2, 900, 20) @ torch.randn(20, 500) / 4).relu(), []
    vectors[1] = 1.3 * vectors[1] + 0.3 * torch.randn(900, 500)
    for noise_std in (0, 1e-6):
        (classifier := OutlierClassifier()).fit(*(vectors + noise_std * torch.randn_like(vectors)))
        scores.append(classifier(vectors[0]))
    assert (scores[0] - scores[1]).abs().max() < 1e-3 * scores[0].std()


def test_weights_give_unit_variance_and_ignore_constant_component():
    names = ["log_odds", "normalized_max_logit", "neighbors"]
    values = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)).double() * torch.tensor([50, 1, 0]) + 3
    means, scales, weights, _ = fit_weights(names, values, class_count=10)
    scores = ((values - means) * scales) @ weights
    assert (scores.mean(), scores.std(), scales[2]) == pytest.approx((0, 1, 0), abs=1e-9)
    with pytest.raises(OodlabError, match="same for every"):
        fit_weights(names, torch.ones(5, 3).double(), class_count=10)


def test_refit_restores_texture_classifier_missing_from_stored_fit(tmp_path):
    model, images = build_classifier("mlp"), create_image_set(create_pixels(30))
    (detector := Auto()).attach(model)
    fit_data = collect_fit_data([detector.needs], model, images, images)
    fit_detectors([detector], fit_data)
    expected, detector.texture_classifier = detector.state_dict(), None
    save_model(tmp_path, model, {"auto": detector})
    loaded = load_model(tmp_path).detectors["auto"]
    assert loaded.ready and loaded.texture_classifier is None
    fit_detectors([loaded], fit_data)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(expected))

"""The drift test: false alarms given a finite calibration set, delays, repeated frames, and the order of files."""

from functools import partial

import numpy as np
import pytest
from PIL import Image
from test_guard_inputs import build_guard, compute_scores

from oodlab import DriftMonitor, OodlabError, Verdict
from oodlab.runs.predict import run_predict
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.file_drift import FileDriftTest

OOD_MEAN = -5


def build_verdicts(scores, labels=None):
    labels = np.random.default_rng(0).integers(4, size=len(scores)) if labels is None else labels
    return [
        Verdict(f"{index}.png", str(label), 1.0, score, None, "known" if score > -2 else "unknown")
        for index, (score, label) in enumerate(zip(np.asarray(scores).tolist(), labels, strict=True))
    ]


def fit_calibration(rng, size=200):
    return Calibration.fit(rng.normal(size=size), 0.95)


def draw_scores(rng, count, ood_fraction=0.0):
    return rng.normal(size=count) + OOD_MEAN * (rng.random(count) < ood_fraction)


def list_alarm_states(monitor, scores, labels=None):
    return [monitor.add_verdict(verdict) for verdict in build_verdicts(scores, labels)]


@pytest.mark.parametrize(
    ("size", "transform"),
    [(19, np.asarray), (200, np.asarray), (200, np.round), (10_000, lambda scores: np.minimum(scores, -0.5))],
    ids=["small", "typical", "discrete", "saturated"],
)
def test_false_alarm_rate_includes_the_calibration_draw(size, transform):
    """The rate is high, so that few streams can exceed it."""
    rng, rate, stream_count, alarm_count = np.random.default_rng(0), 0.2, 40, 0
    for _ in range(stream_count):
        monitor = DriftMonitor(Calibration.fit(transform(rng.normal(size=size)), 0.95), rate)
        alarm_count += any(list_alarm_states(monitor, transform(rng.normal(size=1000))))
    assert alarm_count <= rate * stream_count


def test_unlucky_calibration_set_raises_no_alarm():
    """With probability 0.8 ** 19 = 1.4%, a fifth of ID scores are below all 19 calibration scores, not a twentieth."""
    monitor = DriftMonitor(Calibration.fit(np.linspace(0.2, 1, 19), 0.95))
    assert not any(list_alarm_states(monitor, np.random.default_rng(0).random(20_000)))


@pytest.mark.parametrize("id_count", [0, 30_000])
def test_alarm_follows_a_change_and_then_clears(id_count):
    monitor = DriftMonitor(fit_calibration(rng := np.random.default_rng(0)))
    assert not any(list_alarm_states(monitor, draw_scores(rng, id_count)))
    assert all(list_alarm_states(monitor, draw_scores(rng, 2000, 0.3))[99:])
    assert not any(list_alarm_states(monitor, draw_scores(rng, 1000))[200:])
    assert monitor.alarm_count == 1
    assert list_alarm_states(monitor, draw_scores(rng, 100, 1))[-1] and monitor.alarm_count == 2


def test_shift_that_is_mostly_accepted_is_detected():
    monitor = DriftMonitor(fit_calibration(rng := np.random.default_rng(0)))
    assert list_alarm_states(monitor, rng.normal(-0.8, 0.5, 500))[-1]


@pytest.mark.parametrize("noise", [0, 0.2])
def test_repeated_frames_count_once(noise):
    rng = np.random.default_rng(0)

    def record_scenes(monitor, scores):
        lengths = rng.geometric(1 / 20, len(scores))
        labels = rng.integers(4, size=len(scores)).repeat(lengths)
        return list_alarm_states(monitor, scores.repeat(lengths) + noise * rng.normal(size=len(labels)), labels)

    monitors = [DriftMonitor(fit_calibration(rng)) for _ in range(20)]
    assert sum(any(record_scenes(monitor, draw_scores(rng, 200))) for monitor in monitors) <= 1
    assert all(any(record_scenes(monitor, draw_scores(rng, 150, 0.3))) for monitor in monitors)


def test_different_images_with_one_low_score_are_drift():
    monitor = DriftMonitor(fit_calibration(rng := np.random.default_rng(0)))
    assert not any(list_alarm_states(monitor, draw_scores(rng, 1000)))
    assert list_alarm_states(monitor, rng.normal(OOD_MEAN, 0.05, 30), [0] * 30)[-1]


def test_cycle_of_the_same_images_raises_no_alarm():
    monitor = DriftMonitor(fit_calibration(np.random.default_rng(0)))
    assert not any(list_alarm_states(monitor, [-4, 0, 1.5] * 300))


@pytest.mark.parametrize("rate", [0, 1, float("nan")])
def test_invalid_false_alarm_rate_is_refused(rate):
    with pytest.raises(OodlabError, match="false_alarm_rate must be between 0 and 1"):
        DriftMonitor(fit_calibration(np.random.default_rng(0)), rate)


def format_file_warning(calibration, scores, labels):
    drift_test = FileDriftTest(calibration)
    for verdict in build_verdicts(scores, labels):
        drift_test.add_verdict(verdict)
    return drift_test.format_warning()


def test_files_are_merged_into_scenes_only_for_a_video():
    calibration = fit_calibration(rng := np.random.default_rng(0))
    assert format_file_warning(calibration, rng.normal(-1.1, 0.65, 60), [0] * 60)
    video = np.repeat([0.5, -1.5, 1, -1.2], 100) + rng.normal(0, 0.2, 400)
    assert format_file_warning(calibration, video, [0] * 400) is None


def test_files_sorted_by_class_are_one_sample():
    rng, labels = np.random.default_rng(0), np.arange(8).repeat(150)
    class_means = np.where(labels == 2, -2, 0)
    calibration = Calibration.fit(rng.normal(class_means), 0.95)

    format_warning = partial(format_file_warning, calibration)
    scores = rng.normal(class_means)
    assert any(list_alarm_states(DriftMonitor(calibration), scores, labels))
    assert format_warning(scores, labels) is None
    assert "these images" in format_warning(scores + OOD_MEAN * (labels == 7), labels)
    frames = np.append(rng.permutation(scores), draw_scores(rng, 100, 0.3))
    assert "the images around 12" in format_warning(np.append(frames, rng.normal(size=1000)), None)


def test_predict_warns_only_about_drift(tmp_path, caplog):
    guard, rng = build_guard(), np.random.default_rng(0)
    images = rng.integers(256, size=(400, 8, 8, 3), dtype=np.uint8)
    scores = np.array(compute_scores(guard, images))
    guard.calibration = Calibration.fit(scores[:200], 0.95)
    for name, rows in (("id", range(200, 300)), ("low", np.flatnonzero(scores < np.quantile(scores, 0.1)))):
        (directory := tmp_path / name).mkdir()
        for row in rows:
            Image.fromarray(images[row]).save(directory / f"{row}.png")
        (directory / "empty.png").touch()
        run_predict(guard, [directory], tmp_path / f"{name}.csv", None)
        assert ("Drift: these images" in caplog.text) == (name == "low")

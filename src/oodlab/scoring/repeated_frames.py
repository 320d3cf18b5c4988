"""Recognizes repeated frames by their scores, so that the drift test counts each scene once."""

from collections import deque
from statistics import fmean, pstdev

from oodlab.scoring.calibration import Calibration

# In standard deviations of the calibration scores. Sensor noise of 2 gray levels changes a score by up to 0.4.
START_TOLERANCE, SCENE_TOLERANCE, COPY_TOLERANCE = 0.5, 1.25, 1e-4
RECENT_SCORE_COUNT, RECENT_SCENE_COUNT = 512, 20
MIN_CAMERA_SCENE_LENGTH = 2  # with a lower mean length, two similar scores in a row are a coincidence
MAX_REJECTED_LENGTH_RATIO, PRIOR_SCENE_LENGTH = 3, 10


class RepeatFilter:
    """A scene is a run of frames with nearly one score. A copy has the score of any recent frame.

    Dropping each repeat would bias the test on independent images whose scores tie. Therefore only earlier frames
    decide whether a frame is observed, and an observed repeat may lower the test's statistic but not raise it.
    """

    def __init__(self, calibration: Calibration, merge_scenes: bool) -> None:
        self._merge_scenes = merge_scenes
        self._score_scale = pstdev(calibration.scores) or 1
        self._threshold = calibration.threshold / self._score_scale
        self._recent_scores: dict[int, None] = {}  # an ordered set, in units of COPY_TOLERANCE
        self._accepted_lengths = deque([PRIOR_SCENE_LENGTH], maxlen=RECENT_SCENE_COUNT)
        self._mean_length = fmean(self._accepted_lengths)
        self._scene_score, self._scene_length, self._is_scene_observed = 0.0, 0, False
        self._previous_label: str | None = None

    def add_score(self, score: float, label: str | None) -> tuple[bool, bool]:
        """Return whether the frame is observed, and whether it repeats an observed frame."""
        score /= self._score_scale
        if not self._merge_scenes:
            return True, self._record_score(score)
        max_observed_length = 1 if self._mean_length >= MIN_CAMERA_SCENE_LENGTH else 2
        is_observed = self._scene_length <= max_observed_length
        if not self._is_in_scene(score, label):
            self._end_scene()
        self._scene_length += 1
        self._scene_score += (score - self._scene_score) / self._scene_length
        is_scene_repeat = self._is_scene_observed and self._scene_length > max_observed_length
        is_repeat = is_observed and (self._record_score(score) or is_scene_repeat)
        self._is_scene_observed |= is_observed
        self._previous_label = label
        # A defocused camera gives different objects similar scores, so a long rejected scene counts as several.
        if self._scene_score < self._threshold and self._scene_length >= MAX_REJECTED_LENGTH_RATIO * self._mean_length:
            self._end_scene()
        return is_observed, is_repeat

    def _is_in_scene(self, score: float, label: str | None) -> bool:
        """After its second frame, a scene tolerates more noise and a change of label."""
        distance = abs(score - self._scene_score)
        if self._scene_length == 1:
            return label == self._previous_label and distance <= START_TOLERANCE
        return distance <= SCENE_TOLERANCE

    def _end_scene(self) -> None:
        if self._scene_length and self._scene_score >= self._threshold:
            self._accepted_lengths.append(self._scene_length)
            self._mean_length = fmean(self._accepted_lengths)
        self._scene_score, self._scene_length, self._is_scene_observed = 0, 0, False

    def _record_score(self, score: float) -> bool:
        """Return whether `score` was already recorded."""
        key = round(score / COPY_TOLERANCE)
        is_copy = key in self._recent_scores
        self._recent_scores[key] = None
        if len(self._recent_scores) > RECENT_SCORE_COUNT:
            del self._recent_scores[next(iter(self._recent_scores))]
        return is_copy

"""The drift test of `oodlab predict`, which must infer what the order of its files means."""

import math
from collections import Counter
from statistics import pstdev

from oodlab.files import escape_control_characters
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.drift import FALSE_ALARM_RATE, DriftMonitor, format_drift_warning
from oodlab.scoring.guard import Verdict

NEIGHBOR_TOLERANCE = 0.25  # in standard deviations of the calibration scores
MIN_VIDEO_SIMILAR_FRACTION = 1 / 3  # of neighbors; it is 0.14 for independent, normally distributed scores


class FileDriftTest:
    """Tests files in name order, which may be the order of time or of classes.

    A run of one difficult class is not drift. If the accepted images' labels form runs, all files are one sample.
    Scenes are merged only if the files look like a video's frames. The two cases share the false-alarm rate.
    """

    def __init__(self, calibration: Calibration) -> None:
        self._monitors = {
            is_video: DriftMonitor(calibration, FALSE_ALARM_RATE / 2, merge_scenes=is_video)
            for is_video in (False, True)
        }
        self._first_alarm_paths: dict[bool, str] = {}
        self._tolerance = NEIGHBOR_TOLERANCE * pstdev(calibration.scores)
        self._previous_score, self._similar_score_count, self._score_count = math.nan, 0, 0
        self._label_counts: Counter[str | None] = Counter()
        self._previous_label: str | None = None
        self._equal_label_count = 0

    def add_verdict(self, verdict: Verdict) -> None:
        if verdict.score is None:
            return
        for is_video, monitor in self._monitors.items():
            if monitor.add_verdict(verdict):
                self._first_alarm_paths.setdefault(is_video, str(verdict.path))
        self._score_count += 1
        self._similar_score_count += abs(verdict.score - self._previous_score) <= self._tolerance
        self._previous_score = verdict.score
        if verdict.verdict == "known":
            self._label_counts[verdict.label] += 1
            self._equal_label_count += verdict.label == self._previous_label
            self._previous_label = verdict.label

    def format_warning(self) -> str | None:
        """Return None if there is no drift."""
        is_video = self._similar_score_count > MIN_VIDEO_SIMILAR_FRACTION * self._score_count
        if self._monitors[is_video].has_overall_drift():
            return format_drift_warning("these images", FALSE_ALARM_RATE)
        if (path := self._first_alarm_paths.get(is_video)) and not self._has_label_runs():
            return format_drift_warning(f"the images around {escape_control_characters(path)}", FALSE_ALARM_RATE)
        return None

    def _has_label_runs(self) -> bool:
        """A runs test: neighbors share a label more often than in a random order, by 3 standard deviations."""
        count = max(1, self._label_counts.total())
        probability = sum((label_count / count) ** 2 for label_count in self._label_counts.values())
        return self._equal_label_count > count * probability + 3 * math.sqrt(count * probability * (1 - probability))

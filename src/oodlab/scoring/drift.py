"""A sequential test of whether a guard's p-values are still those of ID images. docs/serving.md derives it."""

import math
from bisect import bisect_right

import numpy as np
from scipy.special import betainccinv, logsumexp

from oodlab.errors import OodlabError
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.guard import Verdict
from oodlab.scoring.repeated_frames import RepeatFilter

FALSE_ALARM_RATE = 0.01
P_VALUE_LEVELS = (0, 0.02, 0.05, 0.25)  # 0 selects the lowest calibration score
CONTAMINATION_RATES = np.array([0.02, 0.1, 0.3, 0.7])
MIN_RATE_RATIO = 1.25  # a smaller excess of low p-values is not drift, however large the calibration set
MAX_STATISTIC = 1e6  # in multiples of the alarm threshold; it bounds the time that an alarm takes to clear


class DriftMonitor:
    """Tests for an excess of low p-values, in constant time and memory per image. It is not thread-safe.

    Half of `false_alarm_rate` goes to upper confidence bounds on the fraction of ID scores below each of a few
    calibration scores. Given those bounds, the likelihood ratio of a contaminated stream, averaged over change points
    and alternatives, is at most a supermartingale, and Ville's inequality bounds its maximum with the other half.

    Args:
        calibration: `guard.calibration`.
        false_alarm_rate: The probability that a stream of independent ID images, of any length, ever raises an alarm.
        merge_scenes: Count consecutive frames with nearly one score once. False is faster if all images are distinct.

    Attributes:
        is_drifting: Whether an alarm is active. It clears after the p-values return to normal.
        alarm_count: The number of times that `is_drifting` became true.
    """

    def __init__(
        self, calibration: Calibration, false_alarm_rate: float = FALSE_ALARM_RATE, *, merge_scenes: bool = True
    ) -> None:
        if not 0 < false_alarm_rate < 1:
            raise OodlabError(f"false_alarm_rate must be between 0 and 1, got {false_alarm_rate}.")
        self.false_alarm_rate, self.is_drifting, self.alarm_count = false_alarm_rate, False, 0
        self._alarm_threshold = 2 / false_alarm_rate
        score_count = len(calibration.scores)
        ranks = np.unique([max(1, int(level * (score_count + 1))) for level in P_VALUE_LEVELS])
        self._cutoffs = [calibration.scores[rank - 1] for rank in ranks]
        max_rates = np.maximum(
            betainccinv(ranks, score_count + 1 - ranks, false_alarm_rate / 2 / len(ranks)),
            MIN_RATE_RATIO * ranks / (score_count + 1),
        )
        # One row per interval between cutoffs, and one column per alternative: a cutoff and a contamination rate.
        is_below = np.arange(len(ranks) + 1)[:, None] <= np.arange(len(ranks))
        ratios = 1 + CONTAMINATION_RATES * ((is_below / max_rates)[..., None] - 1)
        self._likelihood_ratios = ratios.reshape(len(ratios), -1)
        self._capped_ratios = np.minimum(self._likelihood_ratios, 1)
        self._statistics = np.zeros(self._likelihood_ratios.shape[1])
        self._log_total_ratios = np.zeros_like(self._statistics)
        self._observation_count = 0
        self._repeat_filter = RepeatFilter(calibration, merge_scenes)

    def add_verdict(self, verdict: Verdict) -> bool:
        """Return `is_drifting` after the stream's next verdict. Unreadable images are ignored."""
        if verdict.score is None:
            return self.is_drifting
        is_observed, is_repeat = self._repeat_filter.add_score(verdict.score, verdict.label)
        if is_observed:
            interval = bisect_right(self._cutoffs, verdict.score)
            self._add_ratios((self._capped_ratios if is_repeat else self._likelihood_ratios)[interval])
        return self.is_drifting

    def has_overall_drift(self) -> bool:
        """Test all images so far as one sample. Unlike `is_drifting`, this is valid if they were sorted by class."""
        prior = _compute_change_point_prior(0) / len(self._statistics)
        return bool(logsumexp(self._log_total_ratios, b=prior) >= math.log(self._alarm_threshold))

    def _add_ratios(self, ratios: np.ndarray) -> None:
        self._statistics += _compute_change_point_prior(self._observation_count) / len(ratios)
        self._statistics *= ratios
        self._log_total_ratios += np.log(ratios)
        self._observation_count += 1
        statistic = float(self._statistics.sum())
        if (excess := statistic / (MAX_STATISTIC * self._alarm_threshold)) > 1:
            self._statistics /= excess
        was_drifting = self.is_drifting
        self.is_drifting = statistic >= (1 if was_drifting else self._alarm_threshold)
        self.alarm_count += self.is_drifting and not was_drifting


def format_drift_warning(subject: str, false_alarm_rate: float) -> str:
    return (
        f"Drift: {subject} have too many low p-values (false-alarm rate {100 * false_alarm_rate:g}%). They include "
        "unknown classes, or the camera or the mix of classes has changed. Review the unknown images; if they are ID, "
        "run `oodlab calibrate`."
    )


def _compute_change_point_prior(index: int) -> float:
    """The weights sum to 1 and decay as 1/(index × log² index), so the delay grows only with log(index)."""
    return 1 / math.log2(index + 2) - 1 / math.log2(index + 3)

"""The drift test's false alarms and delays on real scores: the table of docs/serving.md."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import oodlab
from benchmarks.timing import Row
from benchmarks.workloads import DATA_DIRECTORY
from oodlab import DriftMonitor, Verdict
from oodlab.scoring.calibration import Calibration

HEADER = ("Domain", "False alarms", "Delay at the start", "Delay after 10,000 ID images", "Delay: guard as trained")
STREAM_COUNT, ID_STREAM_LENGTH, MIXED_STREAM_LENGTH, OOD_FRACTION = 200, 10_000, 2000, 0.3
JITTER = 0.05  # in standard deviations; the monitor would discount exact copies


def count_until_alarm(monitor: DriftMonitor, verdicts: Sequence[Verdict]) -> float:
    return next((index + 1 for index, verdict in enumerate(verdicts) if monitor.add_verdict(verdict)), math.inf)


def simulate_streams(calibration: Calibration, id_verdicts: list[Verdict], ood_verdicts: list[Verdict]) -> Row:
    """Each stream draws its ID scores, and its own calibration set, from the out-of-fold and the test scores."""
    rng = np.random.default_rng(0)
    id_scores = np.array([*calibration.scores, *(verdict.score for verdict in id_verdicts)])
    id_labels = rng.choice([verdict.label for verdict in id_verdicts], len(id_scores))
    scores = np.append(id_scores, [verdict.score for verdict in ood_verdicts])
    labels = np.append(id_labels, [verdict.label for verdict in ood_verdicts])

    def draw_stream(length: int, ood_fraction: float) -> list[Verdict]:
        ood_rows = rng.integers(len(id_scores), len(scores), size=length)
        rows = np.where(rng.random(length) < ood_fraction, ood_rows, rng.integers(len(id_scores), size=length))
        jittered = scores[rows] + rng.normal(0, JITTER * id_scores.std(), length)
        pairs = zip(labels[rows].tolist(), jittered.tolist(), strict=True)
        return [Verdict(None, label, None, score, None, "") for label, score in pairs]

    false_alarm_count, delays = 0, []
    for _ in range(STREAM_COUNT):
        calibration_scores = np.array([verdict.score for verdict in draw_stream(len(calibration.scores), 0)])
        monitor = DriftMonitor(Calibration.fit(calibration_scores, calibration.accept))
        monitors = copy.deepcopy(monitor), monitor, DriftMonitor(calibration)
        false_alarm_count += count_until_alarm(monitor, draw_stream(ID_STREAM_LENGTH, 0)) < math.inf
        streams = [draw_stream(MIXED_STREAM_LENGTH, OOD_FRACTION)] * 2 + [mix_images(id_verdicts, ood_verdicts, rng)]
        delays.append(list(map(count_until_alarm, monitors, streams, strict=True)))
    return f"{false_alarm_count} of {STREAM_COUNT}", *map(format_delays, np.transpose(delays))


def mix_images(id_verdicts: list[Verdict], ood_verdicts: list[Verdict], rng: np.random.Generator) -> list[Verdict]:
    """Draw test images without replacement, until either set is exhausted."""
    sources = [[verdicts[row] for row in rng.permutation(len(verdicts))] for verdicts in (id_verdicts, ood_verdicts)]
    stream = []
    while source := sources[rng.random() < OOD_FRACTION]:
        stream.append(source.pop())
    return stream


def format_delays(delays: np.ndarray) -> str:
    median = np.quantile(delays, 0.5, method="higher")
    return f"{f'{median:.0f}' if median < math.inf else 'none'} ({np.mean(delays <= 100):.0%})"


def benchmark_drift(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    for domain in sorted(path.parent for path in DATA_DIRECTORY.glob("domains/*/known")):
        run_directory = scratch_directory / domain.name
        with contextlib.redirect_stdout(None):
            oodlab.run("train", "data=folder", f"data.path='{domain / 'known'}'", "ood.test=[]", out=run_directory)
        guard = oodlab.Guard.load(run_directory)
        test_verdicts = (guard.predict(domain / name) for name in ("test_known", "test_unknown"))
        yield domain.name, *simulate_streams(guard.calibration, *test_verdicts)

"""The test in Lightning: a module that scores batches, and callbacks that collect the scores and log the metrics."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from oodlab import distributed
from oodlab.data.image_set import ImageSet
from oodlab.data.suite import Suite
from oodlab.evaluation.metrics import DETECTION_METRICS
from oodlab.evaluation.results import build_score_table, compute_misclassification_results, compute_ood_results
from oodlab.progress import create_progress_bar
from oodlab.scoring.scorer import Scorer, Scores

LOGGED_METRICS = (*DETECTION_METRICS, "mean_probability", "test_error", "aurc", "calibration_error")


class OodTestModule(LightningModule):
    """Scores batches of (pixels N × C × H × W, labels N, row indices N), and returns `{"scores": Scores}`.

    `scorer` is not a submodule, so Lightning changes neither its precision nor its mode. `id_scores` replaces the
    scores of the first set, for images that the model was fitted to.
    """

    def __init__(self, scorer: Scorer, id_scores: Scores | None = None) -> None:
        super().__init__()
        self.scorer, self.id_scores = scorer, id_scores

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> dict[str, Scores] | None:
        if not len(rows := batch[2].cpu().numpy()):
            return None
        if self.id_scores and rows[0] < len(self.id_scores.prediction):
            return {"scores": self.id_scores.select_rows(rows)}
        return {"scores": self.scorer(batch[0])}


class ScoreCollector(Callback):
    """Gathers every rank's scores of `sets` into `scores`, a table with one row per image.

    It fills one preallocated array: small arrays kept per batch would stop glibc from reusing the pixels' memory.
    """

    scores: pd.DataFrame

    def __init__(self, sets: Sequence[ImageSet]) -> None:
        self.sets, self.offsets = sets, np.cumsum([len(images) for images in sets])

    def on_test_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._values = np.zeros((2 + len(module.scorer.detectors), self.offsets[-1]))
        self._bar = create_progress_bar("Scoring", int(self.offsets[-1]))

    def on_test_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        if outputs:
            (prediction, confidence, by_detector), rows = outputs["scores"], batch[2].cpu().numpy()
            self._values[:, rows] = [prediction, confidence, *by_detector.values()]
            self._bar.update(int(rows[-1]) + 1 - self._bar.n)

    def on_test_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._bar.close()
        blocks = np.split(reduce(np.add, distributed.gather_objects(self._values)), self.offsets[:-1], 1)
        tables = []
        for images, (prediction, confidence, *values) in zip(self.sets, blocks, strict=True):
            by_detector = dict(zip(module.scorer.detectors, values, strict=True))
            tables.append(build_score_table(images, Scores(prediction.astype(np.int64), confidence, by_detector)))
        self.scores = pd.concat(tables, ignore_index=True)


class MetricsCallback(Callback):
    """Computes `results` from `collector`, which must precede it, and logs them as `TASK/DETECTOR/SET/METRIC`."""

    results: pd.DataFrame

    def __init__(self, collector: ScoreCollector) -> None:
        self.collector = collector

    def compute_results(self, scores: pd.DataFrame) -> pd.DataFrame:
        raise NotImplementedError

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.results = self.compute_results(self.collector.scores)
        metrics = {
            f"{row['task']}/{row['detector']}/{row['set']}/{metric}": row[metric]
            for row in self.results.to_dict("records")
            for metric in LOGGED_METRICS
            if pd.notna(row.get(metric))
        }
        module.log_dict(metrics, rank_zero_only=True)


class OodMetrics(MetricsCallback):
    def __init__(self, collector: ScoreCollector, suite: Suite) -> None:
        super().__init__(collector)
        self.suite = suite

    def compute_results(self, scores: pd.DataFrame) -> pd.DataFrame:
        return compute_ood_results(scores, self.suite)


class MisclassificationMetrics(MetricsCallback):
    def compute_results(self, scores: pd.DataFrame) -> pd.DataFrame:
        return compute_misclassification_results(scores)

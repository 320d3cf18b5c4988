"""Inference with a calibrated OOD detector."""

import copy
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from oodlab.data.image_set import stack_pixels
from oodlab.data.io.array_axes import LAYOUTS
from oodlab.data.io.python_inputs import ImageLoader
from oodlab.data.preprocessing import ValueRange
from oodlab.detectors import Detector
from oodlab.errors import OodlabError, require_choice, require_number
from oodlab.models.classifier import Classifier
from oodlab.models.unwrapping import copy_module
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.devices import parse_device
from oodlab.scoring.neighbor_index import DIGEST_KEY, NEIGHBORS_FILE, NO_INDEX_MESSAGE, Neighbor, NeighborIndex
from oodlab.scoring.rare_classes import OFFSET_NAME
from oodlab.scoring.reasons import describe_low_score, find_causes
from oodlab.scoring.rescoring import RescoringPass
from oodlab.scoring.saved_model import DESCRIPTION_FILE, load_model, save_model
from oodlab.scoring.scorer import Scorer, Scores

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """The result for one image. The fields are the columns of `oodlab predict`.

    Attributes:
        path: The image's file, or None if it was not given as a path.
        label: The predicted class. It and the next three fields are None for an unreadable image.
        confidence: The softmax probability of `label`.
        score: The detector's score plus any rare-class offset, higher for ID images.
        p_value: The probability that an ID image has a score this low.
        verdict: "known", "unknown" or "unreadable".
        reason: Why the image is unknown or unreadable, and which frame of a multi-frame PIL image was scored.
        likely_wrong: Whether `confidence` is below the threshold of `guard.error_rate`, if that was set.
    """

    path: str | None
    label: str | None
    confidence: float | None
    score: float | None
    p_value: float | None
    verdict: str
    reason: str | None = None
    likely_wrong: bool | None = None


class Explanation(NamedTuple):
    """A verdict with the image's nearest training images, nearest first, and its JPEG thumbnail if requested."""

    verdict: Verdict
    neighbors: Sequence[Neighbor] = ()
    thumbnail: bytes | None = None


_UNREADABLE = Explanation(Verdict(None, None, None, None, None, "unreadable"))


class Guard:
    """A classifier, a detector and a calibrated threshold, which give a `Verdict` per image. It is thread-safe.

    Args:
        classifier: The network, with its preprocessing and class names.
        detector_name: The name under which `detector` is saved.
        detector: A detector that is attached to `classifier` and fitted.
        calibration: The ID scores and the thresholds.
        device: By default the accelerator, if there is one.
        batch_size: Images per forward pass. By default it depends on the device and the input size.
        offsets: Gives the amounts that are added to the detector's scores, if the data has rare classes.
        neighbor_index: The training images that `explain` searches. It does not affect verdicts.
    """

    def __init__(
        self,
        classifier: Classifier,
        detector_name: str,
        detector: Detector,
        calibration: Calibration,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        offsets: Detector | None = None,
        neighbor_index: NeighborIndex | None = None,
    ) -> None:
        self.classifier, self.calibration, self.neighbor_index = classifier, calibration, neighbor_index
        self.detector_name, self.detector, self.offsets = detector_name, detector, offsets
        require_number("The batch size", 1 if batch_size is None else batch_size, 1, whole=True)
        resolved_device = None if device is None else parse_device(device)
        detectors = {detector_name: detector} | ({} if offsets is None else {OFFSET_NAME: offsets})
        self.scorer = Scorer(classifier, detectors, resolved_device, batch_size=batch_size)
        self.rescoring_pass, self.scoring_lock = RescoringPass(self.scorer), threading.Lock()

    @classmethod
    def load(
        cls,
        directory: str | os.PathLike[str],
        model: nn.Module | None = None,
        *,
        trust_code: bool = False,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        value_range: ValueRange | None = None,
        fourth_band: str | None = None,
        precision: str = "auto",
    ) -> Guard:
        """Load from a run directory or its guard/. A custom network needs `model`, which is copied, or `trust_code`.

        `value_range` and `fourth_band` override the saved fields of `Preprocessing`. `precision="float32"` disables
        `RescoringPass`'s bfloat16, which changes no verdict, but the last digits of the scores.
        """
        require_choice("precision", precision, ("auto", "float32"))
        path = Path(directory).expanduser()
        guard_directory = path if (path / DESCRIPTION_FILE).exists() else path / "guard"
        network = None if model is None else copy_module(model).cpu().float()
        has_model = (guard_directory / DESCRIPTION_FILE).exists()
        saved = load_model(guard_directory, network, trust_code) if has_model else None
        if saved is None or "calibration" not in saved.description:
            raise OodlabError(
                f"{path} holds no guard. A run writes none with split=val, guard.accept=null or too low a limit."
            )
        offsets = saved.detectors.pop(OFFSET_NAME, None)
        classifier, ((name, detector),) = saved.classifier, saved.detectors.items()
        classifier.preprocessing = classifier.preprocessing.override_decoding(value_range, fourth_band)
        calibration = Calibration(**saved.description["calibration"])
        neighbor_index = NeighborIndex.load(guard_directory, saved.description.get(DIGEST_KEY))
        guard = cls(classifier, name, detector, calibration, device, batch_size, offsets, neighbor_index)
        if precision == "float32":
            guard.rescoring_pass.fast_pass = None
        return guard

    def save(self, directory: str | os.PathLike[str]) -> None:
        directory, classifier = Path(directory).expanduser(), copy.copy(self.classifier)
        # A guard is shared with others, and a signature is a blurred thumbnail of a training image.
        classifier.training_record = classifier.training_record.remove_signatures()
        (directory / NEIGHBORS_FILE).unlink(missing_ok=True)
        digests = {DIGEST_KEY: self.neighbor_index.save(directory)} if self.neighbor_index else {}
        save_model(directory, classifier, self.scorer.detectors, calibration=asdict(self.calibration), **digests)

    def recalibrate_threshold(
        self,
        images: Any,
        *,
        ood: Any = None,
        accept: float | None = None,
        adapt: bool = True,
        layout: str | None = None,
    ) -> Guard:
        """Return a new guard for the source of `images`, as `oodlab calibrate` does, and log how the rates change.

        Args:
            images: Unlabeled ID images, in any form that `predict` takes. `layout` is as for `predict` too.
            ood: Examples of images to reject.
            accept: The fraction of ID images to accept. By default that of this guard.
            adapt: False changes only the threshold, and leaves the detector and its scores as they are.
        """
        from oodlab.scoring.recalibration import recalibrate, summary  # they import this module

        result = recalibrate.recalibrate_guard(self, images, ood, accept, adapt, layout)
        log.info("\n".join(summary.describe_recalibration(result)))
        return result.guard

    def compute_scores(self, columns: Any) -> np.ndarray:
        """Return `Verdict.score` for each row of `columns`: a run's scores.parquet table, or `Scores.by_detector`."""
        return np.sum([np.asarray(columns[name]) for name in self.scorer.detectors], axis=0)

    def find_accepted_rows(self, columns: Any) -> np.ndarray:
        """Return the mask of the rows whose verdict is "known". `columns` is as for `compute_scores`."""
        return self.compute_scores(columns) >= self.calibration.threshold

    def predict(self, images: Any, *, layout: str | None = None) -> list[Verdict]:
        """Return exactly one verdict per image, in order.

        Args:
            images: A file or directory path, a file's bytes, a binary file object, a PIL image, an array or tensor
                of one image or a batch, or any iterable of those. Arrays are not normalized.
            layout: The axes of every array, one of `LAYOUTS`. It is required only where the shape is ambiguous.
        """
        return [result.verdict for result in self._iterate_explanations(images, layout, is_live=False)]

    def stream(self, images: Any, *, layout: str | None = None) -> Iterator[Verdict]:
        """Like `predict`, but lazy and in constant memory.

        An iterator, such as a camera's frames, is advanced only after the verdicts of its previous item were yielded.
        The images of a directory, a collection or an array are scored in batches.
        """
        return (result.verdict for result in self._iterate_explanations(images, layout, is_live=True))

    def explain(
        self, images: Any, *, neighbor_count: int = 3, thumbnails: bool = False, layout: str | None = None
    ) -> Iterator[Explanation]:
        """Like `stream`, with each image's `neighbor_count` nearest training images and, optionally, its thumbnail."""
        require_number("neighbor_count", neighbor_count, 0, whole=True)
        if neighbor_count and self.neighbor_index is None:
            raise OodlabError(NO_INDEX_MESSAGE)
        return self._iterate_explanations(images, layout, True, neighbor_count, thumbnails)

    def _iterate_explanations(
        self, images: Any, layout: str | None, is_live: bool, neighbor_count: int = 0, with_thumbnails: bool = False
    ) -> Iterator[Explanation]:
        if layout is not None:
            require_choice("layout", layout, LAYOUTS)
        loader = ImageLoader(self.classifier.preprocessing, (layout,) if layout else LAYOUTS, with_thumbnails)
        for chunk in loader.load_batches(images, self.scorer.chunk_size, is_live):
            arrays = [image.pixels for image in chunk if image.pixels is not None]
            results = self._explain_batch(arrays, neighbor_count) if arrays else iter(())
            for image in chunk:
                verdict, neighbors, _ = _UNREADABLE if image.pixels is None else next(results)
                reason = "; ".join(filter(None, (verdict.reason, image.reason))) or None
                yield Explanation(verdict._replace(path=image.path, reason=reason), neighbors, image.thumbnail)

    def _explain_batch(self, arrays: Sequence[np.ndarray], neighbor_count: int) -> Iterator[Explanation]:
        with self.scoring_lock:
            pixels = stack_pixels(arrays, self.scorer.shared_pass.device)
            evidence = self.rescoring_pass(pixels, self.calibration)
            verdicts = list(self._compute_verdicts(self.scorer.score_evidence(evidence)))
            rows = [row for row, verdict in enumerate(verdicts) if verdict.verdict == "unknown"]
            causes = find_causes(self.detector, evidence.select_rows(rows)) if rows else []
        for row, cause in zip(rows, causes, strict=True):
            verdicts[row] = verdicts[row]._replace(reason=cause or verdicts[row].reason)
        if self.neighbor_index and neighbor_count:
            return map(Explanation, verdicts, self.neighbor_index.find_neighbors(evidence, neighbor_count), strict=True)
        return map(Explanation, verdicts)

    def _compute_verdicts(self, batch_scores: Scores) -> Iterator[Verdict]:
        predictions, confidences, scores_by_detector = batch_scores
        scores, calibration = self.compute_scores(scores_by_detector), self.calibration
        is_accepted = self.find_accepted_rows(scores_by_detector)
        columns = (predictions, confidences, scores, calibration.compute_p_values(scores), is_accepted)
        min_confidence = calibration.confidence_threshold
        for index, confidence, score, p_value, is_known in zip(*(column.tolist() for column in columns), strict=True):
            verdict = "known" if is_known else "unknown"
            reason = None if is_known else describe_low_score(self.detector_name, score, calibration)
            likely_wrong = None if min_confidence is None else confidence < min_confidence
            yield Verdict(
                None, self.classifier.classes[index], confidence, score, p_value, verdict, reason, likely_wrong
            )

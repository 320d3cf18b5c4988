from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodlab import distributed
from oodlab.data.image_set import ImageSet
from oodlab.detectors import Detector, Evidence
from oodlab.detectors.msp import compute_max_softmax
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.progress import create_progress_bar
from oodlab.scoring.cache import Cache
from oodlab.scoring.devices import select_chunk_size
from oodlab.scoring.precision import use_full_precision
from oodlab.scoring.shared_pass import SharedPass


class Scores(NamedTuple):
    """Arrays (N,): the predicted class index, its softmax probability, and each detector's scores."""

    prediction: np.ndarray
    confidence: np.ndarray
    by_detector: dict[str, np.ndarray]

    def select_rows(self, rows: np.ndarray) -> Scores:
        by_detector = {name: values[rows] for name, values in self.by_detector.items()}
        return Scores(self.prediction[rows], self.confidence[rows], by_detector)

    @classmethod
    def concatenate(cls, parts: Sequence[Scores]) -> Scores:
        return cls(
            np.concatenate([part.prediction for part in parts]),
            np.concatenate([part.confidence for part in parts]),
            {name: np.concatenate([part.by_detector[name] for part in parts]) for name in parts[0].by_detector},
        )


def require_ready(detectors: Mapping[str, Detector]) -> None:
    for name, detector in detectors.items():
        if not detector.ready:
            raise OodlabError(f"The detector '{name}' has not been trained. List it in a run of train.py first.")


class Scorer:
    """Maps pixels (N, channels, H, W) to `Scores`. Testing, tuning and guards all score through this class.

    `detectors` must be ready. The other parameters are those of `SharedPass`.
    """

    def __init__(
        self,
        classifier: Classifier,
        detectors: Mapping[str, Detector],
        device: torch.device | None = None,
        cache: Cache | None = None,
        batch_size: int | None = None,
        precision: str = "float32",
    ) -> None:
        require_ready(detectors)
        layers = [layer for detector in detectors.values() for layer in detector.layers]
        encoders = {name: encoder for detector in detectors.values() for name, encoder in detector.encoders.items()}
        self.shared_pass = SharedPass(classifier, layers, device, cache, batch_size, None, precision, encoders)
        self.steps = list(dict.fromkeys(step for detector in detectors.values() for step in detector.steps))
        self.detectors = {
            name: detector.to(self.shared_pass.evidence_device).eval() for name, detector in detectors.items()
        }
        self.chunk_size = max(select_chunk_size(classifier, self.shared_pass.device), batch_size or 0)

    def __call__(self, pixels: Tensor, after_step: Callable[[], object] = lambda: None) -> Scores:
        return self.score_evidence(self.shared_pass(pixels, self.steps, after_step))

    def score_evidence(self, evidence: Evidence) -> Scores:
        with use_full_precision(evidence.logits.device):
            scores = {name: detector(evidence).double().cpu().numpy() for name, detector in self.detectors.items()}
        for name, values in scores.items():
            if not np.isfinite(values).all():
                raise OodlabError(f"The detector '{name}' returned scores that are not finite. Check its settings.")
        return Scores(
            evidence.logits.argmax(1).cpu().numpy(), compute_max_softmax(evidence.logits).cpu().numpy(), scores
        )

    def score_set(self, images: ImageSet) -> Scores:
        parts, pass_count = [], 1 + len(self.steps)
        with create_progress_bar(f"Scoring {images.name}", pass_count * len(images), "passes") as progress_bar:

            def score_chunk(chunk: np.ndarray) -> Scores:
                return self(images.read_pixels(chunk), partial(progress_bar.update, len(chunk)))

            for part in distributed.map_across_ranks(score_chunk, images.iterate_chunks(self.chunk_size)):
                parts.append(part)
                progress_bar.update(pass_count * min(len(parts) * self.chunk_size, len(images)) - progress_bar.n)
        return Scores.concatenate(parts)

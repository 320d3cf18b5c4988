"""Scores the images of a recalibration in one pass, and identifies the copies among them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodlab.data.blank_frames import is_nearly_uniform
from oodlab.data.class_names import format_name_list
from oodlab.data.image_set import convert_to_pixels
from oodlab.data.io.array_axes import LAYOUTS
from oodlab.data.io.decoded_image import DecodedImage
from oodlab.data.io.file_sets import compute_fingerprint
from oodlab.data.io.python_inputs import ImageLoader, LoadedImage
from oodlab.detectors.adaptive import AdaptiveDetector
from oodlab.files import escape_control_characters
from oodlab.progress import track_progress
from oodlab.scoring.guard import Guard
from oodlab.scoring.precision import use_full_precision
from oodlab.scoring.rare_classes import OFFSET_NAME

log = logging.getLogger(__name__)

type NamedImage = tuple[str, Any, np.uint64, np.ndarray]  # the name, pixels, hash and signature


@dataclass(frozen=True)
class NewImages:
    """Arrays (N,) for N readable images, as the old guard sees them. `inputs` are the detector's `AdaptationInputs`."""

    names: np.ndarray
    image_hashes: np.ndarray
    signatures: np.ndarray
    is_uniform: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray
    scores: np.ndarray
    offsets: np.ndarray  # the part of `scores` that comes from rare classes
    inputs: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.names)

    def select_rows(self, rows: np.ndarray) -> NewImages:
        arrays = {field.name: getattr(self, field.name)[rows] for field in fields(self)[:-1]}
        return NewImages(**arrays, inputs=[values[torch.from_numpy(rows)] for values in self.inputs])

    @classmethod
    def concatenate_rows(cls, parts: Sequence[NewImages]) -> NewImages:
        names = [field.name for field in fields(cls)[:-1]]
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return cls(**arrays, inputs=[*map(torch.cat, zip(*(part.inputs for part in parts), strict=True))])


class _FingerprintingLoader(ImageLoader):
    def _preprocess_image(self, decoded: DecodedImage) -> LoadedImage:
        fingerprint = compute_fingerprint(decoded, decoded.convert_to_pixels(self.preprocessing))
        return super()._preprocess_image(decoded)._replace(fingerprint=fingerprint)


def score_new_images(
    guard: Guard, images: Any, set_name: str, layout: str | None, skipped_hashes: np.ndarray
) -> tuple[NewImages | None, int]:
    """Return the scored images, if there are any, and the number of those with one of `skipped_hashes`.

    `images` and `layout` are as for `Guard.predict`. Unreadable images are logged.
    """
    loader = _FingerprintingLoader(guard.classifier.preprocessing, (layout,) if layout else LAYOUTS)
    skipped, unreadable, skipped_count = set(skipped_hashes.tolist()), [], 0

    def select_images() -> Iterator[NamedImage]:
        nonlocal skipped_count
        for index, image in enumerate(track_progress(loader.load_images(images), f"Scoring the {set_name}", None)):
            name = image.path or f"image {index}"
            if image.fingerprint is None:
                unreadable.append(escape_control_characters(f"{name} ({image.reason})"))
            elif int(image.fingerprint[0]) in skipped:
                skipped_count += 1
            else:
                yield name, image.pixels, *image.fingerprint

    parts = [_score_batch(guard, batch) for batch in batched(select_images(), guard.scorer.chunk_size, strict=False)]
    if unreadable:
        log.info(f"{len(unreadable):,} of the {set_name} are unreadable: {format_name_list(unreadable)}")
    return NewImages.concatenate_rows(parts) if parts else None, skipped_count


def _score_batch(guard: Guard, batch: Sequence[NamedImage]) -> NewImages:
    names, arrays, image_hashes, signatures = zip(*batch, strict=True)
    pixels, detector = torch.cat([convert_to_pixels(array[None]) for array in arrays]), guard.detector
    with guard.scoring_lock:
        evidence = guard.scorer.shared_pass(pixels, guard.scorer.steps)
        predictions, confidences, by_detector = guard.scorer.score_evidence(evidence)
        with use_full_precision(evidence.logits.device):
            inputs = detector.select_adaptation_inputs(evidence) if isinstance(detector, AdaptiveDetector) else []
    return NewImages(
        np.array(names, object),
        np.array(image_hashes),
        np.stack(signatures),
        is_nearly_uniform(pixels),
        predictions,
        confidences,
        guard.compute_scores(by_detector),
        by_detector.get(OFFSET_NAME, np.zeros(len(names))),
        [values.cpu() for values in inputs],
    )

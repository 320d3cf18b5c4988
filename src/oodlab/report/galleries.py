"""Thumbnail galleries of preprocessed images: misclassifications, false accepts and reconstructions."""

import io
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.data.preprocessing import convert_to_pil
from oodlab.data.splits import ID_SET
from oodlab.evaluation.guard_metrics import GuardSummary
from oodlab.evaluation.results import is_correct, select_id_rows

MAX_THUMBNAIL_COUNT, THUMBNAIL_SIZE = 10, 112
RECONSTRUCTION_IMAGE_COUNT = 3


class Thumbnail(NamedTuple):
    """A thumbnail. `source` is the image's file name or index."""

    png: bytes
    caption: str
    source: str = ""


class Gallery(NamedTuple):
    """A titled list of thumbnails. `name` is its W&B key."""

    name: str
    title: str
    thumbnails: list[Thumbnail]


def build_misclassification_gallery(images: ImageSet, scores: pd.DataFrame, classes: Sequence[str]) -> Gallery:
    rows = select_id_rows(scores).reset_index(drop=True)
    misclassified = rows[~is_correct(rows)].nlargest(MAX_THUMBNAIL_COUNT, "confidence")
    captions = [
        f"“{classes[row.prediction]}” at {row.confidence:.1%}; labeled “{classes[row.label]}”"
        for row in misclassified.itertuples()
    ]
    return Gallery(
        "mistakes", "The most confident misclassifications", build_thumbnails(images, misclassified.index, captions)
    )


def build_false_accept_gallery(
    images: ImageSet, scores: pd.DataFrame, classes: Sequence[str], detector: str, guard: GuardSummary | None
) -> Gallery:
    """Show the highest-scoring images that the guard accepts, or without a guard, those accepted at 95% TPR."""
    rows = scores[scores["set"] == images.name].reset_index(drop=True)
    if guard and (rates := {**guard.ood_sets, **guard.noise_sets}.get(images.name)):
        accepted, subject = rows[rates.is_accepted], "the guard"
    else:
        id_scores = np.sort(select_id_rows(scores)[detector])
        accepted, subject = rows[rows[detector] >= id_scores[len(id_scores) // 20]], f"{detector} at 95% TPR"
    top_rows = accepted.nlargest(MAX_THUMBNAIL_COUNT, detector)
    captions = [
        f"“{classes[prediction]}” at {confidence:.1%}"
        for prediction, confidence in zip(top_rows["prediction"], top_rows["confidence"], strict=True)
    ]
    title = f"{images.name}: {subject} accepts {len(accepted):,} of {len(rows):,}"
    return Gallery("slipped_through", title, build_thumbnails(images, top_rows.index, captions))


def build_reconstruction_gallery(examples: Mapping[str, tuple[Tensor, Tensor]]) -> Gallery:
    """`examples` maps a set name to `(pixels, reconstructions)`, both of shape (N, C, H, W).

    The gallery shows the first `RECONSTRUCTION_IMAGE_COUNT` ID images and the first image of each OOD set.
    """
    thumbnails = []
    for name, tensors in examples.items():
        image_count = RECONSTRUCTION_IMAGE_COUNT if name == ID_SET else 1
        for original, reconstruction in islice(zip(*tensors, strict=True), image_count):
            thumbnails += [
                Thumbnail(_encode_png(original), name),
                Thumbnail(_encode_png(reconstruction), "reconstructed"),
            ]
    return Gallery("reconstructions", "Reconstructions by the abnormality module's decoder", thumbnails)


def build_thumbnails(images: ImageSet, indices: pd.Index, captions: Sequence[str]) -> list[Thumbnail]:
    return [
        Thumbnail(_encode_png(images.read_pixels(np.array([index]))[0]), caption, PurePath(str(images.ids[index])).name)
        for index, caption in zip(indices, captions, strict=True)
    ]


def _encode_png(pixels: Tensor) -> bytes:
    pil_image = convert_to_pil(pixels.clamp(0, 1).permute(1, 2, 0).cpu().numpy())
    pil_image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    pil_image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()

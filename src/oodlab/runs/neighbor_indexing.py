"""Builds the `NeighborIndex` of a run's guard."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from oodlab.data.image_set import ImageSet
from oodlab.data.io.thumbnails import encode_thumbnail, read_thumbnails
from oodlab.data.preprocessing import Preprocessing
from oodlab.detectors.kernel_ensemble.references import select_references
from oodlab.runs.config import RunConfig
from oodlab.runs.out_of_fold import OutOfFold
from oodlab.runs.run_directory import GUARD
from oodlab.runs.run_inputs import USER_DATASETS, RunInputs
from oodlab.scoring.guard import Guard
from oodlab.scoring.neighbor_index import DIGEST_KEY, NeighborIndex, compute_vectors
from oodlab.scoring.saved_model import DESCRIPTION_FILE
from oodlab.scoring.shared_pass import SharedPass
from oodlab.scoring.training_files import TrainingFiles, compute_features_key

log = logging.getLogger(__name__)

MAX_INDEXED_IMAGE_COUNT = 10_000


def attach_neighbor_index(
    guard: Guard, config: RunConfig, inputs: RunInputs, directory: Path, out_of_fold: OutOfFold | None
) -> None:
    """Set `guard.neighbor_index`, and write its `TrainingFiles` to the run's `directory`."""
    if config.guard.neighbors is False:
        return
    classifier, features_key = guard.classifier, compute_features_key(guard.classifier)
    is_refitted = out_of_fold or inputs.provenance["trains_classifier"]
    if not is_refitted and (inherited := _load_inherited_index(config, features_key)):
        guard.neighbor_index, training_files = inherited
        training_files.save(directory)
        return
    if (images := out_of_fold.images if out_of_fold else _read_training_images(config, inputs)) is None:
        return
    images = images.select_subset(rows := _select_indexed_rows(images))
    if out_of_fold:
        vectors = out_of_fold.vectors[rows]
    else:  # with the guard's layers, the pass can use cached embeddings
        shared_pass = SharedPass(classifier, guard.detector.layers, **inputs.scoring_options)
        vectors = torch.cat([*map(compute_vectors, shared_pass.iterate_evidence(images, "Indexing training images"))])
    files = [str(Path(name).absolute()) for name in images.ids if isinstance(name, str)]  # arrays have integer ids
    guard.neighbor_index = NeighborIndex(
        vectors,
        _remove_directories(files, config.data.path) or [*map(str, images.ids)],
        [classifier.classes[label] for label in np.asarray(images.labels)],
        _create_thumbnails(images, files, classifier.preprocessing) if config.guard.thumbnails else (),
    )
    TrainingFiles(features_key, files).save(directory)


def _load_inherited_index(config: RunConfig, features_key: str) -> tuple[NeighborIndex, TrainingFiles] | None:
    """Return the index of `run=`, if it is valid for this classifier and has the requested thumbnails."""
    if not config.run or (files := TrainingFiles.load(Path(config.run))).features_key != features_key:
        return None
    description_path = Path(config.run) / GUARD / DESCRIPTION_FILE
    digest = json.loads(description_path.read_bytes()).get(DIGEST_KEY) if description_path.exists() else None
    if (index := NeighborIndex.load(description_path.parent, digest)) is None:
        return None
    if config.guard.thumbnails:
        return (index, files) if index.thumbnails else None
    return replace(index, thumbnails=()), files


def _read_training_images(config: RunConfig, inputs: RunInputs) -> ImageSet | None:
    """Unless an index is requested, skip the built-in data sets, and training files that the run has not decoded."""
    splits, is_requested = inputs.data.splits, config.guard.neighbors or config.guard.thumbnails
    is_decoded = splits.unread is None or "train" in splits.get_loaded_splits()
    if not (is_requested or (config.data.name in USER_DATASETS and is_decoded)):
        return None
    images = splits.train if is_decoded else splits.read_train(MAX_INDEXED_IMAGE_COUNT)
    if is_requested and not len(images):
        log.warning("The guard cannot name nearest training images, because the training split is empty.")
    return images if len(images) else None


def _select_indexed_rows(images: ImageSet) -> np.ndarray:
    """Return one copy of each image. Above the maximum count, the rows are balanced over classes and groups."""
    is_first_copy = torch.zeros(len(images), dtype=torch.bool)
    is_first_copy[np.unique(images.duplicate_ids, return_index=True)[1].tolist()] = True
    groups = torch.from_numpy(np.unique(images.group_ids, return_inverse=True)[1])
    return select_references(torch.tensor(images.labels), groups, is_first_copy, MAX_INDEXED_IMAGE_COUNT).numpy()


def _remove_directories(files: list[str], data_path: str | None) -> list[str]:
    """Return `files` relative to the data directory. A file outside it keeps only its name."""
    root = data_path and (Path(data_path) if Path(data_path).is_dir() else Path(data_path).parent)
    return [
        path.relative_to(root).as_posix()
        if root and path.is_relative_to(root) and ".." not in path.parts
        else path.name
        for path in map(Path, files)
    ]


def _create_thumbnails(images: ImageSet, files: list[str], preprocessing: Preprocessing) -> list[bytes]:
    """An image with no file has only its resized pixels."""
    return [
        thumbnail or encode_thumbnail(images.read_pixels(slice(row, row + 1))[0].clamp(0, 1).permute(1, 2, 0).numpy())
        for row, thumbnail in enumerate(read_thumbnails(files, preprocessing) or [None] * len(images))
    ]

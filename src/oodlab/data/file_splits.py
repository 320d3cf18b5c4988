"""Splits of a large file set, computed from paths and labels. A file is decoded only when its split is used."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from oodlab.data.groups import group_by_name
from oodlab.data.image_set import ImageSet
from oodlab.data.io.file_sets import read_image_files
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import HELD_OUT_SPLITS, ID_SET, Splits, split_as_given
from oodlab.progress import track_progress

log = logging.getLogger(__name__)

TAIL_BYTES = 256


@dataclass(frozen=True, eq=False)
class LabeledFiles:
    """Parallel `paths`, `labels` and optional `group_names`. At most `limit` files are decoded per split."""

    paths: Sequence[Path]
    labels: np.ndarray
    preprocessing: Preprocessing
    limit: int | None
    group_names: Sequence[str | None] | None = None

    def read(self, rows: np.ndarray) -> ImageSet:
        return self.read_all(rows[: self.limit])

    def read_all(self, rows: np.ndarray) -> ImageSet:
        images = read_image_files(ID_SET, [self.paths[row] for row in rows], self.preprocessing, self.labels[rows])
        return group_by_name(images, self.group_names and [self.group_names[row] for row in rows])

    def split(self, split_names: np.ndarray, seed: int, trained_elsewhere: bool, keep_copies: bool = False) -> Splits:
        """As `split_as_given`. Files with a negative label are left out."""
        rows = np.flatnonzero(self.labels >= 0)
        undecoded = ImageSet(ID_SET, np.asarray, rows, rows, rows.astype(np.uint64), self.labels[rows])
        plan = split_as_given(group_by_name(undecoded, self.group_names), split_names[rows], seed, trained_elsewhere)
        held_out = [self.read(getattr(plan, name).rows) for name in HELD_OUT_SPLITS]
        training, held_out_hashes = _UndecodedTrainSplit(self, plan.train.rows), np.empty(0, np.uint64)
        if not keep_copies:
            held_out = _exclude_earlier_copies(held_out, training.find_copies(held_out).image_hashes)
            # `find_copies` misses equal pixels in another file format. Those are excluded from training instead.
            held_out_hashes = np.concatenate([images.image_hashes for images in held_out])
        validation, calibration, test = held_out
        return Splits(
            lambda count: self.read(training.rows[:count]).exclude_hashes(held_out_hashes),
            validation,
            calibration,
            test,
            unread=training,
        )


class _UndecodedTrainSplit:
    def __init__(self, files: LabeledFiles, rows: np.ndarray) -> None:
        self.files, self.rows = files, rows

    def __len__(self) -> int:
        return len(self.rows)

    def find_copies(self, sets: Sequence[ImageSet]) -> ImageSet:
        """Decode only the files that have the size and the last bytes of a file in one of the sets."""
        query_paths = [Path(name) for images in sets for name in images.ids if isinstance(name, str)]
        if not query_paths:
            return self.files.read_all(np.empty(0, int))
        query_tails = set(map(_read_file_tail, query_paths)) - {None}
        same_size_rows = self.rows[np.isin(self._file_sizes, list(map(_get_file_size, query_paths)))]
        compared = track_progress(same_size_rows, "Comparing files", len(same_size_rows), "files")
        matching_rows = [row for row in compared if _read_file_tail(self.files.paths[row]) in query_tails]
        return self.files.read_all(np.array(matching_rows, int))

    @cached_property
    def _file_sizes(self) -> np.ndarray:
        listed = track_progress(self.rows, "Listing training files", len(self), "files")
        return np.fromiter((_get_file_size(self.files.paths[row]) for row in listed), np.int64)


def _exclude_earlier_copies(held_out: Sequence[ImageSet], earlier: np.ndarray) -> list[ImageSet]:
    kept = []
    for images in held_out:
        kept.append(images.exclude_hashes(earlier))
        earlier = np.r_[earlier, images.image_hashes]
    if copies := sum(map(len, held_out)) - sum(map(len, kept)):
        log.info(f"Excluded {copies:,} held-out images: each has a copy in an earlier split.")
    return kept


def _get_file_size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _read_file_tail(path: Path) -> tuple[int, bytes] | None:
    if length := _get_file_size(path):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(-min(length, TAIL_BYTES), os.SEEK_END)
            return length, file.read()
    return None

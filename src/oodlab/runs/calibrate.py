"""`oodlab calibrate`: write a new guard from unlabeled ID images and optional OOD examples."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from oodlab.data.io.file_sets import format_path
from oodlab.data.io.image_files import require_images
from oodlab.data.io.review_table import TABLE_SUFFIXES, read_review_table
from oodlab.data.training_record import LEGACY_RECORD_FILE, Role, TrainingRecord
from oodlab.errors import OodlabError, WriteError
from oodlab.report.terminal import print_summary, print_table
from oodlab.runs.run_directory import GUARD, MODEL
from oodlab.scoring.guard import Guard
from oodlab.scoring.recalibration.recalibrate import recalibrate_guard
from oodlab.scoring.recalibration.summary import COLUMNS, build_rate_rows, describe_recalibration


def run_calibrate(
    guard: Guard,
    paths: Sequence[Path],
    ood_paths: Sequence[Path],
    output_directory: Path,
    accept: float | None,
    adapt: bool,
    guard_directory: Path,
) -> None:
    """Each of `paths` is an image, a directory or a review table."""
    _require_new_directory(output_directory)
    tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]
    rows = [(path, "") for path in paths if path not in tables] + [row for t in tables for row in read_review_table(t)]
    id_paths = [path for path, mark in rows if mark != "ood"]
    ood_paths = [*ood_paths, *(path for path, mark in rows if mark == "ood")]
    for given_paths in filter(None, (id_paths, ood_paths)):
        require_images(given_paths)
    run_directory = guard_directory.parent if guard_directory.name == GUARD else guard_directory
    if (record_path := run_directory.expanduser() / MODEL / LEGACY_RECORD_FILE).exists():
        guard.classifier.training_record = guard.classifier.training_record.merge(
            TrainingRecord.from_hashes(Role.TRAINED, np.load(record_path))
        )
    confirmed_paths = {format_path(path) for path, mark in rows if mark == "id"}
    result = recalibrate_guard(guard, id_paths, ood_paths or None, accept, adapt, confirmed_paths=confirmed_paths)

    _require_new_directory(output_directory)
    result.guard.save(output_directory)
    print_table("Acceptance rates", pd.DataFrame(build_rate_rows(result), columns=COLUMNS), 1)
    print_summary([*describe_recalibration(result), f"The new guard is {output_directory}"], [])


def _require_new_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OodlabError(f"{directory} exists already. Remove it, or choose another name.")
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise WriteError(f"Cannot write {directory}: {ancestor} is not a writable directory.")

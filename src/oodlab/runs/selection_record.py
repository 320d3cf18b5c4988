"""Records the images and OOD sets on which settings are selected, so that no later job reports them as a test."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from oodlab import distributed
from oodlab.data.image_set import hash_images
from oodlab.data.overlap import exclude_copies
from oodlab.data.training_record import OWN_ROLES, USED, Role, TrainingRecord
from oodlab.errors import OodlabError
from oodlab.files import write_atomically
from oodlab.runs.config import SuiteConfig
from oodlab.runs.run_directory import BEST, CONFIG, MODEL, is_finished, read_config
from oodlab.training.datamodule import OodDataModule

SELECTION_RECORD = "selection_record.npz"


def record_validation_sets(record: TrainingRecord, data: OodDataModule, suite: SuiteConfig) -> TrainingRecord:
    """Remove trained images, such as Outlier Exposure's, from `data`'s OOD validation sets, and record what remains."""
    trained = [record.select_roles(Role.TRAINED)]
    data.ood_sets["val"] = exclude_copies(data.ood_sets["val"], trained, "images that the model was trained on")
    return record.add_images(Role.TUNED, *data.get_sets("val")).merge(_record_set_names(suite))


def require_unselected_test_sets(record: TrainingRecord, suite: SuiteConfig) -> None:
    """A set is matched by its name or path too, since `limit` may have selected on only some of its images."""
    for entry, is_selected in zip(
        suite.test, np.isin(_hash_entries(suite, suite.test), record.image_hashes), strict=True
    ):
        if is_selected:
            raise OodlabError(
                f"Cannot test on '{entry}': it is a validation set that the model's settings were tuned on. "
                "Remove it from ood.test, or start from a run that has not used it."
            )


def is_validation_job(directory: Path) -> bool:
    """Whether `directory` is a job of an `evaluate -m split=val` sweep, which stores no copy of the model."""
    return is_finished(directory) and not (directory / MODEL).exists() and read_config(directory).split == "val"


@distributed.run_on_rank_zero
def write_selection_record(directory: Path, record: TrainingRecord) -> None:
    """Write the rows that a validation job adds to the record of its model."""
    rows = record.select_roles(Role(sum(OWN_ROLES.values())) | Role.TUNED | Role.FITTED_OUTLIER).rows
    with write_atomically(directory / SELECTION_RECORD) as partial:
        np.savez_compressed(partial, rows=rows)


def merge_selection_record(record: TrainingRecord, directory: Path) -> TrainingRecord:
    """Add what the validation job in `directory` selected on. Its held-out splits replace those of `record`."""
    if not (path := directory / SELECTION_RECORD).exists():  # a job of version 0.2.0
        return record.merge(_record_set_names(read_config(directory).ood))
    with np.load(path) as arrays:
        return record.select_roles(USED).merge(TrainingRecord(arrays["rows"]))


def read_selected_set_names(directory: Path) -> TrainingRecord:
    """Return the sets on which a run, or a run that it descends from, selected. Version 0.2.0 did not record them."""
    record, visited = TrainingRecord(), set()
    while directory not in visited and (directory / CONFIG).exists():
        visited.add(directory)
        config = read_config(directory)
        if config.split == "val" or (directory / BEST).exists():
            record = record.merge(_record_set_names(config.ood))
        directory = Path(config.run or directory)
    return record


def _record_set_names(suite: SuiteConfig) -> TrainingRecord:
    return TrainingRecord.from_hashes(Role.TUNED, _hash_entries(suite, suite.validation))


def _hash_entries(suite: SuiteConfig, entries: Iterable[str]) -> np.ndarray:
    """Return the `image_hash` of the row that stands for each set: the hash of its builder's name, or of its path."""
    sources = (suite.recipes.get(entry, entry) for entry in entries)
    return hash_images(np.frombuffer(f"OOD set {source}".encode(errors="replace"), np.uint8) for source in sources)

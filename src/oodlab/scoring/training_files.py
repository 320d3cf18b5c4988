"""The absolute paths of a `NeighborIndex`'s images. They are in the run directory, outside the shared guard."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from oodlab.files import write_json
from oodlab.models.classifier import Classifier, hash_weights
from oodlab.scoring.neighbor_index import NeighborIndex

TRAINING_FILES = "training_files.json"


class TrainingFiles(NamedTuple):
    """`paths` has one item per row of the index, or none if its images are not files."""

    features_key: str | None = None
    paths: Sequence[str] = ()

    def save(self, run_directory: Path) -> None:
        write_json(run_directory / TRAINING_FILES, self._asdict())

    @classmethod
    def load(cls, run_directory: Path) -> TrainingFiles:
        """The result is empty if the file is missing or damaged."""
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((run_directory / TRAINING_FILES).read_bytes()))
        return cls()


def compute_features_key(classifier: Classifier) -> str:
    """Return text that is equal for two classifiers only if one's index is valid for the other."""
    return f"{hash_weights(classifier.network)} {classifier.readout} {classifier.preprocessing} {classifier.classes}"


def find_training_files(directory: Path, index: NeighborIndex) -> Sequence[str]:
    """Return the paths of `index`'s rows, if `directory` or its parent is the run directory that wrote it."""
    for run_directory in (directory, directory.resolve().parent):
        paths = TrainingFiles.load(run_directory).paths
        pairs = zip(paths, index.paths, strict=False)
        if len(paths) == len(index.paths) and all(Path(path).as_posix().endswith(name) for path, name in pairs):
            return paths
    return ()

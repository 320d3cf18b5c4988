from collections.abc import Iterator
from pathlib import Path

from oodlab.data.io.thumbnails import read_thumbnails
from oodlab.scoring.guard import Explanation, Guard
from oodlab.scoring.neighbor_index import Neighbor
from oodlab.scoring.training_files import find_training_files


class NeighborThumbnails:
    """Collects the neighbors that a page names, and then provides one thumbnail for each.

    Args:
        guard: Its own thumbnails are used, if it has any.
        directory: Where `guard` was loaded from. If that is its run directory, the training files are read.
    """

    def __init__(self, guard: Guard, directory: Path | None) -> None:
        index = guard.neighbor_index
        training_files = find_training_files(directory, index) if directory and index else ()
        self._preprocessing = guard.classifier.preprocessing
        self._files, self._row_by_file = training_files, {file: row for row, file in enumerate(training_files)}
        self._neighbors: dict[int, Neighbor] = {}
        self._thumbnails: dict[int, bytes | None] = dict(enumerate(index.thumbnails if index else ()))

    def add_explanation(self, explanation: Explanation) -> None:
        """The thumbnail of an image that is itself a training file is kept, so that the file is decoded once."""
        self._neighbors |= {neighbor.row: neighbor for neighbor in explanation.neighbors}
        if (row := self._row_by_file.get(explanation.verdict.path or "")) is not None:
            self._thumbnails.setdefault(row, explanation.thumbnail)

    def iterate_thumbnails(self) -> Iterator[tuple[Neighbor, bytes | None]]:
        """The thumbnail is None if the training file is unknown or unreadable."""
        rows = [row for row in self._neighbors if row not in self._thumbnails and self._files]
        thumbnails = read_thumbnails([self._files[row] for row in rows], self._preprocessing)
        self._thumbnails.update(zip(rows, thumbnails, strict=True))
        for row, neighbor in self._neighbors.items():
            yield neighbor, self._thumbnails.get(row)

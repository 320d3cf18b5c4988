"""The training images that a guard can name as an image's nearest neighbors."""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional as F

from oodlab.detectors import Evidence
from oodlab.errors import OodlabError
from oodlab.files import write_bytes
from oodlab.scoring.rare_classes import select_vectors

NEIGHBORS_FILE, DIGEST_KEY = "neighbors.safetensors", "neighbors_sha256"
NO_INDEX_MESSAGE = (
    f"This guard cannot name nearest training images, because it has no {NEIGHBORS_FILE}: oodlab 0.2.0 wrote it, the "
    "file was removed, or its run did not index a training split. To write a guard that can, run "
    "`oodlab evaluate run=RUN guard.neighbors=true`."
)


class Neighbor(NamedTuple):
    """A training image that is near a query image.

    Attributes:
        path: Its file, relative to the data directory, or its index if the data set is not made of files.
        label: Its class.
        similarity: The cosine similarity of the two images' features, at most 1.
        row: Its row in the `NeighborIndex`.
    """

    path: str
    label: str
    similarity: float
    row: int


@dataclass(frozen=True, eq=False)
class NeighborIndex:
    """M training images: their `compute_vectors` (M, D), paths, class names and optional JPEG thumbnails."""

    vectors: Tensor
    paths: Sequence[str]
    labels: Sequence[str]
    thumbnails: Sequence[bytes] = ()

    def find_neighbors(self, evidence: Evidence, count: int) -> list[list[Neighbor]]:
        """Return up to `count` neighbors of each image, nearest first."""
        nearest = (compute_vectors(evidence) @ self.vectors.T).clamp(-1, 1).topk(min(count, len(self.paths)))
        return [
            [Neighbor(self.paths[row], self.labels[row], value, row) for value, row in zip(values, rows, strict=True)]
            for values, rows in zip(nearest.values.tolist(), nearest.indices.tolist(), strict=True)
        ]

    def save(self, directory: Path) -> str:
        """Return the file's digest, for `DIGEST_KEY` in the guard's description."""
        thumbnails = [b64encode(thumbnail).decode() for thumbnail in self.thumbnails]
        # A tensor, because the format limits the size of metadata.
        columns = torch.frombuffer(
            bytearray(json.dumps([self.paths, self.labels, thumbnails]), "ascii"), dtype=torch.uint8
        )
        content = save({"vectors": self.vectors.half().contiguous(), "columns": columns})
        write_bytes(directory / NEIGHBORS_FILE, content)
        return hashlib.sha256(content).hexdigest()

    @classmethod
    def load(cls, directory: Path, digest: str | None) -> NeighborIndex | None:
        """Return None if the guard was saved without an index, or if its owner has removed the file."""
        if digest is None or not (path := directory / NEIGHBORS_FILE).exists():
            return None
        try:
            content = path.read_bytes()
        except OSError as error:
            raise OodlabError(f"Cannot read {path}: {error.strerror}.") from error
        if hashlib.sha256(content).hexdigest() != digest:
            raise OodlabError(f"{path} is damaged, or belongs to another guard. The guard also works without it.")
        tensors = load(content)
        paths, labels, thumbnails = json.loads(tensors["columns"].numpy().tobytes())
        return cls(tensors["vectors"].float(), paths, labels, [*map(b64decode, thumbnails)])


def compute_vectors(evidence: Evidence) -> Tensor:
    """Return unit vectors (N, D) on the CPU."""
    return F.normalize(select_vectors(evidence).float().cpu(), dim=1)

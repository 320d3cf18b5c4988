"""Finds exact, re-encoded and resized copies of images in O(N log N) time. docs/splits.md gives the error rates."""

from collections.abc import Iterator

import numpy as np
import scipy

from oodlab.data.perceptual_signatures import compute_contrast, use_single_blas_thread

# Two images are copies if the distance of their signatures passes both tests, for each of the two:
MAX_RELATIVE_DISTANCE, CONTRAST_OFFSET = 0.15, 4  # at most 0.15 × (contrast + 4 gray levels)
MAX_NEIGHBOR_RATIO, NEIGHBOR_RANK = 0.25, 32  # at most 0.25 × the distance to the 32nd nearest image
MAX_CLUSTER_SIZE = 32  # distinct images; it bounds chains of matches, as in a slowly changing scene

TREE_COUNT, MAX_LEAF_SIZE = 6, 128


def find_duplicate_ids(image_hashes: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Return, for each of N images, the smallest hash in its cluster of copies. The input order has no effect.

    An image whose signature is NaN matches only by its hash.
    """
    order = np.argsort(np.isnan(signatures[:, 0]), kind="stable")  # of equal hashes, prefer one with a signature
    unique_hashes, first_indices = np.unique(image_hashes[order], return_index=True)
    unique_signatures = signatures[order[first_indices]]
    (searched,) = np.nonzero(~np.isnan(unique_signatures[:, 0]))
    with use_single_blas_thread():
        pairs = searched[_find_similar_pairs(unique_signatures[searched].astype(np.float32))]

    clusters = scipy.cluster.hierarchy.DisjointSet(np.unique(pairs).tolist())
    for first, second in pairs.tolist():
        if clusters.subset_size(first) + clusters.subset_size(second) <= MAX_CLUSTER_SIZE:
            clusters.merge(first, second)
    duplicate_ids = unique_hashes.copy()
    for cluster in clusters.subsets():
        duplicate_ids[list(cluster)] = unique_hashes[min(cluster)]
    return duplicate_ids[np.searchsorted(unique_hashes, image_hashes)]


def are_all_similar(signatures: np.ndarray) -> bool:
    """Return whether every image passes the contrast test against the mean image."""
    signatures = signatures.astype(np.float32)
    return bool((np.linalg.norm(signatures - signatures.mean(0), axis=1) < _compute_radii(signatures)).all())


def _compute_radii(signatures: np.ndarray) -> np.ndarray:
    return MAX_RELATIVE_DISTANCE * (compute_contrast(signatures) + CONTRAST_OFFSET)


def _find_similar_pairs(signatures: np.ndarray) -> np.ndarray:
    """Return the P × 2 index pairs that pass both distance tests, nearest first.

    The neighbor test tightens the threshold where distinct images are alike, such as digits or one camera's frames.
    """
    if len(signatures) < 2:
        return np.empty((0, 2), int)
    squared_radii = _compute_radii(signatures) ** 2
    candidates = []
    for leaf in _iterate_leaves(signatures):
        points = signatures[leaf] - signatures[leaf[0]]  # centered, to limit cancellation
        squared_norms = np.square(points).sum(1)
        squared_distances = squared_norms[:, None] + squared_norms - 2 * points @ points.T
        if len(leaf) > NEIGHBOR_RANK:
            neighbor_distances = np.partition(squared_distances, NEIGHBOR_RANK)[:, NEIGHBOR_RANK]
            squared_radii[leaf] = np.minimum(squared_radii[leaf], MAX_NEIGHBOR_RATIO**2 * neighbor_distances)
        first, second = leaf[np.array(np.nonzero(squared_distances < squared_radii[leaf, None]))]
        candidates.append((first * len(signatures) + second)[first < second])

    pairs = np.stack(np.divmod(np.unique(np.concatenate(candidates)), len(signatures)), axis=1)
    pair_distances = np.square(signatures[pairs[:, 0]] - signatures[pairs[:, 1]]).sum(1)
    is_match = pair_distances < squared_radii[pairs].min(1)
    return pairs[is_match][np.argsort(pair_distances[is_match], kind="stable")]


def _iterate_leaves(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices in each leaf of a seeded forest of random projection trees. Near points share most leaves."""
    rng = np.random.default_rng(0)
    nodes = [np.arange(len(signatures))] * TREE_COUNT
    while nodes:
        if len(node := nodes.pop()) <= MAX_LEAF_SIZE:
            yield node
        else:
            points = signatures.take(node, axis=0)
            start, end = points[rng.integers(len(node), size=2)]
            node = node[np.argsort(points @ (end - start), kind="stable")]
            nodes += node[: len(node) // 2], node[len(node) // 2 :]

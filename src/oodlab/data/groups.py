"""Groups of images that must stay in one split: copies of one image, and the members of a `data.group`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy

from oodlab.data.duplicates import are_all_similar, find_duplicate_ids
from oodlab.data.image_set import ImageSet
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

MAX_LOGGED_CONFLICT_COUNT = 10


def group_duplicates(images: ImageSet) -> ImageSet:
    """Return `images` with equal `duplicate_ids`, and equal `group_ids`, for re-encoded and resized copies."""
    duplicate_ids = find_duplicate_ids(images.image_hashes, images.signatures)
    return _merge_groups(replace(images, duplicate_ids=duplicate_ids), duplicate_ids)


def group_by_name(images: ImageSet, group_names: Sequence[str | None] | None) -> ImageSet:
    """Merge the groups of images that have the same name. `group_names` is indexed by `images.rows`."""
    if not group_names:
        return images
    return _merge_groups(images, np.array([f"={group_names[row]}" if group_names[row] else row for row in images.rows]))


def match_group_names(pattern: str, paths: Sequence[Path], root: Path) -> list[str | None]:
    """Search each path, relative to `root`, for `pattern`. The name is its captured groups, or else the whole match."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise OodlabError(f"data.group={pattern} is not a valid regular expression: {error}.") from error
    group_names: list[str | None] = []
    for path in paths:
        relative_path = path.as_posix().removeprefix(f"{root.as_posix()}/")
        if not ((match := regex.search(relative_path)) and match[0]):
            raise OodlabError(f"data.group={pattern} must match every path, but does not match {relative_path}.")
        group_names.append("/".join(filter(None, match.groups())) or match[0])
    return group_names


def log_duplicates(images: ImageSet, class_names: Sequence[str]) -> None:
    """Log the number of copies, and the images whose copies have different labels."""
    assert images.labels is not None
    cluster_ids, cluster_sizes = np.unique(images.duplicate_ids, return_counts=True)
    if copy_count := len(images) - len(cluster_ids):
        original_count = (cluster_sizes > 1).sum()
        log.info(f"Found {copy_count:,} copies of {original_count:,} images. An image and its copies share one split.")
    if len(cluster_ids) > 1 and are_all_similar(images.signatures):
        log.warning(
            f"All {len(images):,} images are nearly identical, so copies cannot be told from distinct images. "
            "If some are copies or frames of one scene, set data.group."
        )
    label_pairs = np.unique(np.column_stack([images.duplicate_ids, images.labels.astype(np.uint64)]), axis=0)
    conflict_ids = cluster_ids[np.unique(label_pairs[:, 0], return_counts=True)[1] > 1]
    if len(conflict_ids):
        log.warning(f"{len(conflict_ids):,} images have copies with different labels:")
    for cluster_id in conflict_ids[:MAX_LOGGED_CONFLICT_COUNT]:
        members = images.duplicate_ids == cluster_id
        id_by_label = dict(zip(images.labels[members], images.ids[members], strict=True))
        log.warning("  " + ", ".join(f"{image_id} ({class_names[label]})" for label, image_id in id_by_label.items()))


def describe_groups(images: ImageSet) -> str | None:
    """Return why `images` has fewer independent samples than images, or None if it does not."""
    cluster_count, group_count = len(np.unique(images.duplicate_ids)), len(np.unique(images.group_ids))
    if group_count < cluster_count:
        return f"with data.group, the {len(images):,} images form {group_count:,} group(s)"
    if cluster_count < len(images):
        return f"the {len(images):,} images are copies of {cluster_count:,} distinct image(s)"
    return None


def _merge_groups(images: ImageSet, keys: np.ndarray) -> ImageSet:
    """Merge, transitively, the groups of images with equal `keys`. A merged group keeps its smallest ID."""
    group_ids, group_indices = np.unique(images.group_ids, return_inverse=True)
    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    edges = (group_indices, group_indices[first_indices[key_indices]])
    _, components = scipy.sparse.csgraph.connected_components(
        scipy.sparse.coo_array((np.ones(len(images)), edges), (len(group_ids),) * 2), directed=False
    )
    merged_ids = group_ids[np.unique(components, return_index=True)[1]]
    return replace(images, group_ids=merged_ids[components[group_indices]])

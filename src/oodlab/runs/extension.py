"""`train run=RUN data.path=LARGER_DIR` adds the data's new classes to the run's classifier."""

import logging
from collections.abc import Sequence
from pathlib import Path

from oodlab.data.class_names import find_class_matches, format_name_list, normalize_class_name
from oodlab.data.io.image_files import list_subdirectories
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.runs.config import RunConfig

log = logging.getLogger(__name__)


def add_new_classes(config: RunConfig, classifier: Classifier, data_classes: Sequence[str]) -> None:
    matches = find_class_matches(data_classes, classifier.classes)
    if not (new_classes := [name for name, indices in zip(data_classes, matches, strict=True) if not indices]):
        return
    matched_indices = {index for indices in matches for index in indices}
    if missing_classes := [name for index, name in enumerate(classifier.classes) if index not in matched_indices]:
        raise OodlabError(
            f"Cannot add {format_name_list(new_classes)} to {config.run}: the data must also have the run's classes, "
            f"and lacks {format_name_list(missing_classes)}. To replace the classes, train without run=."
        )
    for key in ("test", "validation"):
        _require_no_new_class(f"ood.{key}", getattr(config.ood, key), new_classes)
    classifier.add_classes(new_classes)
    log.info(f"New classes since {config.run}: {format_name_list(new_classes)}")


def _require_no_new_class(key: str, entries: Sequence[str], new_classes: Sequence[str]) -> None:
    """A new class often used to be OOD, and the run's OOD sets are inherited."""
    names = set(map(normalize_class_name, new_classes))
    for root in (Path(entry) for entry in entries if Path(entry).is_absolute() and Path(entry).is_dir()):
        for directory in (root, *list_subdirectories(root)):
            if normalize_class_name(directory.name) in names:
                raise OodlabError(f"{directory} is now a class, but is also in {key}. Give {key}= without it.")
